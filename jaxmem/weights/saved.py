"""Tells the kinds of weights apart, and finds the config values that each one needs."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from jaxmem import trees
from jaxmem.config import durations
from jaxmem.config.defaults import ENGINE_KEYS, has_own_lora
from jaxmem.config.values import plain
from jaxmem.errors import UserError
from jaxmem.runtime import plugins, tensor_files
from jaxmem.runtime.hub import Repo, split_scheme
from jaxmem.runtime.layouts import LAYOUTS
from jaxmem.step import lora, teachers
from jaxmem.trainer import Variables
from jaxmem.weights import names, npz, saved_pp
from jaxmem.workdir.runs import locate, located, read_config, stored_config


def kind(source: str) -> Literal["npz", "workdir", "hf"]:
    """Returns what `source` names, without using the hub."""
    scheme, _ = split_scheme(source)
    if scheme:
        return "hf"
    if source.endswith(".npz"):
        return "npz"
    if "://" in source:
        return "workdir"
    path = Path(source).expanduser()
    if path.is_file() and not source.endswith(tensor_files.SUFFIXES):
        raise UserError(
            f"{source} is a file, but not a .npz, {', '.join(tensor_files.SUFFIXES)}. Give one of "
            "those, a workdir, or a Hugging Face id or folder."
        )
    checkpoints = path if path.name == "checkpoints" else path / "checkpoints"
    epochs = sorted(checkpoints.glob("epoch_*.pt"), key=lambda x: (len(x.name), x.name))
    if epochs:
        raise UserError(f"{source} is a run of open_clip. Give one checkpoint, as in {epochs[-1]}.")
    return "workdir" if (path / "checkpoints").is_dir() else "hf"


def run_config(source: str) -> dict[str, Any]:
    """Returns the config values of a .npz, if any, or of a workdir's newest checkpoint.

    It runs no code.
    """
    if kind(source) != "npz":
        from jaxmem.workdir.checkpoint import saved_steps  # Orbax takes seconds to import.

        workdir = locate(source)
        step = max(saved_steps(workdir), default=None)
        return located(plain(read_config(workdir, step=step)), workdir, step)
    recorded = npz.description(source)
    if "trainer" in recorded:
        recorded["trainer"] = plugins.vetted(recorded["trainer"])
    return recorded


def describe(source: str, trainer: str | None = None) -> dict[str, Any]:
    """Returns nested config values: `trainer`, its own keys, and an `input.pp` for inference.

    Weights from elsewhere are described by `trainer`, or else by the shipped one that knows them.
    """
    form = kind(source)
    if form == "hf":
        keys = _describer_keys(Repo(source))
    else:
        recorded = run_config(source)
        if "trainer" in recorded:
            return recorded if form == "npz" else describe_run(recorded)
        keys = [form]

    modules = {trainer: plugins.trainer_module(trainer)} if trainer else plugins.shipped_modules()
    known = {
        key: (name, describer)
        for name, module in modules.items()
        for key, describer in vars(module).get("DESCRIBERS", {}).items()
    }
    for key in keys:
        if key in known:
            name, describer = known[key]
            return describer(source) | {"trainer": name}
    what = "has the layout of" if keys[-1] in LAYOUTS else "is a model of type"
    raise UserError(f"{source} {what} {keys[-1]!r}. Known are: {', '.join(known)}.")


def _describer_keys(repo: Repo) -> list[str]:
    """Returns the `architectures` and the `model_type` in a config.json, or else the layouts."""
    if repo.layout != "transformers":
        return repo.layouts
    config = repo.json()
    return [*(config.get("architectures") or ()), str(config.get("model_type"))]


def read_run(source: str, like: Variables | None = None) -> Variables:
    """Returns all variables of a workdir or a .npz. They must have the shapes of any `like`."""
    from jaxmem.workdir.checkpoint import read_variables  # Orbax takes seconds to import.

    if kind(source) == "npz":
        saved = npz.read(source)
    else:
        workdir = locate(source)
        step, variables = read_variables(workdir)
        config = stored_config(workdir, step)
        flat = trees.flatten(teachers.without(variables, config)._asdict())
        del variables  # So that each kernel is freed once it has been merged.
        saved = lora.merged_flat(flat, config)
    if like is None:
        return saved
    pairs = zip(like, saved, strict=True)
    return Variables(*(names.fill(shapes, trees.flatten(x), source) for shapes, x in pairs))


def describe_run(config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the part of a run's config that its weights need."""
    shared = ENGINE_KEYS.keys() - {"lora"} if has_own_lora(config) else ENGINE_KEYS
    own = {k: x for k, x in config.items() if k not in shared and not durations.rivals(k)}
    if teachers.is_in(config):
        own = {key: x for key, x in own.items() if key not in teachers.KEYS}
    pp = saved_pp.inference_pp(config)
    return own | dict(trainer=config["trainer"], input=dict(pp=pp))
