"""Masks from files to batches, and their evaluator."""

import io
import logging
import os
import pickle

import numpy as np
import pytest
from PIL import Image, ImageOps
from sklearn.metrics import jaccard_score
from support import make_mesh

from jaxmem.data import BadRecord, pp
from jaxmem.data.folders.mask_folder import MaskFolderSource
from jaxmem.data.loader.batches import train_batches
from jaxmem.data.opening import open_source
from jaxmem.data.pixels import images, masks
from jaxmem.errors import UserError
from jaxmem.evaluators import Model
from jaxmem.evaluators.registry import build_evaluator

LABELS = np.uint8([[0, 1, 2], [2, 255, 0]])


def encoded(image, form="PNG", **options):
    file = io.BytesIO()
    image.save(file, form, **options)
    return file.getvalue()


def write(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.uint8(pixels)).save(path)


def host(spec, example, seed=0):
    return pp.parse(spec).host(example, np.random.default_rng(seed))


def palette():
    image = Image.fromarray(LABELS).convert("P")
    image.putpalette(np.random.default_rng(0).integers(256, size=768).tolist())
    image.info["transparency"] = 0
    return image


@pytest.mark.parametrize(
    "mask",
    [
        encoded(palette()),
        encoded(palette(), "BMP"),
        encoded(Image.fromarray(LABELS.astype(np.uint16))),
        *(encoded(Image.fromarray(LABELS).convert(mode)) for mode in ("L", "LA", "RGB", "RGBA")),
        LABELS[..., None],
    ],
    ids=["palette", "bmp", "16 bits", "L", "LA", "RGB", "RGBA", "array"],
)
def test_every_form_of_mask_gives_class_indices(mask):
    found = host("decode_mask(3)", dict(image=np.zeros((2, 3, 3), np.uint8), mask=mask))["mask"]
    assert (found.dtype, found.tolist()) == (np.uint8, LABELS.tolist())


def test_remap_changes_each_label_once():
    example = dict(image=np.zeros((2, 3, 3), np.uint8), m=LABELS)
    found = host('decode_mask(3,key="m",remap={0:255,255:1,1:0})', example)["mask"]
    assert found.tolist() == [[255, 0, 2], [2, 1, 255]]


@pytest.mark.parametrize(
    ("mask", "fault"),
    [
        (LABELS.T, r"another size.*2 × 3 against 3 × 2"),
        (LABELS + 3, r"outside the classes \(5, with 3"),
        (np.dstack([LABELS, LABELS * 0, LABELS]), "mask of colours"),
        (np.dstack([LABELS * 0, LABELS]), "alpha channel"),
    ],
)
def test_a_bad_mask_is_named_with_its_file(tmp_path, caplog, mask, fault):
    for name, labels in ("good", LABELS), ("odd", mask):
        write(tmp_path / "images" / f"{name}.jpg", np.zeros((2, 3, 3)))
        write(tmp_path / "masks" / f"{name}.png", labels)
    spec, data = "decode|decode_mask(3)", dict(path=str(tmp_path))
    options = dict(seed=0, batch_size=2, start_step=0, pieces=[range(2)], options={"workers": 0})
    with (
        train_batches(open_source(data), pp.parse(spec), **options) as batches,
        pytest.raises(UserError, match=rf"masks/odd\.png.*{fault}"),
    ):
        next(batches)
    caplog.clear()
    with caplog.at_level(logging.WARNING, "jaxmem"):
        build_evaluator("x", dict(type="segmentation", data=data, pp=spec), {}, make_mesh(1))
    assert "masks/odd.png" in caplog.text


@pytest.mark.parametrize(
    ("image", "mask", "data"),
    [
        ("images/{}.png", "masks/{}.png", dict(path="")),
        ("JPEGImages/{}.JPG", "SegmentationClass/{}.png", dict(path="")),
        ("a/city/{}.jpg", "b/city/{}_mask.png", dict(path="a", mask_path="b")),
        ("{}.png", "truth/{}.png", dict(path="", mask_path="truth")),
        ("a/{}_leftImg8bit.png", "b/{}_gtFine_labelTrainIds.png", dict(path="a", mask_path="b")),
        ("{}.jpg", "{}.bmp", dict(path="", mask_path="")),
        ("{}.jpg", "{}.png", dict(path="", mask_path="")),
        ("{}.png", "{}_mask.png", dict(path="", mask_path="")),
    ],
)
def test_usual_layouts_pair_by_name(tmp_path, caplog, image, mask, data):
    for number, name in enumerate(["x", "x.1", "y z", "lonely"]):
        write(tmp_path / image.format(name), np.full((2, 2, 3), 50 * number))
        if name != "lonely":
            write(tmp_path / mask.format(name), np.full((2, 2), number))
    with caplog.at_level(logging.WARNING, "jaxmem"):
        source = open_source({key: str(tmp_path / folder) for key, folder in data.items()})
    examples = [host("decode|decode_mask(3)", source[i]) for i in range(len(source))]
    found = sorted((x["mask"].max(), round(x["image"].mean() / 50)) for x in examples)
    assert found == [(0, 0), (1, 1), (2, 2)]
    assert "Left out 1 images" in caplog.text


def test_splits_are_not_merged(tmp_path):
    for name in (
        "images/training",
        "images/validation",
        "annotations/training",
        "annotations/validation",
    ):
        write(tmp_path / name / "a.png", LABELS)
    with pytest.raises(UserError, match="splits training, validation"):
        MaskFolderSource(str(tmp_path / "images"), str(tmp_path / "annotations"), ignore_marks=True)


def test_folders_without_a_pair_are_refused(tmp_path):
    write(tmp_path / "images" / "a.png", LABELS)
    write(tmp_path / "masks" / "b.png", LABELS)
    with pytest.raises(UserError, match=r"No image.*a\.png.*b\.png"):
        open_source(dict(path=str(tmp_path)))


@pytest.mark.parametrize(
    "spec", ["paired_rescale(0.5,2)|paired_crop((50,70))|paired_flip", "paired_fit((50,70))"]
)
def test_augmentation_keeps_the_mask_on_its_image(spec):
    mask = np.uint8([[0, 2, 4], [6, 8, 0]]).repeat(30, 0).repeat(30, 1)
    example, seen = dict(image=np.dstack([30 * mask] * 3), mask=mask), set()
    for seed in range(12):
        out = host(spec, example, seed)
        valid = out["mask"] != 255
        assert out["mask"].shape == out["image"].shape[:2] == (50, 70)
        assert set(np.unique(out["mask"])) <= {0, 2, 4, 6, 8, 255}
        assert (abs(out["image"][valid, 0] / 30 - out["mask"][valid]) < 1).mean() > 0.93
        assert (out["image"][~valid] == 128).all()
        seen.add(out["mask"].tobytes())
    assert len(seen) == (1 if "fit" in spec else 12)


@pytest.mark.parametrize(("devices", "batch_size"), [(1, 13), (4, 8)])
def test_mean_iou_is_scikit_learns_over_the_labelled_pixels(tmp_path, devices, batch_size):
    rng = np.random.default_rng(0)
    truth, guess = rng.choice([0, 1, 4, 255], (13, 4, 4)), rng.choice([0, 1, 2], (13, 4, 4))
    for i in range(13):
        write(tmp_path / "images" / f"{i}.png", np.dstack([guess[i]] * 3))
        write(tmp_path / "masks" / f"{i}.png", truth[i])
    options = dict(data=dict(path=str(tmp_path)), pp="decode|decode_mask(9)", batch_size=batch_size)
    evaluator = build_evaluator("x", dict(type="segmentation", **options), {}, make_mesh(devices))
    metrics = evaluator(Model(lambda _, batch, finish: batch["image"][..., 0], 5, tmp_path))
    truth, guess = truth[truth != 255], guess[truth != 255]
    assert metrics["z/seg/x_miou"] == pytest.approx(jaccard_score(truth, guess, average="macro"))
    assert metrics["z/seg/x_pixel_accuracy"] == pytest.approx((truth == guess).mean())
    assert Image.open(tmp_path / "pictures" / "x-0000005.png").size == (8 * 66 - 2, 3 * 66 - 2)


def disc(radius=20):
    rows, columns = np.mgrid[:61, :77]
    return np.uint8(np.hypot(rows - 29, columns - 35) < radius)


def classes(mask, arguments, image=None):
    image = image or encoded(Image.new("RGB", Image.open(io.BytesIO(mask)).size))
    return host(f"decode|decode_mask({arguments})", dict(image=image, mask=mask))["mask"]


@pytest.mark.parametrize("quality", [30, 70, 95])
@pytest.mark.parametrize("radius", [0, 2, 20, 99])
@pytest.mark.parametrize("mode", ["L", "RGB"])
def test_a_black_and_white_jpeg_loses_its_stray_values(mode, radius, quality):
    mask = encoded(Image.fromarray(255 * disc(radius)).convert(mode), "JPEG", quality=quality)
    np.testing.assert_array_equal(classes(mask, "2,remap={255:1}"), disc(radius))


@pytest.mark.parametrize("quality", [75, 100])
@pytest.mark.parametrize(
    "labels",
    [disc(), disc() + disc(9), 128 * disc() + 127 * disc(9), disc(28) + 254 * disc(5), 9 * disc(3)],
    ids=["0 1", "0 1 2", "0 128 255", "0 1 255", "a speck"],
)
def test_other_jpeg_masks_are_refused(labels, quality):
    with pytest.raises(BadRecord, match=r"JPEG.*as PNG"):
        classes(encoded(Image.fromarray(labels), "JPEG", quality=quality), "21,remap={255:1}")


def test_a_jpeg_of_one_class_keeps_it_and_a_lossy_webp_is_refused():
    assert (classes(encoded(Image.new("L", (9, 9), 3), "JPEG"), "4") == 3).all()
    with pytest.raises(BadRecord, match="PNG"):
        classes(encoded(Image.fromarray(3 * disc()), "WEBP"), "21")


def test_the_white_of_a_jpeg_mask_is_not_ignored_in_silence():
    with pytest.raises(BadRecord, match=r"remap=\{255: 1\}"):
        classes(encoded(Image.fromarray(255 * disc()), "JPEG"), "2")


@pytest.mark.parametrize("form", ["PNG", "TIFF"])
@pytest.mark.parametrize("width", [3, 4])
@pytest.mark.parametrize("orientation", range(2, 9))
def test_a_mask_follows_its_turned_image_or_is_refused(orientation, width, form):
    stored, exif = (
        Image.fromarray(np.arange(3 * width, dtype=np.uint8).reshape(3, -1)),
        Image.Exif(),
    )
    exif[0x0112] = orientation
    tagged = encoded(stored, exif=exif)
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(tagged)))
    photo, expected = encoded(stored, form, exif=exif), np.asarray(upright).tolist()
    assert classes(tagged, "12", photo).tolist() == expected
    assert not classes(encoded(Image.new("L", upright.size)), "12", photo).any()
    for name, mask in ("stored", encoded(stored)), ("upright", encoded(upright)):
        assert classes(mask, f"12,drawn_on={name!r}", photo).tolist() == expected
        if stored.size == upright.size:
            with pytest.raises(BadRecord, match=r"EXIF.*drawn_on"):
                classes(mask, "12", photo)
        else:
            assert classes(mask, "12", photo).tolist() == expected
            assert images.decode_labels(mask, images.decode_to_pillow(photo)).tolist() == expected


COLOURS = [(0, 0, 0), (200, 0, 0), (0, 200, 0)]


def painted(labels, colours):
    image = Image.fromarray(np.uint8(labels)).convert("P")
    image.putpalette(np.ravel(colours).tolist())
    return encoded(image)


@pytest.fixture
def repainted(tmp_path):
    """Three masks that look the same, of which the first numbers its colours otherwise."""
    usual = painted([[0, 1, 2]], COLOURS)
    (tmp_path / "masks").mkdir()
    for name, mask in dict(a=painted([[2, 1, 0]], COLOURS[::-1]), b=usual, c=usual).items():
        write(tmp_path / "images" / f"{name}.png", np.zeros((1, 3, 3)))
        (tmp_path / "masks" / f"{name}.png").write_bytes(mask)
    return str(tmp_path / "images"), str(tmp_path / "masks")


def test_a_mask_that_numbers_its_colours_otherwise_is_refused_or_read_by_colour(repainted):
    odd, usual, _ = pickle.loads(pickle.dumps(list(MaskFolderSource(*repainted))))
    assert classes(usual["mask"], "3").tolist() == [[0, 1, 2]]
    with pytest.raises(BadRecord, match=r"palette differs.*index 0 here and 2 elsewhere.*palette="):
        classes(odd["mask"], "3")
    rgb = encoded(Image.fromarray(np.uint8([COLOURS])))
    for mask in odd["mask"], usual["mask"], rgb:
        assert classes(mask, f"3,palette={COLOURS}").tolist() == [[0, 1, 2]]
    with pytest.raises(BadRecord, match=r"palette lacks.*\(0, 200, 0\)"):
        classes(rgb, f"3,palette={COLOURS[:2]}")


def test_palettes_that_differ_in_any_source_are_told_once(monkeypatch, caplog):
    monkeypatch.setitem(os.environ, "_JAXMEM_WARNED_PALETTE", "")
    monkeypatch.setattr(masks, "_first_indices", {})
    monkeypatch.setattr(masks, "_first_colours", {})
    classes(painted([[0, 1]], COLOURS[:2]), "3")
    classes(painted([[0, 2]], COLOURS), "3")
    assert not caplog.messages
    for _ in range(2):
        assert classes(painted([[0, 1]], COLOURS[::2]), "3").tolist() == [[0, 1]]
    assert ["palettes differ" in message for message in caplog.messages] == [True]


@pytest.mark.parametrize("argument", ["palette=[1,2,3]", "palette=[(0,0,256)]", "drawn_on='x'"])
def test_bad_arguments_of_decode_mask_are_refused(argument):
    with pytest.raises(UserError, match=argument.partition("=")[0]):
        pp.parse(f"decode_mask(3,{argument})")
