"""Reads big_vision's ViT configs, with today's keys and with those of 2022."""

from collections.abc import Iterator
from typing import Any

from jaxmem import trees
from jaxmem.data import parse_pp
from jaxmem.errors import UserError
from jaxmem.evaluators import check_evaluator

_MOVED = {
    "dataset": "input.data.name",
    "train_split": "input.data.split",
    "batch_size": "input.batch_size",
    "pp_train": "input.pp",
    "num_epochs": "total_epochs",
    "checkpoint_steps": "ckpt_steps",
    "keep_checkpoint_steps": "keep_ckpt_steps",
}
_CACHES = ("cache", "cache_raw", "cache_final", "prefetch")


def translate(config: dict[str, Any]) -> Iterator[str]:
    """Renames keys in place, and yields those that it removes because they have no effect."""
    if config.pop("model_name", None):
        config.setdefault("loss", "sigmoid_xent")
        for old, new in _MOVED.items():
            if old in config:
                *parents, leaf = new.split(".")
                section = config
                for parent in parents:
                    section = section.setdefault(parent, {})
                section[leaf] = config.pop(old)
        model = config.get("model")
        if isinstance(model, dict) and "variant" not in model:
            model.setdefault("mlp_dim", 4 * model.get("width", 768))
        if config.pop("fewshot", None):  # big_vision reads only evals.fewshot, too.
            yield "fewshot"
    mixup = config.get("mixup")
    if isinstance(mixup, dict) and not mixup.get("fold_in"):
        mixup.pop("fold_in", None)
    data_dir = trees.flatten(config).get("input/data/data_dir")
    for name, entry in _evaluators(config):
        if entry.get("type") == "classification":
            if "pp_fn" in entry:
                entry["pp"] = entry.pop("pp_fn")
            if "dataset" in entry:
                old_data = dict(name=entry.pop("dataset"), split=entry.pop("split", "train"))
                entry["data"] = old_data | entry.get("data", {})
            if isinstance(entry.get("data"), dict) and data_dir:
                entry["data"].setdefault("data_dir", data_dir)
            for key in sorted(entry.keys() & _CACHES):
                del entry[key]
                yield f"evals.{name}.{key}"


def unsupported(config: dict[str, Any]) -> Iterator[str]:
    """Yields what is wrong with the ops and the evaluators, which would else show one at a time."""
    for op in str(config.get("input", {}).get("pp", "")).split("|"):
        try:
            parse_pp(op)
        except UserError as error:
            yield f"input.pp: {error}"
    for name, entry in _evaluators(config):
        data = entry.get("data")
        if isinstance(data, dict):  # It may take the rest from input.data.
            entry = entry | {"data": config["input"]["data"] | data}
        try:
            check_evaluator(name, entry)
        except UserError as error:
            yield str(error)


def _evaluators(config: dict[str, Any]) -> list[tuple[str, dict[str, Any]]]:
    evals = config.get("evals")
    entries = evals.items() if isinstance(evals, dict) else ()
    return [(name, entry) for name, entry in entries if isinstance(entry, dict)]
