"""Exports a run. Nothing at the destination changes until all of the export is written."""

import contextlib
import json
import re
import tempfile
from pathlib import Path

from etils import epath
from ml_collections import ConfigDict

from jaxmem.config.values import plain
from jaxmem.errors import UserError
from jaxmem.runtime import plugins
from jaxmem.step import lora, teachers
from jaxmem.trainer import Variables
from jaxmem.weights import blending, drafts, npz, peft_export, publishing, saved
from jaxmem.weights.open_clip.exports import point_at
from jaxmem.workdir.checkpoint import FROZEN, chosen_step, read_variables
from jaxmem.workdir.runs import absolute, in_bucket, locate, located, read_config
from jaxmem.workdir.storage_faults import names_in

_HOOKS = {"hf": ["export_hf"], "open_clip": ["export_open_clip"], "peft": ["export_hf", "hf_links"]}
"""What a trainer's file must define for each format that is a folder."""
_MODEL_FILE = r"(?!adapter_).*model.*\.(safetensors|bin)"


def export(
    path: str,
    form: str,
    out: str,
    trainer: str | None = None,
    which: str = "",
    ema: bool = False,
    blend: float = 1,
) -> int:
    """Writes a checkpoint in the workdir `path` in the format `form`, and returns its step.

    `which` is a step or "best", and by default the newest. With `ema`, the averages are written.
    `blend` is the share of the trained weights, beside those of `model_init`.

    For "hf", the trainer's file defines `export_hf(config, variables, folder)`, and for "open_clip"
    `export_open_clip`. Each gets NumPy variables and an empty local folder. A trainer that is not
    shipped must be named in `trainer`.
    """
    if not 0 <= blend <= 1:
        raise UserError(f"--blend is the share of the trained weights, from 0 to 1, not {blend:g}.")
    workdir = locate(path)
    target = absolute(out)
    newest = read_config(workdir, trainer)
    if form != "npz":
        _check_trainer(newest.trainer, form)
    step = chosen_step(workdir, which) if which else 0
    try:
        _check_target(target, form)
        step, variables = read_variables(workdir, step, ema)
        config = read_config(workdir, trainer, step)
        variables = teachers.without(variables, config)
        # The tokenizer and `model_init` are read again, wherever this command is run.
        here = ConfigDict(located(plain(config), workdir, step)).lock()
        if blend < 1:
            variables = blending.blended(workdir, here, variables, blend)
        with drafts.scratch(_drafting_place(target)) as scratch:
            draft = scratch / "draft"
            if form == "npz":
                merged = lora.merged(variables, plain(config))
                npz.write(draft, merged, saved.describe_run(plain(config)))
            else:
                # The log does not describe weights that are nearer to the start.
                logged = _logged_near(workdir, step) if blend >= 0.5 else []
                _write_folder(form, here, variables, logged, draft)
            if form == "open_clip":
                point_at(draft, str(target))
            with drafts.uninterrupted():
                publishing.publish(draft, target)
    except (OSError, ImportError) as error:
        raise UserError(f"Cannot write {out}: {error}") from error
    return step


def _drafting_place(target: epath.Path) -> Path:
    """Returns a folder on the target's file system, so that renaming is all that is left to do."""
    if in_bucket(target):
        return Path(tempfile.gettempdir())
    return Path(target if target.is_dir() else target.parent)


def _check_trainer(trainer: str, form: str) -> None:
    hooks = vars(plugins.trainer_module(trainer))
    for hook in _HOOKS[form]:
        if hook not in hooks:
            others = "hf or npz" if "export_hf" in hooks else "npz"
            raise UserError(
                f"The trainer {trainer} defines no {hook}, so it cannot write --format {form}. "
                f"Use --format {others}."
            )


def _write_folder(
    form: str, config: ConfigDict, variables: Variables, logged: list[dict[str, float]], draft: Path
) -> None:
    draft.mkdir()
    if form == "peft":
        base = peft_export.base_of(config)
        _write_model("hf", config, variables, logged, draft)
        peft_export.write(config, variables.params, base, draft)
    else:
        _write_model(form, config, variables, logged, draft)
    publishing.follow_umask(draft)


def _write_model(
    form: str, config: ConfigDict, variables: Variables, logged: list[dict[str, float]], draft: Path
) -> None:
    """Has the trainer write the model, with any adapters merged in."""
    hooks = vars(plugins.trainer_module(config.trainer))
    variables = lora.merged(variables, plain(config))
    if f"before_export_{form}" in hooks:
        variables = hooks[f"before_export_{form}"](config, variables, logged)
    hooks[f"export_{form}"](config, variables, draft)


def _logged_near(workdir: epath.Path, step: int) -> list[dict[str, float]]:
    """Returns the lines of metrics.jsonl, from the nearest to `step` to the farthest."""
    path = workdir / "metrics.jsonl"
    if not path.exists():
        return []
    lines = []
    for text in path.read_text().splitlines():
        with contextlib.suppress(json.JSONDecodeError):  # Cut short by a kill.
            lines.append(json.loads(text))
    return sorted(lines, key=lambda line: abs(line["step"] - step))


def _check_target(target: epath.Path, form: str) -> None:
    for folder in (target, *target.parents):
        is_ours = re.fullmatch(rf"\d+|{FROZEN}", folder.name)
        is_checkpoint = is_ours and folder.parent.name == "checkpoints"
        if is_checkpoint and (folder.parent.parent / "metrics.jsonl").exists():
            raise UserError(
                f"--out {target} is in the folder of a checkpoint, which training may remove. "
                f"Give a path outside {folder.parent}."
            )
    if form == "npz" and (target.suffix != ".npz" or target.is_dir()):
        raise UserError(f"--out {target} must name a file that ends in .npz.")
    if form != "npz" and target.exists():
        if not target.is_dir():
            raise UserError(f"--out {target} is a file, but --format {form} writes a folder.")
        if (target / "checkpoints").exists():
            raise UserError(f"--out {target} is a workdir, with its own config.json. Give another.")
        models = [name for name in names_in(target) if re.fullmatch(_MODEL_FILE, name)]
        if form == "peft" and models:
            raise UserError(
                f"--out {target} has the model {min(models)}, which would be taken for the "
                "adapter's base. Give another folder."
            )
