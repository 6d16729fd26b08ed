"""What `devices.start` says on a machine whose GPU cannot be used. Its files are stand-ins."""

import logging
import types

import jax
import pytest

from jaxmem.errors import UserError
from jaxmem.runtime import devices, drivers

DRIVER = {"dev/nvidia0": ""}
CARD = {"sys/bus/pci/devices/1/vendor": "0x10de\n", "sys/bus/pci/devices/1/class": "0x030200\n"}
NO_CUDA = "operation cuInit(0) failed:\n CUDA_ERROR_SYSTEM_DRIVER_MISMATCH"


def plugin_fails():
    """Logs as JAX does, when a plugin's `initialize` raises."""
    try:
        raise RuntimeError(NO_CUDA)
    except RuntimeError:
        logging.getLogger("jax._src.xla_bridge").exception("Jax plugin configuration error")


@pytest.fixture
def start(tmp_path, monkeypatch, caplog):
    """Returns a function that starts twice on such a machine, and returns the warnings."""
    cpus = jax.devices()
    monkeypatch.setattr(drivers, "_ROOT", tmp_path)
    monkeypatch.setattr(logging.getLogger("jaxmem"), "propagate", True)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    def run(files, starting=None, platforms=None):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

        def find():
            if starting:
                starting()
            return cpus

        values = {"jax_platforms": platforms}
        config = types.SimpleNamespace(values=values, update=values.__setitem__)
        with monkeypatch.context() as patch:
            patch.setattr(jax, "config", config)
            patch.setattr(jax, "devices", find)
            assert devices.start() == devices.start() == cpus
        return [x.getMessage() for x in caplog.records if x.levelno >= logging.WARNING]

    return run


@pytest.mark.parametrize(
    ("files", "starting", "words"),
    [
        (CARD, None, "no driver offers it"),
        (CARD | DRIVER, None, "JAX has no plugin"),
        (CARD | DRIVER, plugin_fails, "failed: CUDA_ERROR_SYSTEM_DRIVER_MISMATCH. If nvidia-smi"),
    ],
)
def test_a_gpu_that_is_left_unused_gets_one_warning(start, files, starting, words):
    (warning,) = start(files, starting)
    assert words in warning


def test_whoever_has_no_gpu_or_wants_none_is_not_warned(start, monkeypatch):
    assert not start({})
    assert not start(CARD | DRIVER, platforms="cpu")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert not start(CARD | DRIVER, plugin_fails)


@pytest.mark.parametrize("platforms", [None, "cuda"])
def test_a_backend_that_cannot_start_is_a_users_error(start, platforms):
    def backend_fails():
        plugin_fails()
        raise RuntimeError("Unable to initialize backend 'cuda': it is not in the list")

    with pytest.raises(UserError, match=r"DRIVER_MISMATCH\. If nvidia-smi fails"):
        start(DRIVER, backend_fails, platforms)
