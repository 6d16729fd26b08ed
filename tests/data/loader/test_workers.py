"""Worker processes, with ops that a config file defines."""

import contextlib
import itertools
import multiprocessing
import os
import signal
import subprocess
import sys

import numpy as np
import psutil
import pytest
from image_files import flat
from support import ROOT

from jaxmem.data import pp
from jaxmem.data.loader import batches as loader
from jaxmem.data.loader.skipping import Tally
from jaxmem.data.source import as_source
from jaxmem.errors import UserError
from jaxmem.runtime import plugins

pytestmark = pytest.mark.slow

CONFIG = """
import multiprocessing, os
from jaxmem.data import register_op
from jaxmem.errors import UserError

def draw(rng):
    return rng.random()

@register_op("stamp")
def stamp():
    hidden = lambda: os.environ.get("CUDA_VISIBLE_DEVICES") == ""
    return lambda example, rng: {**example, "x": draw(rng), "pid": os.getpid(), "hidden": hidden()}

@register_op("fail_in_worker")
def fail_in_worker(die):
    def transform(example, rng):
        if multiprocessing.parent_process():
            if die:
                os._exit(9)
            raise UserError("Short.")
        return example
    return transform

def get_config():
    return {}
"""
SOURCE = [{"id": i, "image": flat((i, 0, 0)) if i != 5 else b""} for i in range(24)]

SCRIPT = """
from jaxmem.runtime import devices
devices.import_jax()
import numpy as np, sys
from jaxmem.data import pp
from jaxmem.data.loader import batches as loader
from jaxmem.data.source import as_source
arguments = dict(seed=0, batch_size=4, start_step=0, pieces=[range(4)], options={"workers": 1})
try:
    source = as_source([{"x": np.zeros(9)}])
    with loader.train_batches(source, pp.parse(""), **arguments) as batches:
        print(next(batches)["x"].shape, flush=True)
        sys.stdin.read()
except KeyboardInterrupt:
    pass
"""


@pytest.fixture(autouse=True)
def _ops_of_a_config_file(tmp_path):
    (tmp_path / "mine.py").write_text(CONFIG)
    plugins.config_module(str(tmp_path / "mine.py"))


def take(spec, workers, tally=None):
    arguments = dict(seed=0, batch_size=8, start_step=3, pieces=[range(8)], tally=tally)
    options = {"workers": workers}
    with loader.train_batches(
        as_source(SOURCE), pp.parse(spec), options=options, **arguments
    ) as batches:
        taken = list(itertools.islice(batches, 6))
    return {key: np.concatenate([batch[key] for batch in taken]) for key in taken[0]}


def test_workers_give_the_batches_of_a_thread(monkeypatch, capfd):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    expected, tally = take("decode|stamp", 0), Tally(24, 0.05)
    monkeypatch.setattr(loader, "_CHUNK_BYTES", 450)
    actual = take("decode|stamp", 2, tally)
    for key in ("id", "image", "x"):
        np.testing.assert_array_equal(actual[key], expected[key], strict=True)
    assert tally.skipped == 2
    assert len(set(actual["pid"]) - {os.getpid()}) == 2
    assert actual["hidden"].all()
    assert os.environ["CUDA_VISIBLE_DEVICES"] == "0"
    assert not multiprocessing.active_children()
    assert all(
        "Skipped" in line or "workers" in line for line in capfd.readouterr().err.splitlines()
    )


@pytest.mark.parametrize(("die", "message"), [(False, r"^Short\.$"), (True, "worker died")])
def test_a_failure_in_a_worker_is_a_short_message(die, message):
    with pytest.raises(UserError, match=message):
        take(f"fail_in_worker({die})", 1)
    assert not multiprocessing.active_children()


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_workers_end_with_a_script_that_has_no_main_guard(ending, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    with subprocess.Popen(
        [sys.executable, tmp_path / "script.py"],
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as script:
        assert script.stdout.readline() == "(4, 9)\n"
        children = psutil.Process(script.pid).children()
        try:
            # Ctrl-C reaches the whole group; the kernel's kill for memory, one process.
            (os.killpg if ending == signal.SIGINT else os.kill)(script.pid, ending)
            output = script.communicate(timeout=40)  # The workers hold these pipes too.
        finally:
            for child in children:
                with contextlib.suppress(psutil.NoSuchProcess):
                    child.kill()
    assert "Traceback" not in output[1]
    assert ending == signal.SIGKILL or output == ("", "")
