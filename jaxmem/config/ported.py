"""Translates the keys of a config that was written for big_vision."""

import logging
import re
from typing import Any

from jaxmem.errors import UserError

_REMAT = {
    "nothing_saveable": "full",
    "everything_saveable": "none",
    "dots_saveable": "dots",
    "checkpoint_dots": "dots",
    "dots_with_no_batch_dims_saveable": "dots",
    "checkpoint_dots_with_no_batch_dims": "dots",
}
_ONLY_VALUE = {
    "model_name": "proj.image_text.two_towers",
    "image_model": "vit",
    "text_model": "proj.image_text.text_transformer",
}
_NO_EFFECT = ("init_types", "pp_modules", "shuffle_buffer_size", "cache_raw", "prefetch")


def translate(config: dict[str, Any]) -> None:
    """Replaces big_vision's keys by jaxmem's, in place."""
    model = _section(config, "model")
    scopes = [config, model, _section(model, "image"), _section(model, "text")]
    found: dict[str, set[str]] = {"memory.remat": set(), "dtype": set(), "memory.sharding": set()}
    for scope in [*scopes, _section(config, "input")]:
        scan, policy = scope.pop("scan", None), scope.pop("remat_policy", None)
        if policy is not None and policy not in _REMAT:
            raise UserError(
                f"remat_policy={policy!r} has no equivalent. "
                "Set memory.remat to none, dots or full."
            )
        if scan is not None or policy is not None:  # big_vision rematerialises only under scan.
            remat = _REMAT[policy or "nothing_saveable"]
            found["memory.remat"].add("none" if scan is False else remat)
        if (dtype := scope.pop("dtype_mm", None)) is not None:
            if dtype not in ("float32", "bfloat16"):
                raise UserError(
                    f"dtype_mm={dtype!r} has no equivalent. Set dtype to float32 or bfloat16."
                )
            found["dtype"].add(dtype)
        for key, only in _ONLY_VALUE.items():
            if (value := scope.pop(key, only)) != only:
                raise UserError(f"{key}={value!r} has no equivalent. Set trainer to your own file.")
        for key in _NO_EFFECT:
            if scope.pop(key, None) is not None:
                logging.getLogger(__name__).info("big_vision's %s is not needed here.", key)
    for _, tactic in config.pop("sharding_strategy", ()):
        if not (match := re.fullmatch(r"(replicate|fsdp)(\(.*\))?", tactic)):
            raise UserError(
                f"sharding_strategy {tactic!r} has no equivalent. "
                "Set memory.sharding to replicate, optimizer or fsdp."
            )
        found["memory.sharding"].add(match[1])
    for key, values in found.items():
        if len(values) > 1:
            raise UserError(f"One {key} serves the whole model: set it to one of {sorted(values)}.")
        for value in values:
            *parent, leaf = key.split(".")
            (config.setdefault(parent[0], {}) if parent else config)[leaf] = value
    if shapes := config.pop("init_shapes", None):
        model = config.setdefault("model", {})
        model.setdefault("image", {})["res"] = tuple(shapes[0][1:3])
        model.setdefault("text", {})["max_len"] = shapes[1][1]


def _section(parent: dict[str, Any], key: str) -> dict[str, Any]:
    return parent[key] if isinstance(parent.get(key), dict) else {}
