"""The fused loss's predicted time over the dense loss's, against what was measured on an H200."""

import functools
import statistics

import jax
import pytest
from jax.sharding import PartitionSpec as P

from jaxmem.losses import sigmoid_loss, softmax_loss
from jaxmem.planner import plan_function, target_mesh

pytestmark = pytest.mark.compiler

MEASURED = {
    "sigmoid": {1024: 1.58, 2048: 0.91, 4096: 0.63},
    "softmax": {1024: 1.52, 2048: 0.87, 4096: 0.70},
}
LOSSES = {"sigmoid": functools.partial(sigmoid_loss, bias=-10.0), "softmax": softmax_loss}


def seconds(kind, **options):
    loss = functools.partial(LOSSES[kind], axis_name="data", **options)
    specs = P("data"), P("data"), P()
    mapped = jax.shard_map(
        jax.value_and_grad(loss, (0, 1, 2)),
        mesh=target_mesh("h200:1"),
        in_specs=specs,
        out_specs=(P(), specs),
    )
    z = jax.ShapeDtypeStruct((16384, 768), "bfloat16")
    temperature = jax.ShapeDtypeStruct((), "float32")
    return plan_function(mapped, z, z, temperature, target="h200:1").step_seconds


@pytest.mark.parametrize("kind", ["sigmoid", pytest.param("softmax", marks=pytest.mark.full)])
def test_each_ratio_is_on_the_right_side_of_one(kind):
    dense = seconds(kind, collective="all_gather", backward="autodiff")
    errors = []
    for tile, measured in MEASURED[kind].items():
        predicted = seconds(kind, tile=tile) / dense
        assert (predicted < 1) == (measured < 1), (tile, predicted)
        errors.append(abs(predicted / measured - 1))
    assert statistics.median(errors) < 0.25
