"""Our image tower as timm saves a VisionTransformer: its sizes, and the names of its arrays."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

from jaxmem.errors import UserError
from jaxmem.weights import hf_towers, names
from jaxmem.weights.names import Link

__all__ = ["BY_EPSILON", "POOLS", "links", "mlp_ratio", "tower_keys"]

# timm stores an architecture by its name alone, so what each name means is written out here.
_SIZES = {  # Width, depth, heads, MLP ratio.
    "tiny": (192, 12, 3, 4),
    "xsmall": (256, 10, 4, 4),
    "wee": (256, 14, 4, 5),
    "little": (320, 14, 5, 5.6),
    "small": (384, 12, 6, 4),
    "medium": (512, 12, 8, 4),
    "mediumd": (512, 20, 8, 4),
    "betwixt": (640, 12, 10, 4),
    "base": (768, 12, 12, 4),
    "so150m2": (832, 21, 13, 34 / 13),
    "so150m": (896, 18, 14, 2.572),
    "large": (1024, 24, 16, 4),
    "so400m": (1152, 27, 16, 3.7362),
    "huge": (1280, 32, 16, 4),
    "giant": (1408, 40, 16, 48 / 11),
    "giantopt": (1536, 40, 16, 4),
    "gigantic": (1664, 48, 16, 64 / 13),
}
_NAME = re.compile(
    rf"(vit|deit3?|flexivit)_(?P<size>{'|'.join(_SIZES)})(_patch(?P<patch>\d+))?"
    r"(_reg(?P<registers>\d+))?(_(plus|clip|quickgelu|siglip|dinov2|tipsv2|gap|map))*"
    r"(_(?P<res>\d+))?(_miil)?"
)
_DEFAULTS: dict[str, Any] = dict(
    global_pool="token",
    reg_tokens=0,
    class_token=True,
    no_embed_class=False,
    pre_norm=False,
    final_norm=True,
    fc_norm=None,
    qkv_bias=True,
    init_values=None,
    act_layer="gelu",
    pool_include_prefix=False,
)
_FAMILIES: dict[str, dict[str, Any]] = {  # Each pattern found in a name applies, in this order.
    "^deit3": dict(no_embed_class=True, init_values=1e-6),
    "^flexivit": dict(no_embed_class=True, img_size=240),
    "_miil": dict(qkv_bias=False),
    "_plus": dict(embed_dim=896, num_heads=14),
    r"_plus_\d": dict(init_values=1e-5),
    "_clip": dict(pre_norm=True, epsilon=1e-5),
    "_quickgelu": dict(act_layer="quick_gelu"),
    "_siglip|_map": dict(class_token=False, global_pool="map"),
    "patch32_siglip|large.*siglip.*512|so400m_patch16_siglip|giantopt": dict(act_layer="gelu_tanh"),
    "_gap": dict(class_token=False, global_pool="avg", fc_norm=False),
    "(medium|betwixt)_patch16_gap": dict(qkv_bias=False, init_values=1e-6),
    "base_patch16_gap": dict(num_heads=16),
    r"(wee|little|mediumd?|betwixt)_patch16_reg": dict(
        no_embed_class=True, init_values=1e-5, fc_norm=None
    ),
    "base_patch16_reg4_gap": dict(no_embed_class=True, fc_norm=None),
    "_so150m2": dict(qkv_bias=False, init_values=1e-5, fc_norm=None),
    "_dinov2": dict(init_values=1e-5, img_size=518),
    "_reg4_dinov2": dict(no_embed_class=True),
    "_tipsv2": dict(init_values=1.0, no_embed_class=True, img_size=448),
    "giant.*_(dinov2|tipsv2)": dict(embed_dim=1536, num_heads=24, mlp_ratio=5.33334, swiglu=True),
}
_ONLY: dict[str, tuple[Any, ...]] = dict(  # Arguments of which only these values are built.
    in_chans=(3,),
    global_pool=("token", "avg", "map"),
    act_layer=("gelu", "gelu_tanh", "quick_gelu"),
    pos_embed=("learn",),
    proj_bias=(True,),
    qk_norm=(False,),
    scale_attn_norm=(False,),
    scale_mlp_norm=(False,),
    dynamic_img_pad=(False,),
    use_naflex=(False,),
)
_SIZE_ARGUMENTS = ("embed_dim", "depth", "num_heads", "mlp_ratio", "patch_size", "img_size")
_WITHOUT_EFFECT = re.compile(r".*_rate|num_classes|dynamic_img_size|weight_init|fix_init")
"""Arguments that change nothing in what saved weights compute at their own resolution."""

POOLS = {"tok": "token", "gap": "avg", "map": "map"}
"""timm's `global_pool` for each of our pool types."""
BY_EPSILON = {1e-6: "vit_base_patch16_224", 1e-5: "vit_base_patch16_clip_224"}
"""An architecture for each epsilon of the norms, which `model_args` cannot set."""
_OUR_POOLS = {theirs: ours for ours, theirs in POOLS.items()}


def mlp_ratio(width: int, mlp_dim: int) -> float:
    """Returns a ratio that gives `mlp_dim`, though timm and open_clip multiply and round down."""
    ratio = mlp_dim / width
    return ratio if int(width * ratio) == mlp_dim else (mlp_dim + 0.5) / width


def tower_keys(architecture: str, model_args: Mapping[str, Any], source: str) -> dict[str, Any]:
    """Returns what `timm.create_model(architecture, **model_args)` builds, or refuses it by name.

    Args:
        architecture: Such as "vit_base_patch16_siglip_224". A tag after a dot is ignored.
        model_args: Arguments of timm's VisionTransformer.
        source: The model's name, for messages.

    Returns:
        The `hf_towers.IMAGE_KEYS`; "activation", "epsilon" and "layer_scale" of a `Transformer`;
        "pool_type", "registers" and "final_norm" of an `ImageTower`; "pre_norm", which is its
        `clip`; and timm's own "class_token", "no_embed_class" and "qkv_bias".
    """
    given = {key: x for key, x in model_args.items() if x is not None}
    args = _arguments_of(architecture.partition(".")[0], source) | given
    lacking = [f"{key}={x!r}" for key, x in given.items() if not _is_built(key, x)]
    has_prefix = args["class_token"] or args["reg_tokens"]
    if args["pool_include_prefix"] and has_prefix and args["global_pool"] != "token":
        lacking.append("pool_include_prefix=True")
    if args["swiglu"] and ("act_layer" in given or args["global_pool"] == "map"):
        lacking.append("SwiGLU beside another activation or attention pooling")
    if lacking:
        raise UserError(
            f"{source} is timm's {architecture} with {', '.join(lacking)}, which jaxmem lacks. "
            "Give a ViT without that."
        )

    mlp_dim = int(args["embed_dim"] * args["mlp_ratio"])
    has_fc_norm = args["global_pool"] == "avg" if args["fc_norm"] is None else args["fc_norm"]
    final_norm = "after_pool" if has_fc_norm else "before_pool"
    return dict(
        width=args["embed_dim"],
        depth=args["depth"],
        mlp_dim=mlp_dim // 2 if args["swiglu"] else mlp_dim,
        num_heads=args["num_heads"],
        res=args["img_size"],
        patch_size=args["patch_size"],
        activation="swiglu" if args["swiglu"] else args["act_layer"],
        epsilon=args["epsilon"],
        layer_scale=args["init_values"] or 0.0,
        pool_type=_OUR_POOLS[args["global_pool"]],
        registers=args["reg_tokens"],
        final_norm=final_norm if args["final_norm"] else "none",
        pre_norm=args["pre_norm"],
        class_token=args["class_token"],
        no_embed_class=args["no_embed_class"],
        qkv_bias=args["qkv_bias"],
    )


def _arguments_of(architecture: str, source: str) -> dict[str, Any]:
    """Returns the arguments that a name stands for, with two of our own: epsilon and swiglu."""
    match = _NAME.fullmatch(architecture)
    if not match:
        raise UserError(
            f"{source} is timm's {architecture}, which jaxmem lacks. Of timm's models it reads the "
            "plain ViTs, such as vit_base_patch16_224, with those of CLIP, SigLIP, DINOv2, "
            "FlexiViT, DeiT III, and DeiT without distillation."
        )
    width, depth, heads, ratio = _SIZES[match["size"]]
    args = _DEFAULTS | dict(
        embed_dim=width,
        depth=depth,
        num_heads=heads,
        mlp_ratio=ratio,
        patch_size=int(match["patch"] or 16),
        img_size=int(match["res"] or 224),
        reg_tokens=int(match["registers"] or 0),
        epsilon=1e-6,
        swiglu=False,
    )
    for pattern, changes in _FAMILIES.items():
        if re.search(pattern, architecture):
            args |= changes
    return args


def _is_built(key: str, value: object) -> bool:
    if key in _ONLY:
        return value in _ONLY[key]
    return key in _DEFAULTS or key in _SIZE_ARGUMENTS or bool(_WITHOUT_EFFECT.fullmatch(key))


def links(tower: Mapping[str, Any], ours: str = "", theirs: str = "") -> list[Link]:
    """Links an `ImageTower` without its head. The prefixes end in their separators.

    `tower` is as `tower_keys` returns it. Where timm has positions for the class token and the
    registers, they are linked to `cls_pos_embedding` and `registers_pos_embedding`. A tower that
    has no such parameter needs them added to `cls` and `registers`. To write such a model, put
    them before the patches' positions in `pos_embedding`, and leave their links out.
    """
    found = [
        *names.conv(f"{ours}embedding", f"{theirs}patch_embed.proj", bias=not tower["pre_norm"]),
        *_token_links(tower, ours, theirs),
    ]
    if tower["pre_norm"]:
        found += names.norm(f"{ours}pre_norm", f"{theirs}norm_pre")
    for i in range(tower["depth"]):
        found += _block_links(tower, f"{ours}Transformer/encoderblock_{i}", f"{theirs}blocks.{i}")
    if tower["final_norm"] == "before_pool":
        found += names.norm(f"{ours}Transformer/encoder_norm", f"{theirs}norm")
    if tower["pool_type"] == "map":
        found += _map_links(tower, f"{ours}MAPHead_0", f"{theirs}attn_pool")
    if tower["final_norm"] == "after_pool":
        found += names.norm(f"{ours}pooled_norm", f"{theirs}fc_norm")
    return found


def _token_links(tower: Mapping[str, Any], ours: str, theirs: str) -> list[Link]:
    """Links the tokens that stand before the patches, and all positions."""
    tokens = [("cls", "cls_token", 1)] if tower["class_token"] else []
    if tower["registers"]:
        tokens.append(("registers", "reg_token", tower["registers"]))
    found = []
    positions = f"{theirs}pos_embed"
    start = 0
    for name, their_name, count in tokens:
        found.append(Link(f"{ours}{name}", f"{theirs}{their_name}"))
        if not tower["no_embed_class"]:
            rows = slice(start, start + count)
            found.append(_positions(f"{ours}{name}_pos_embedding", positions, rows))
            start += count
    return [*found, _positions(f"{ours}pos_embedding", positions, slice(start, None))]


def _positions(ours: str, theirs: str, tokens: slice) -> Link:
    return Link(ours, theirs, lambda x: x[:, tokens])


def _block_links(tower: Mapping[str, Any], ours: str, theirs: str) -> list[Link]:
    qkv = f"{theirs}.attn.qkv"
    found = _attention_links(tower, ours, [(qkv, 0), (qkv, 1), (qkv, 2)], f"{theirs}.attn.proj")
    if not tower["qkv_bias"]:
        found = [link for link in found if link.theirs != f"{qkv}.bias"]
    for n in (0, 1):
        found += names.norm(f"{ours}/LayerNorm_{n}", f"{theirs}.norm{n + 1}")
        if tower["layer_scale"]:
            found.append(Link(f"{ours}/layer_scale_{n}", f"{theirs}.ls{n + 1}.gamma"))
    return found + hf_towers.mlp_links(ours, theirs)


def _map_links(tower: Mapping[str, Any], ours: str, theirs: str) -> list[Link]:
    inputs = [(f"{theirs}.q", 0), (f"{theirs}.kv", 0), (f"{theirs}.kv", 1)]
    return [
        *_attention_links(tower, ours, inputs, f"{theirs}.proj"),
        Link(f"{ours}/probe", f"{theirs}.latent"),
        *names.norm(f"{ours}/LayerNorm_0", f"{theirs}.norm"),
        *hf_towers.mlp_links(ours, theirs),
    ]


def _attention_links(
    tower: Mapping[str, Any], ours: str, inputs: list[tuple[str, int]], out: str
) -> list[Link]:
    """Links an `Attention`. Its query, key and value are each a numbered part of a `Linear`."""
    width = tower["width"]
    rows = {
        name: slice(part * width, (part + 1) * width)
        for name, (_, part) in zip(("query", "key", "value"), inputs, strict=True)
    }
    linears = [*(linear for linear, _ in inputs), out]
    found = names.attention(f"{ours}/MultiHeadDotProductAttention_0", linears, tower["num_heads"])
    return [dataclasses.replace(link, rows=rows.get(link.ours.split("/")[-2])) for link in found]
