"""All that knows how an earlier release stored a run. Nothing here reads or writes a file."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from jaxmem.config.defaults import OWN_KEYS
from jaxmem.config.load import override, plain
from jaxmem.data.splits import with_defaults
from jaxmem.workdir.anchoring import anchored, is_same_source


def upgraded(section: dict[str, Any]) -> dict[str, Any]:
    """An `object_hook` for stored configs.

    Towers once had 0 for "as in the variant", and data had no `edition`, which was the first.
    """
    if section.keys() >= {"data", "batch_size"} and isinstance(section["data"], dict):
        return section | {"data": {"edition": 1} | section["data"]}
    sizes = {"width", "depth", "mlp_dim", "num_heads"}
    if section.keys() >= {"variant", *sizes}:
        return section | {key: None for key in sizes if section[key] == 0}
    return section


def with_own_keys(stored: dict[str, Any]) -> dict[str, Any]:
    """Returns the stored config of a trainer without `KEYS`, with its `OWN_KEYS` listed.

    Such a trainer may have used a name before the engine took it. The value's type shows that.
    """
    engine_types = {"ema_decay": (int, float), "keep_best": (str,), "wandb": (dict,)}
    own = [
        key
        for key, types in engine_types.items()
        if stored.get(key) is not None and type(stored[key]) not in types
    ]
    if stored.get("frozen_dtype", "float32") not in ("float32", "bfloat16"):
        own.append("frozen_dtype")
    return stored | {OWN_KEYS: own} if own else stored


def keep_best_as_applied(keep_best: str, origin_token: str) -> str:
    """Returns the `keep_best` that says which checkpoint a stored run has really kept.

    The first release, which wrote no token, kept the highest value whatever the metric's name.
    """
    if origin_token or not keep_best or keep_best.startswith(("min:", "max:")):
        return keep_best
    return f"max:{keep_best}"


def with_edition(stored_data: Mapping[str, Any], config: ConfigDict) -> ConfigDict:
    """Returns the config that reads the data as a run with `stored_data` has, if it is the same."""
    new = plain(config.input.data)
    edition = stored_data["edition"]
    if edition > new["edition"] or not is_same_source(stored_data, new):
        return config
    keys = ["input.data.edition"]
    for name, entry in plain(config.evals).items():  # Or a held-out split would take in others.
        for key, data in entry.items() if isinstance(entry, dict) else ():
            if key.endswith("data") and isinstance(data, dict) and _rereads(data, new, edition):
                keys.append(f"evals.{name}.{key}.edition")
    return override(config, dict.fromkeys(keys, edition))


def _rereads(data: dict[str, Any], trained: dict[str, Any], edition: int) -> bool:
    """Whether an evaluator's data names the training data itself, in a later edition."""
    data = with_defaults(data)
    if data["edition"] <= edition:
        return False
    if not trained["path"]:
        return not data["path"] and data["name"] == trained["name"]
    paths = (anchored({"path": str(x["path"])}, [Path.cwd()])["path"] for x in (data, trained))
    return data["path"] == trained["path"] or len(set(paths)) == 1
