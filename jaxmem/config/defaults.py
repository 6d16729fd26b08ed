"""The keys that all trainers share, their defaults, and the values that they may take."""

import copy
import dataclasses
from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from jaxmem.config import levers, limits
from jaxmem.config.keys import Choice, Lever, Number, choice, size, without_lever
from jaxmem.runtime import plugins

DEFAULT_TRAINER = "contrastive"
"""For a config that names none. The package names no other method."""

OWN_KEYS = "own_keys"
"""Under this key, a migrated config lists the shared keys that its trainer serves itself."""

DATA_KEYS: dict[str, Any] = {
    "name": "",
    "split": "train",
    "data_dir": "",
    "path": "",
    "mask_path": "",
    "holdout": Number(0.0, high=1),
    "image_key": "",
    "caption_key": "",
    "negative_key": "",
    "encoding": "",
    "weights": None,
    "resample": False,
    "caption_lines": False,
    "num_examples": None,
    "ignore_marks": False,  # Only the usual names of folders and files make splits.
    "simple_holdout": False,  # It takes only from "train", and does not look for copies.
    "estimate_counts": False,  # Uneven shards are not counted, but estimated from their sizes.
    "plain_folder": False,  # A folder is read whole, with no splits and no search for captions.
}

# Any other entry is a default whose type the value must have. None takes any value, and {} any
# keys: the code that reads them checks them. Durations are in `durations.py`.
_KEYS: dict[str, Any] = {
    "trainer": DEFAULT_TRAINER,
    "seed": Number(0, high=2**32),
    "fake_devices": Number(0),
    "ckpt_minutes": Number(0.0),
    "ckpt_keep_last": Number(2, low=1),
    "keep_best": "",
    "wandb": None,
    "skip_nonfinite": Number(0),
    "model_init": None,
    "input": {
        "batch_size": size(128, limits.BATCH),
        "pp": "",
        "data": DATA_KEYS,
        "max_skipped": Number(0.05, high=1),
    },
    "optax_name": "scale_by_adam",
    "optax": {},
    "lr": Number(1e-3),
    "reference_batch_size": Number(0),
    "lr_mults": (),
    "lr_layer_decay": Number(1.0),
    "wd": Number(0.0),
    "wd_mode": choice("big_vision", "adamw"),
    "wd_mults": ((".*/kernel$", 1.0),),
    "wd_schedule": {},
    "grad_clip_norm": Number(0.0),
    "schedule": None,
    "ema_decay": Number(0.0, high=1),
    "lora": {"alpha": Number(0.0), "targets": None, "whole": None},
    "evals": {},
}


def _merge(base: Mapping[str, Any], extra: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the keys of both, section by section. Where both have one, `extra` wins."""
    merged = dict(base)
    for key, spec in extra.items():
        known = base.get(key)
        if isinstance(known, Mapping) and isinstance(spec, Mapping):
            merged[key] = _merge(known, spec)
        elif isinstance(known, Lever) and not isinstance(spec, Lever):
            # A trainer that gives a lever another default keeps the rest of it.
            merged[key] = dataclasses.replace(known, values=spec)
        else:
            merged[key] = spec
    return merged


ENGINE_KEYS = _merge(_KEYS, levers.ENGINE_LEVERS)


def declared_keys(trainer: str) -> Mapping[str, Any] | None:
    """Returns the trainer's `KEYS`, or None if it declares none."""
    return getattr(plugins.trainer_module(trainer), "KEYS", None)


def schema(trainer: str) -> dict[str, Any]:
    """Returns the keys of the engine and of a trainer, each as it is declared."""
    declared = declared_keys(trainer)
    keys = _merge(ENGINE_KEYS, declared or {}) | {"trainer": plugins.resolve(trainer)}
    if declared and "lora" in declared:  # It is then the trainer's alone.
        keys["lora"] = declared["lora"]
    return keys


def trainer_levers(trainer: str) -> dict[str, Lever]:
    """Returns the levers of the engine and of a trainer, by their dotted names."""
    return levers.among(schema(trainer))


def has_own_lora(config: Mapping[str, Any]) -> bool:
    """Whether `lora` is a key of the trainer's. The shared section always has `whole`."""
    if "lora" not in config:
        return False
    return not (isinstance(config["lora"], Mapping | ConfigDict) and "whole" in config["lora"])


def undeclared_own_keys(config: Mapping[str, Any]) -> list[str]:
    """Returns the shared keys that a trainer without `KEYS` serves itself."""
    own = list(config.get(OWN_KEYS, ()))
    return [*own, "lora"] if has_own_lora(config) else own


def engine_value(config: ConfigDict, key: str) -> Any:
    """Returns `config[key]`, or None if the trainer has that key and so serves it itself."""
    declared = declared_keys(config.trainer)
    own = undeclared_own_keys(config) if declared is None else declared
    return None if key in own else config[key]


def default_values(keys: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the nested dict of defaults."""

    def default(spec: Any) -> Any:
        if isinstance(spec, Mapping):
            return default_values(spec)
        spec = without_lever(spec)
        return spec.default if isinstance(spec, Choice | Number) else copy.deepcopy(spec)

    return {key: default(spec) for key, spec in keys.items()}


def base_config(trainer: str = DEFAULT_TRAINER) -> ConfigDict:
    """Returns a config that holds every default, for a config file to fill in.

    Args:
        trainer: The name of a shipped trainer, or the path of your own file or folder. In a
            config file, a relative path starts at that file's folder.
    """
    return ConfigDict(default_values(schema(trainer)), type_safe=False)
