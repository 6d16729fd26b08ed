"""All that knows how an earlier release stored a run. Nothing here reads or writes a file."""

import copy
import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from jaxmem.config.defaults import OWN_KEYS
from jaxmem.config.load import override
from jaxmem.config.values import plain
from jaxmem.data.splits import with_defaults
from jaxmem.errors import UserError
from jaxmem.workdir.anchoring import anchored, is_same_source

_AS_IN_THE_SECOND_RELEASE = dict(ignore_marks=True, simple_holdout=True, estimate_counts=True)
_AS_IN_THE_FIRST_RELEASE = _AS_IN_THE_SECOND_RELEASE | dict(plain_folder=True)


def with_format(notes: dict[str, Any]) -> dict[str, Any]:
    """Returns a new checkpoint's notes with the oldest format that describes it.

    In format 1, a checkpoint holds all of its arrays. In format 2, its `frozen` names those that
    lie in a folder beside it. Releases that know only format 1 ask for an upgrade when they see 2.
    """
    return notes | {"format": 2 if notes["frozen"] else 1}


def upgraded_notes(notes: dict[str, Any], checkpoint: str) -> dict[str, Any]:
    """Returns a checkpoint's notes as they are written today, or refuses a newer format."""
    if notes["format"] > 2:
        raise UserError(f"{checkpoint} has format {notes['format']}, from a newer jaxmem. Upgrade.")
    return {"frozen": None} | notes


def upgraded(section: dict[str, Any]) -> dict[str, Any]:
    """An `object_hook` for stored configs, but for their `evals`.

    Towers once had 0 for "as in the variant". The first release's data had neither an `edition`
    nor the settings that have replaced it.
    """
    data = section.get("data")
    if "batch_size" in section and isinstance(data, dict):
        if "edition" not in data and "ignore_marks" not in data:
            data = data | {"edition": 1}
        return section | {"data": _without_edition(data)}
    sizes = {"width", "depth", "mlp_dim", "num_heads"}
    if section.keys() >= {"variant", *sizes}:
        return section | {key: None for key in sizes if section[key] == 0}
    return section


def upgraded_evals(evals: dict[str, Any], upgraded_input: Mapping[str, Any]) -> dict[str, Any]:
    """Returns stored `evals`, in which data that names the run's own is read as that is."""
    trained = upgraded_input.get("data", {})
    settings = _settings_in(trained)
    evals = copy.deepcopy(evals)
    for evaluator in evals.values():
        for key, data in _data_entries(evaluator).items():
            evaluator[key] = _without_edition(data)
            if settings and _is_same_data(data, trained):
                evaluator[key] |= settings
    return evals


def _without_edition(data: dict[str, Any]) -> dict[str, Any]:
    """Returns a `data` entry with the settings that read it as its `edition` did."""
    rest = {key: value for key, value in data.items() if key != "edition"}
    edition = data.get("edition")
    if edition not in (1, 2):
        return rest
    if not data.get("path"):  # A data set with a name has splits and counts of its own.
        return rest | {"simple_holdout": True} if data.get("holdout") else rest
    if edition == 1:
        return rest | _AS_IN_THE_FIRST_RELEASE | {"num_examples": "exact"}
    return rest | _AS_IN_THE_SECOND_RELEASE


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

    Releases that wrote no token kept the highest value, whatever the metric's name.
    """
    if origin_token or not keep_best or keep_best.startswith(("min:", "max:")):
        return keep_best
    return f"max:{keep_best}"


def with_stored_settings(stored_data: Mapping[str, Any], config: ConfigDict) -> ConfigDict:
    """Returns the config that reads the data as a run with `stored_data` has, if it is the same.

    The command that began a run of an earlier release lacks the settings that `upgraded` adds.
    """
    settings = _settings_in(stored_data)
    trained = plain(config.input.data)
    if not settings or not is_same_source(stored_data, trained):
        return config
    places = ["input.data"]
    for name, entry in plain(config.evals).items():  # Or a held-out split would take in others.
        for key, data in _data_entries(entry).items():
            if _is_same_data(data, trained):
                places.append(f"evals.{name}.{key}")
    changes = {f"{place}.{key}": value for place in places for key, value in settings.items()}
    return override(config, changes)


def warn_of_first_order(config_json: str) -> None:
    """Warns if a config.json reads data as the first release did. A resume then replaces it."""
    data = json.loads(config_json)["input"]["data"]
    if data.get("edition", 1) == 1 and "ignore_marks" not in data:
        logging.getLogger(__name__).warning(
            "This run began with the first release of jaxmem, so its remaining examples may come "
            "in another order than they would have."
        )


def _settings_in(data: Mapping[str, Any]) -> dict[str, Any]:
    """Returns those settings of a run's data that `_without_edition` may have made."""
    settings: dict[str, Any] = {key: True for key in _AS_IN_THE_FIRST_RELEASE if data.get(key)}
    if data.get("plain_folder") and data.get("num_examples") == "exact":
        settings["num_examples"] = "exact"
    return settings


def _data_entries(evaluator: object) -> dict[str, dict[str, Any]]:
    """Returns an evaluator's entries like `data` and `fit_data`."""
    items = evaluator.items() if isinstance(evaluator, dict) else ()
    return {key: data for key, data in items if key.endswith("data") and isinstance(data, dict)}


def _is_same_data(data: dict[str, Any], trained: dict[str, Any]) -> bool:
    """Whether an evaluator's data names the training data itself."""
    data = with_defaults(data)
    if not trained["path"]:
        return not data["path"] and data["name"] == trained["name"]
    paths = (anchored({"path": str(x["path"])}, [Path.cwd()])["path"] for x in (data, trained))
    return data["path"] == trained["path"] or len(set(paths)) == 1
