"""The promise of flat memory, from the compilers."""

import re

import jax
import jax.numpy as jnp
import pytest
from compilers import H100, V5E
from jax.sharding import AbstractMesh, NamedSharding
from jax.sharding import PartitionSpec as P
from planning import MIB, by_settings, plan, spread

from jaxmem.losses import sigmoid_loss, softmax_loss
from jaxmem.planner import plan_function, target_mesh
from jaxmem.planner.timing import constants
from jaxmem.runtime import compiling

pytestmark = pytest.mark.usefixtures("default_generator")

GPU = compiling.Chip("gpu")
LOSS = "configs/siglip_b16.py", "--only=loss"
FLAT_VARIANTS = "--vary=loss.kind=sigmoid,softmax", "--vary=loss.collective=ppermute,psum"


@pytest.mark.slow
def test_fused_losses_are_flat_on_cpu():
    flags = *LOSS, *FLAT_VARIANTS, "--config.dtype=float32"
    sizes = by_settings(plan(*flags, "--target=cpu:2,128", "--per_device_batch=1024"), "loss_bytes")
    tenfold = by_settings(plan(*flags, "--target=cpu:2", "--per_device_batch=10240"), "loss_bytes")
    assert len(sizes) == 4
    for variant, values in sizes.items():
        assert max(values) <= 24 * MIB, variant
        assert spread(values) <= 0.02, variant
        assert tenfold[variant][0] <= 10.5 * values[0], variant


@pytest.mark.full
@pytest.mark.slow
def test_ignoring_duplicates_keeps_them_flat():
    flags = *LOSS, *FLAT_VARIANTS, "--config.dtype=float32", "--config.loss.duplicates=ignore"
    sizes = by_settings(plan(*flags, "--target=cpu:2,128", "--per_device_batch=1024"), "loss_bytes")
    assert len(sizes) == 4
    for variant, values in sizes.items():
        assert max(values) <= 24 * MIB, variant
        assert spread(values) <= 0.02, variant


@pytest.mark.full
@pytest.mark.slow
def test_autodiff_grows_with_the_devices():
    rows = plan(
        *LOSS,
        "--target=cpu:2,16",
        "--per_device_batch=1024",
        "--config.loss.backward=autodiff",
        "--vary=loss.collective=ppermute,psum,all_gather",
    )
    assert len(rows) == 6
    for few, many in by_settings(rows, "loss_bytes").values():
        assert many > 4 * few


@pytest.mark.newest
@pytest.mark.compiler
def test_fused_losses_are_flat_on_h100():
    rows = plan(*LOSS, *FLAT_VARIANTS, "--target=h100:8,256", "--per_device_batch=4096")
    assert len(rows) == 8
    for few, many in by_settings(rows, "loss_bytes").values():
        assert 12 * MIB < max(few, many) <= 200 * MIB
        assert spread([few, many]) <= 0.02


def planned(target, examples, **options):
    """Plans the sigmoid loss's gradient under plain `jit`."""
    mesh = target_mesh(target)
    rows = NamedSharding(mesh, P("data"))
    z = jax.ShapeDtypeStruct((mesh.size * examples, 768), "bfloat16", sharding=rows)
    gradient = jax.grad(lambda x, y: sigmoid_loss(x, y, 10.0, -10.0, **options), (0, 1))
    jitted = jax.jit(gradient, compiler_options=compiling.options(GPU, prefetch_layers=False))
    return plan_function(jitted, z, z, target=target)


@pytest.mark.compiler
def test_the_default_tile_moves_few_bytes():
    assert planned("h100:1", 16_384).moved_bytes <= 26 * 16_384**2


@pytest.mark.full
@pytest.mark.compiler
def test_the_ring_hardly_waits_on_eight_hosts_and_a_smaller_tile_is_leaner(monkeypatch):
    monkeypatch.setattr(constants, "COLLECTIVE_CORES", 0)  # So that only waiting counts.
    default, smaller = (planned("h100:64", 4096, tile=tile) for tile in (None, 2048))
    assert default.time_parts["communication"] <= 0.1 * default.step_seconds
    assert default.parts["temporaries"] <= 200 * MIB
    assert smaller.parts["temporaries"] <= 64 * MIB


@pytest.mark.parametrize("target", [H100, V5E])
@pytest.mark.parametrize(
    ("loss", "scalars", "sweeps"), [(sigmoid_loss, (10.0, -10.0), 1), (softmax_loss, (10.0,), 2)]
)
def test_the_rings_transfers_overlap_its_matmuls(target, loss, scalars, sweeps):
    mesh = target_mesh(target)
    z = jax.ShapeDtypeStruct((8 * 4096, 768), "bfloat16", sharding=NamedSharding(mesh, P("data")))
    gradient = jax.grad(lambda x, y: loss(x, y, *scalars, axis_name="data"), (0, 1))
    mapped = jax.shard_map(gradient, mesh=mesh, in_specs=P("data"), out_specs=P("data"))
    scheduled = jax.jit(mapped).lower(z, z).compile().as_text()
    loops = [body for body in scheduled.split("\n\n") if not body.startswith("ENTRY")]
    rings = [body for body in loops if " collective-permute-start(" in body]
    assert len(rings) == sweeps
    for body in rings:  # The `while` is the loop over tiles.
        order = re.findall(r" (?:collective-permute-)?(start|while|done)\(", body)
        assert re.fullmatch("(start)+while(done)+", "".join(order))
        assert '"is_sync":true' not in body


@pytest.mark.tpu
@pytest.mark.parametrize(("kind", "collective"), [("sigmoid", "ppermute"), ("softmax", "psum")])
def test_fused_losses_are_flat_on_tpu(kind, collective):
    variant = f"--vary=loss.kind={kind}", f"--vary=loss.collective={collective}"
    rows = plan(*LOSS, *variant, "--target=tpu-v5e:8,256", "--per_device_batch=4096")
    ((few, many),) = by_settings(rows, "loss_peak_bytes").values()
    assert many <= 1.02 * few


@pytest.mark.parametrize("collective", ["ppermute", "psum"])
@pytest.mark.parametrize("loss", [sigmoid_loss, softmax_loss])
def test_the_program_does_not_lengthen_with_the_devices(loss, collective):
    """This is what keeps the compile time flat."""

    def operations(devices):
        def local(x, y):
            scalars = (10.0, -10.0) if loss is sigmoid_loss else (10.0,)
            return loss(x, y, *scalars, axis_name="data", collective=collective)

        mesh = AbstractMesh((devices,), ("data",), (jax.sharding.AxisType.Auto,))
        mapped = jax.shard_map(local, mesh=mesh, in_specs=P("data"), out_specs=P())
        z = jax.ShapeDtypeStruct((1024 * devices, 4), jnp.float32)
        traced = jax.jit(jax.grad(mapped, (0, 1))).trace(z, z)
        return traced.lower(lowering_platforms=("cpu",)).as_text().count("stablehlo.")

    assert operations(2) == operations(128) > 20
