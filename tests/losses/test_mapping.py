"""Under plain `jit`, a loss maps itself over the devices of its program."""

import contextlib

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
        ((EXPLICIT, EXPLICIT), P(("b", "a")), 16, False),  # Not in the mesh's order.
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


@pytest.mark.parametrize("spec", [P(), only_in_full(P(None, "b"))])
def test_an_explicit_mesh_that_does_not_split_the_examples(spec):
    x, y = embeddings(6, 4)
    placed = jax.device_put((x, y), NamedSharding(grid(EXPLICIT, EXPLICIT), spec))
    value, dx = jax.jit(jax.value_and_grad(sigmoid_loss))(*placed, 7.0, -3.0)
    expected_loss, expected, _ = dense("sigmoid", x, y, 7.0, -3.0)
    assert relative_error(value, expected_loss) < 1e-4
    assert relative_error(dx, expected[0]) < 1e-4


def test_a_mesh_that_only_in_shardings_names():
    x, y = embeddings(12, 8)  # Only four of the eight devices can share them equally.
    negatives, _ = embeddings(5, 8, seed=1)

    def loss(x, y):
        return softmax_loss(x, y, 7.0, ids=np.arange(12), negatives=negatives, with_stats=True)

    rows = NamedSharding(grid(AUTO, AUTO), P("b"))
    step = jax.jit(jax.value_and_grad(loss, (0, 1), has_aux=True), in_shardings=rows)
    compiled = step.lower(x, y).compile()
    (value, stats), (dx, dy) = compiled(x, y)
    expected_loss, expected, _ = dense("softmax", x, np.concatenate([y, negatives]), 7.0, 0.0)
    assert relative_error(value, expected_loss) < 1e-4
    assert relative_error(dx, expected[0]) < 1e-4
    assert relative_error(dy, expected[1][:12]) < 1e-4
    assert relative_error(stats["positive_logit"], 7 * np.sum(x * y, axis=1).mean()) < 1e-4
    assert "collective-permute" in compiled.as_text()


def test_a_hidden_mesh_gets_the_precision_that_the_caller_chose():
    def loss(z):
        with jax.default_matmul_precision("highest"):
            return sigmoid_loss(z, z, 7.0, -3.0)

    rows = NamedSharding(make_mesh(2), P(AXIS))
    lowered = jax.jit(loss, in_shardings=rows).lower(jax.ShapeDtypeStruct((4, 4), "float32"))
    products = [line for line in lowered.as_text().splitlines() if "dot_general" in line]
    assert products
    assert all("HIGHEST" in line for line in products)


def test_without_a_mesh_it_can_be_vectorised_and_differentiated_twice():
    x, y = embeddings(6, 4)
    slope = jax.grad(lambda t: sigmoid_loss(x, y, t, -3.0))
    curvatures = jax.jit(jax.vmap(jax.grad(slope)))(np.array([2.0, 7.0]))
    cosines = np.float64(x) @ y.T
    for t, found in zip((2, 7), curvatures, strict=True):
        p = 1 / (1 + np.exp(3 - t * cosines))
        assert relative_error(found, np.sum(p * (1 - p) * cosines**2) / 6) < 1e-4


def test_float16_holds_the_gradient_of_a_text_that_every_image_picks():
    x = np.float16([[1, 0]] * 2048)
    y = np.float16([[1, 0]] + [[0, 1]] * 2047)
    dy = jax.jit(jax.grad(softmax_loss, 1))(x, y, 100.0)
    _, expected, _ = dense("softmax", x, y, 100.0, 0.0)
    assert relative_error(dy, expected[1]) < 1e-2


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


@pytest.mark.parametrize("named_by", ["arrays", "mesh", "in_shardings"])
def test_it_takes_the_memory_of_shard_map(named_by):
    rows = NamedSharding(make_mesh(8), P(AXIS))
    z = jax.ShapeDtypeStruct((8 * 256, 256), "float32")
    given = z.update(sharding=rows) if named_by == "arrays" else z
    mesh = rows.mesh if named_by == "mesh" else None
    gradient = jax.grad(lambda x, y: sigmoid_loss(x, y, 10.0, -10.0, tile=64, mesh=mesh), (0, 1))
    lowered = jax.jit(gradient, in_shardings=rows, out_shardings=rows).lower(given, given)
    found = lowered.compile().memory_analysis().temp_size_in_bytes
    assert found < z.size * 4  # Less than one gathered copy of the texts.
