"""Under plain `jit`, a loss maps itself over the mesh of its arrays."""

import contextlib
import functools

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from loss_reference import dense, dense_distillation, embeddings
from support import make_mesh, only_in_full, relative_error

from jaxmem.losses import distillation_loss, sigmoid_loss, softmax_loss
from jaxmem.trainer import AXIS

AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit


def grid(*types):
    return Mesh(np.reshape(jax.devices()[::-1], (2, 4)), ("a", "b"), axis_types=types)


@pytest.mark.parametrize(
    ("types", "spec", "n", "is_set"),
    [
        ((AUTO, AUTO), P("b"), 12, False),  # Only one axis divides the batch.
        ((EXPLICIT, EXPLICIT), P("b", "a"), 8, False),
        only_in_full((AUTO, AUTO), P(("b", "a")), 16, True),
        only_in_full((EXPLICIT, EXPLICIT), P(("a", "b")), 16, True),
        only_in_full((AUTO, EXPLICIT), P("b"), 16, True),
    ],
)
def test_any_mesh_with_negatives_that_do_not_divide(types, spec, n, is_set):
    mesh = grid(*types)
    x, y = embeddings(n, 8)
    negatives, _ = embeddings(5, 8, seed=1)

    def loss(x, y, negatives):
        return softmax_loss(x, y, 7.0, negatives=negatives)

    sharded = jax.device_put((x, y), NamedSharding(mesh, spec))
    with jax.set_mesh(mesh) if is_set else contextlib.nullcontext():
        compiled = jax.jit(jax.value_and_grad(loss, (0, 2))).lower(*sharded, negatives).compile()
        value, (dx, d_negatives) = compiled(*sharded, negatives)
    expected_loss, expected, _ = dense("softmax", x, np.concatenate([y, negatives]), 7.0, 0.0)
    assert relative_error(value, expected_loss) < 1e-4
    assert relative_error(dx, expected[0]) < 1e-4
    assert relative_error(d_negatives, expected[1][n:]) < 1e-4
    assert "collective-permute" in compiled.as_text()


def test_distillation_without_jit():
    student, teacher = (*embeddings(8, 4), 5.0), (*embeddings(8, 6, seed=1), 9.0)
    sharded = jax.device_put(student[:2], NamedSharding(make_mesh(2), P(AXIS)))
    value = distillation_loss(*sharded, student[2], *teacher)
    assert relative_error(value, dense_distillation(*student, *teacher)[0]) < 1e-4


def test_a_second_call_without_jit_is_not_traced_again():
    x, y = embeddings(8, 4)
    sharded = jax.device_put((x, y), NamedSharding(make_mesh(2), P(AXIS)))
    sigmoid_loss(*sharded, 5.0, -5.0)
    with jax.no_tracing(True):
        value = sigmoid_loss(*sharded, 7.0, -3.0)
    assert relative_error(value, dense("sigmoid", x, y, 7.0, -3.0)[0]) < 1e-4


def test_inside_shard_map_without_an_axis_each_device_has_its_own_loss():
    x, y = embeddings(6, 4)
    mapped = jax.shard_map(
        lambda x, y: sigmoid_loss(x, y, 7.0, -3.0)[None],
        mesh=make_mesh(2),
        in_specs=P(AXIS),
        out_specs=P(AXIS),
    )
    halves = [dense("sigmoid", x[i : i + 3], y[i : i + 3], 7.0, -3.0)[0] for i in (0, 3)]
    assert relative_error(jax.jit(mapped)(x, y), halves) < 1e-4


@pytest.mark.parametrize("named_by", ["arrays", "in_shardings"])
def test_it_takes_the_memory_of_shard_map(named_by):
    mesh = make_mesh(8)
    rows = NamedSharding(mesh, P(AXIS))
    z = jax.ShapeDtypeStruct((8 * 256, 256), "float32")

    def temporaries(loss, z):
        gradient = jax.grad(lambda x, y: loss(x, y, 10.0, -10.0, tile=64), (0, 1))
        compiled = jax.jit(gradient, in_shardings=rows, out_shardings=rows).lower(z, z).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    if named_by == "arrays":
        found = temporaries(sigmoid_loss, z.update(sharding=rows))
    else:
        found = temporaries(functools.partial(sigmoid_loss, mesh=mesh), z)
    assert found < z.size * 4  # Less than one gathered copy of the texts.
