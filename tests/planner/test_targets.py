"""The GPU and TPU compilers, with no device attached."""

import os
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import pytest
from compilers import H100, V5E, needing_its_compiler
from planning import GIB, plan
from support import TOY

from jaxmem.planner import plan_function, targets

ACCELERATORS = [name for name in targets.NAMES if name not in ("local", "cpu")]

REFUSE_NETWORK = r"""
#include <errno.h>
#include <netdb.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
static void note(void) { fclose(fopen(getenv("NETWORK_LOG"), "a")); }
int connect(int fd, const struct sockaddr *to, socklen_t size) {
  if (to->sa_family == AF_INET || to->sa_family == AF_INET6) note();
  errno = ECONNREFUSED;
  return -1;
}
int getaddrinfo(const char *n, const char *s, const struct addrinfo *h, struct addrinfo **r) {
  note();
  return EAI_FAIL;
}
"""


@pytest.mark.parametrize("kind", [needing_its_compiler(kind) for kind in ("gpu", "tpu")])
def test_every_target_compiles_a_step_for_256_devices(kind):
    names = [name for name in ACCELERATORS if name.startswith("tpu") == (kind == "tpu")]
    rows = plan(TOY, *(f"--target={name}:256" for name in names), "--per_device_batch=8")
    assert [(row["target"], row["devices"], row["fits"]) for row in rows] == [
        (name, 256, True) for name in names
    ]


@pytest.mark.parametrize("name", [needing_its_compiler(name) for name in ACCELERATORS])
def test_counts_give_that_many_devices_of_that_kind(name):
    for count in [n for n in targets.valid_counts(name) if n <= 256]:
        target = targets.Target(name, count)
        assert len(target.devices()) == count
        assert target.devices()[0].device_kind == target.kind


@pytest.mark.tpu
@pytest.mark.parametrize("name", [name for name in ACCELERATORS if name.startswith("tpu")])
def test_a_tpu_overflow_is_an_answer(name):
    blocks = [jax.ShapeDtypeStruct((2**15, 2**15), jnp.float32)] * 16
    row = plan_function(lambda xs: [jnp.sin(x) for x in xs], blocks, target=name)
    assert row.fits is False
    assert row.peak_bytes == pytest.approx(128 * GIB, rel=0.02)
    assert f"{row.capacity_bytes / GIB:.2f}G" in row.error


@pytest.mark.tpu
def test_a_tpu_plan_is_what_the_compiler_allocates(tmp_path):
    def total(weights, x):
        layer = jax.checkpoint(lambda x, w: (jnp.sin(jnp.tanh(x @ w) @ w), None))
        return jax.lax.scan(layer, x, weights)[0].sum()

    dumping = jax.jit(jax.grad(total), compiler_options={"xla_dump_to": str(tmp_path)})
    args = (jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in ((12, 512, 512), (2**15, 512)))
    row = plan_function(dumping, *args, target="tpu-v4")
    (report,) = tmp_path.glob("*memory-usage-report.txt")
    allocated = int(re.search(r"Total bytes: (\d+)", report.read_text())[1])
    assert row.peak_bytes == pytest.approx(allocated, rel=0.01)


@pytest.mark.compiler
def test_the_api_works_after_jax_has_started():
    code = (
        "import jax; jax.devices(); from jaxmem.planner import plan_function;"
        "print(plan_function(jax.numpy.sin, jax.numpy.ones(2**20), target='h100:8').peak_bytes)"
    )
    clean = {key: value for key, value in os.environ.items() if key != "JAX_PLATFORMS"}
    assert int(subprocess.check_output([sys.executable, "-c", code], env=clean)) == 8 * 2**20


@pytest.mark.compiler
def test_rows_that_do_not_fit_do_not_end_the_sweep():
    sizes = f"--vary=input.batch_size={2**25},64"
    rows = plan(TOY, "--target=l4:1", sizes)
    assert [row["fits"] for row in rows] == [False, True]


@pytest.mark.parametrize("target", [H100, V5E])
def test_planning_opens_no_network_connection(tmp_path, target):
    """A preloaded library refuses and notes every attempt, those of native code included."""
    library, log = tmp_path / "refuse.so", tmp_path / "attempts"
    compiler = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", library]
    subprocess.run(compiler, input=REFUSE_NETWORK, text=True, check=True)
    environment = {
        "LD_PRELOAD": str(library),
        "NETWORK_LOG": str(log),
        "XDG_CACHE_HOME": str(tmp_path),
    }

    rows = plan(TOY, f"--target={target}", environment=environment)
    assert [row["fits"] for row in rows] == [True]
    assert not log.exists()

    attempt = "import socket; socket.socket().connect_ex(('127.0.0.1', 9))"
    subprocess.run([sys.executable, "-c", attempt], env=os.environ | environment, check=True)
    assert log.exists()
