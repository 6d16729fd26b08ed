"""Translates the keys of a config that was written for big_vision."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

from jaxmem.config.defaults import DEFAULT_TRAINER, declared_keys
from jaxmem.config.levers import REMATS
from jaxmem.errors import UserError, unknown
from jaxmem.runtime import plugins

REPLACEMENTS = {
    "scan": "memory.remat",
    "remat_policy": "memory.remat",
    "dtype_mm": "dtype",
    "sharding_strategy": "memory.sharding",
}
_REMAT = {
    "nothing_saveable": "full",
    "everything_saveable": "none",
    "dots_saveable": "dots",
    "checkpoint_dots": "dots",
    "dots_with_no_batch_dims_saveable": "dots",
    "checkpoint_dots_with_no_batch_dims": "dots",
}
_NO_EFFECT = (  # They tune tf.data or checkpointing, or say what jaxmem works out by itself.
    *("cache", "cache_raw", "shuffle_buffer_size", "num_parallel_calls", "prefetch"),
    *("prefetch_to_host", "pp_modules", "ckpt_timeout", "checkpoint_timeout"),
    *("init_types", "mesh", "sharding_rules"),
)


def trainer_of(config: dict[str, Any]) -> str:
    """Returns the config's trainer. big_vision's configs name a model instead."""
    if "trainer" in config or "model_name" not in config:
        return str(config.get("trainer", DEFAULT_TRAINER))
    known = {
        model: name
        for name, module in plugins.shipped_modules().items()
        for model in getattr(module, "MODEL_NAMES", ())
    }
    name = known.get(str(config["model_name"]))
    if name is None:
        error = unknown("model_name", config["model_name"], known)
        raise UserError(f"{error} For another model, set trainer to your own file.")
    return name


def translate(config: dict[str, Any], keys: dict[str, Any], problems: list[str]) -> list[str]:
    """Replaces big_vision's keys by jaxmem's, in place, unless `keys` declares them.

    One memory setting serves the whole model, so where the towers differ the leanest is taken.
    Adds what has no equivalent to `problems`, and returns the keys dropped as having no effect.
    """
    scopes = [
        scope
        for scope, declared in zip(_scopes(config), _scopes(keys), strict=True)
        if not declared.keys() & REPLACEMENTS.keys()
    ]
    with noting(problems):
        remats = list(filter(None, map(_pop_remat, scopes)))
        if remats:
            _set_memory(config, "remat", max(remats, key=REMATS.index))
    if "sharding_strategy" not in keys:
        with noting(problems):
            _translate_sharding(config)
    with noting(problems):
        _translate_dtype(config, scopes)
    if "init_shapes" not in keys:
        with noting(problems):
            _translate_shapes(config)

    dropped: list[str] = []
    if declared_keys(keys["trainer"]) is not None:  # Else all that its config has is its own.
        dropped += _pop_without_effect(config, keys)
    translate_own = getattr(plugins.trainer_module(keys["trainer"]), "translate_big_vision", None)
    if translate_own:
        with noting(problems):
            dropped += translate_own(config) or ()
    return dropped


@contextlib.contextmanager
def noting(problems: list[str]) -> Iterator[None]:
    """Adds a mistake to `problems` and goes on, so that one message can name them all."""
    try:
        yield
    except UserError as error:
        problems.append(str(error))


def _pop_without_effect(config: dict[str, Any], keys: dict[str, Any]) -> Iterator[str]:
    """Removes the keys that have no effect here, and yields their dotted names."""
    places = ("", config, keys), ("input.", _section(config, "input"), keys["input"])
    for prefix, scope, declared in places:
        for key in [key for key in scope if key in _NO_EFFECT and key not in declared]:
            if key != "mesh" or len(scope[key] or ()) <= 1:
                del scope[key]
                yield prefix + key


def _scopes(config: dict[str, Any]) -> list[dict[str, Any]]:
    """Returns the sections in which big_vision puts a model's memory settings."""
    model = _section(config, "model")
    return [config, model, _section(model, "image"), _section(model, "text")]


def _pop_remat(scope: dict[str, Any]) -> str | None:
    """Removes `scan` and `remat_policy`, and returns the `memory.remat` that they mean."""
    scan = scope.pop("scan", None)
    policy = scope.pop("remat_policy", None)
    if scan is None and policy is None:
        return None
    remat = _REMAT.get(str(policy or "nothing_saveable"))
    if remat is None:
        raise UserError(
            f"remat_policy={policy!r} has no equivalent. "
            "Remove it, and set memory.remat to none, dots, attention or full."
        )
    return remat if scan or scan is None else "none"  # big_vision rematerialises only under scan.


def _translate_dtype(config: dict[str, Any], scopes: list[dict[str, Any]]) -> None:
    given = [scope.pop("dtype_mm", None) for scope in scopes]
    dtypes = [dtype for dtype in given if dtype]
    if not dtypes:
        return
    first = dtypes[0]
    if first not in ("float32", "bfloat16", "float16") or any(x != first for x in dtypes):
        raise UserError(
            f"dtype_mm={' and '.join(map(str, dtypes))} has no equivalent. "
            "Remove it, and set dtype to float32, bfloat16 or float16."
        )
    config["dtype"] = first


def _translate_sharding(config: dict[str, Any]) -> None:
    rules = config.pop("sharding_strategy", None) or ()
    found = set()
    for rule in rules if isinstance(rules, list | tuple) else [rules]:
        tactic = rule[-1] if isinstance(rule, list | tuple) and rule else rule
        match = re.fullmatch(r"(?P<name>replicate|fsdp)(\(.*\))?", str(tactic))
        if not match:
            raise UserError(
                f"sharding_strategy {tactic!r} has no equivalent. "
                "Remove it, and set memory.sharding to replicate, optimizer or fsdp."
            )
        found.add(match["name"])
    if found:
        _set_memory(config, "sharding", "fsdp" if "fsdp" in found else "replicate")


def _translate_shapes(config: dict[str, Any]) -> None:
    match config.pop("init_shapes", None):
        case [[_, height, width, _], [_, tokens]]:
            model = config["model"] = _section(config, "model")
            model["image"] = _section(model, "image") | {"res": (height, width)}
            model["text"] = _section(model, "text") | {"max_len": tokens}
        case shapes if shapes:
            raise UserError(
                f"init_shapes={shapes!r} has no equivalent. "
                "Remove it, and set model.image.res and model.text.max_len."
            )


def _set_memory(config: dict[str, Any], key: str, value: str) -> None:
    config["memory"] = _section(config, "memory") | {key: value}


def _section(parent: dict[str, Any], key: str) -> dict[str, Any]:
    return parent[key] if isinstance(parent.get(key), dict) else {}
