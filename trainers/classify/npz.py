"""The short names of big_vision's released ViT files."""

_AUGREG = {
    "Ti/16": "none-wd_0.03",
    "S/32": "none-wd_0.1",
    "S/16": "light1-wd_0.03",
    "B/32": "light1-wd_0.1",
    "B/16": "medium1-wd_0.1",
    "B/8": "medium2-wd_0.1",
    "L/16": "strong1-wd_0.1",
}
SHORT_NAMES = {
    **{
        f"howto-i21k-{variant}": f"gs://vit_models/augreg/{variant.replace('/', '_')}"
        f"-i21k-300ep-lr_0.001-aug_{recipe}-do_0.0-sd_0.0.npz"
        for variant, recipe in _AUGREG.items()
    },
    **{f"i1k-s16-{n}ep": f"gs://big_vision/vit_s16_i1k_{n}ep.npz" for n in (90, 150, 300)},
}
