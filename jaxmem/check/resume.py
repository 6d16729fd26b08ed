"""A run that is resumed from its checkpoint against one that went on, through the real loop."""

import shutil
from pathlib import Path

import jax
import numpy as np
from etils import epath
from PIL import Image

from jaxmem.check import small_model
from jaxmem.check.accuracy import error
from jaxmem.check.outcome import Bench, Figure, Outcome
from jaxmem.config.load import override
from jaxmem.data.tokenizers import DIGIT_WORDS
from jaxmem.loop import training
from jaxmem.runtime import devices, hosts
from jaxmem.trainer import Variables
from jaxmem.workdir import checkpoint, storage_faults

_RESUMED_STEP = 2
_BOUND = 1e-4


def check(bench: Bench, offload: str) -> Outcome:
    """Trains with a save after every step, and then again from the middle with no such saves.

    So the two differ if a checkpoint is wrong, or if a save disturbs the step that follows it.
    """
    if not all(sees for (sees,) in hosts.everyone(bench.folder.exists())):
        return Outcome(skipped="Saving from several hosts needs a --workdir that all of them see.")
    storage_faults.silence_orbax()
    devices.cache_compiles(bench.devices)
    data = bench.folder / "data"
    workdir = epath.Path(bench.folder / "run")
    memory = dict(offload=offload, sharding="fsdp")
    config = small_model.config_with(bench, {"input.data.path": str(data), "memory": memory})
    config.ckpt_keep_last = config.total_steps

    def train(save_period: int) -> tuple[float, Variables]:
        hosts.everyone(0)  # The others wait for the files of process 0.
        saving = override(config, {"ckpt_steps": save_period})
        with jax.default_matmul_precision("highest"):
            summary = training.train(saving, bench.devices, str(workdir))
        _, variables = checkpoint.read_variables(workdir, config.total_steps)
        hosts.everyone(0)
        return summary.metrics["training_loss"], variables

    if hosts.leads():
        _write_pairs(data, 2 * config.input.batch_size)
    expected_loss, expected_weights = train(save_period=1)
    if hosts.leads():
        _keep_only(workdir, _RESUMED_STEP)
    loss, weights = train(save_period=config.total_steps)
    if _RESUMED_STEP not in checkpoint.saved_steps(workdir):
        return Outcome(error=f"The checkpoint of step {_RESUMED_STEP} was not kept whole.")

    weights_error = error(weights, expected_weights, floor=small_model.FLOOR)
    loss_figure = Figure("last loss after resuming, error", error(loss, expected_loss), _BOUND)
    return Outcome(
        [loss_figure, Figure("last weights after resuming, error", weights_error, _BOUND)]
    )


def _write_pairs(folder: Path, count: int) -> None:
    """Writes images of noise, each with a caption of digits beside it."""
    folder.mkdir()
    rng = np.random.default_rng(0)
    for number in range(count):
        pixels = rng.integers(256, size=(small_model.SIDE, small_model.SIDE, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(folder / f"{number}.png")
        (folder / f"{number}.txt").write_text(" ".join(rng.choice(DIGIT_WORDS, 3)))


def _keep_only(workdir: epath.Path, step: int) -> None:
    for other in checkpoint.saved_steps(workdir):
        if other != step:
            shutil.rmtree(workdir / "checkpoints" / str(other))
