"""Weights that never change are stored once, and every checkpoint still opens with its own."""

import json
import logging
import os
import shutil

import chex
import jax
import numpy as np
import pytest
from etils import epath
from support import TOY, random_state, random_variables, tiny_config, tiny_distill

from jaxmem.config import load_config
from jaxmem.errors import RunFailed, UserError
from jaxmem.loop import training
from jaxmem.step.builder import Step
from jaxmem.workdir.checkpoint import by_name, read_variables
from jaxmem.workdir.checkpointer import Checkpoints
from jaxmem.workdir.frozen import unchanging

LORA = {"lora.rank": 2}


def toy(keys=None, devices=2):
    return Step(load_config(TOY, LORA | (keys or {})), jax.devices()[:devices])


def opened(folder, step, **options):
    return Checkpoints(epath.Path(folder), unchanging=unchanging(step), **options)


def save(checkpoints, state, *steps):
    for step in steps:
        checkpoints.save(step, state)
    checkpoints.wait()


def shared(folder):
    return sorted(folder.glob("checkpoints/frozen-*"))


def largest_file(folder):
    return max((x for x in folder.rglob("*") if x.is_file()), key=lambda x: x.stat().st_size)


def kernel(folder, step=0):
    return read_variables(epath.Path(folder), step)[1].params["head"]["kernel"]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    step = toy()
    save(opened(folder, step), random_state(step), 1, 2)
    return folder


@pytest.fixture
def run(original, tmp_path):
    return shutil.copytree(original, tmp_path / "run")


def test_what_counts_as_unchanging():
    assert unchanging(toy()) == ["params/head/bias", "params/head/kernel", "frozen/gain"]
    assert unchanging(toy({"lora.rank": 0})) == []  # One number is not worth a folder.

    locked = {"schedule": [("img/.*|t", None), (".*", {})], "model.temperature_max": 100.0}
    step = Step(tiny_config(locked), jax.devices()[:1])
    tower = [name for name in by_name(step.state) if name.startswith("params/img/")]
    assert unchanging(step) == tower  # No optimizer changes t, but the clamp may.


@pytest.mark.full
def test_a_teacher_is_unchanging():
    step = Step(tiny_distill(), jax.devices()[:1])
    assert unchanging(step) == [name for name in by_name(step.state) if name.startswith("frozen/")]


def test_a_resume_on_other_devices_goes_on_with_the_same_folder(run):
    (folder,) = shared(run)
    step = toy({"memory.sharding": "fsdp"}, devices=4)
    checkpoints = opened(run, step)
    save(checkpoints, checkpoints.restore(step.state)[1], 3)
    assert shared(run) == [folder]
    wanted = random_variables(step)
    chex.assert_trees_all_equal(read_variables(epath.Path(run), 3)[1], wanted)
    own = largest_file(run / "checkpoints" / "3")
    assert own.stat().st_size < wanted.params["head"]["kernel"].nbytes / 4
    notes = json.loads((run / "checkpoints" / "3" / "_CHECKPOINT_METADATA").read_text())
    assert notes["custom_metadata"]["format"] == 2  # Which earlier releases refuse.


def test_each_checkpoint_keeps_its_own_weights_when_the_dtype_changes(run):
    exact = kernel(run)
    step = toy({"frozen_dtype": "bfloat16"})
    checkpoints = opened(run, step)
    state = checkpoints.restore(step.state)[1]
    save(checkpoints, state, 3)
    np.testing.assert_array_equal(kernel(run, 2), exact, strict=True)
    np.testing.assert_array_equal(kernel(run, 3), exact.astype("bfloat16"), strict=True)
    assert len(shared(run)) == 2
    save(checkpoints, state, 4)
    assert len(shared(run)) == 1
    np.testing.assert_array_equal(kernel(run, 3), exact.astype("bfloat16"))


def flip_a_bit(folder):
    data = bytearray(largest_file(folder).read_bytes())
    data[len(data) // 2] ^= 4
    largest_file(folder).write_bytes(data)


DAMAGE = {
    "removed": shutil.rmtree,
    "flipped bit": flip_a_bit,
    "cut short": lambda folder: os.truncate(largest_file(folder), 1000),
    "no metadata": lambda folder: (folder / "_METADATA").unlink(),
    "no index": lambda folder: (folder / "manifest.ocdbt").unlink(),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_is_named_and_nothing_is_touched(run, damage):
    (folder,) = shared(run)
    DAMAGE[damage](folder)
    before = sorted(run.rglob("*"))
    step = toy()
    with pytest.raises(UserError, match=f"Step 2 is damaged: .*{folder.name}"):
        opened(run, step).restore(step.state)
    with pytest.raises(UserError, match=folder.name):
        kernel(run, 1)
    assert sorted(run.rglob("*")) == before


def test_a_passing_fault_is_not_taken_for_damage(run):
    (folder,) = shared(run)
    file = largest_file(folder)
    file.unlink()
    file.symlink_to(file)
    with pytest.raises(RunFailed, match=f"{folder.name}: Too many levels"):
        kernel(run)


def test_weights_that_are_lost_during_a_run_are_saved_again(run, caplog):
    exact = kernel(run)
    (lost,) = shared(run)
    step = toy()
    checkpoints = opened(run, step)
    state = checkpoints.restore(step.state)[1]
    shutil.rmtree(lost)
    with caplog.at_level(logging.WARNING, "jaxmem"):
        save(checkpoints, state, 3)
    assert lost.name in caplog.text
    np.testing.assert_array_equal(kernel(run, 3), exact)
    shutil.copytree(*shared(run), lost)  # As the warning advises.
    np.testing.assert_array_equal(kernel(run, 2), exact)


def test_what_a_kill_before_the_first_checkpoint_left_is_not_used(run):
    for name in "12":
        shutil.rmtree(run / "checkpoints" / name)
    (run / "checkpoints" / "frozen-0123abcd.orbax-checkpoint-tmp").mkdir()
    step = toy()
    save(opened(run, step), random_state(step, seed=1), 1)
    assert len(shared(run)) == 1
    np.testing.assert_array_equal(kernel(run), random_variables(step, 1).params["head"]["kernel"])


@pytest.mark.full
def test_a_resumed_run_ends_as_one_that_never_stopped(tmp_path):
    keys = {"ckpt_steps": 2, "ema_decay": 0.5, "memory.offload": "optimizer"}
    config = load_config(TOY, LORA | keys)
    workdir = epath.Path(tmp_path)
    training.train(config, jax.devices()[:2], str(tmp_path))
    wanted = read_variables(workdir, averaged=True)
    folders = shared(tmp_path)
    shutil.rmtree(tmp_path / "checkpoints" / "6")
    training.train(config, jax.devices()[:2], str(tmp_path))
    chex.assert_trees_all_equal(read_variables(workdir, averaged=True), wanted)
    assert len(folders) == 1
    assert shared(tmp_path) == folders
