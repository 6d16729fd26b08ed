import functools
import subprocess
import sys

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax import lax
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P
from loss_reference import dense, embeddings
from support import make_mesh, only_in_full, relative_error

from jaxmem.errors import UserError
from jaxmem.losses import sigmoid_loss, softmax_loss
from jaxmem.trainer import AXIS

KINDS = ["sigmoid", "softmax"]
COLLECTIVES = ["ppermute", "psum", "all_gather"]
SPECS = (P(AXIS), P(AXIS), P(), P())


def loss_fn(kind, **options):
    if kind == "sigmoid":
        return functools.partial(sigmoid_loss, **options)
    return lambda x, y, t, b: softmax_loss(x, y, t, **options)


def run(kind, mode, devices, args, ids=(), **options):
    """Returns ((loss, stats), gradients) as a caller in each of JAX's settings would get them."""

    def f(*args):
        own = tuple(
            jnp.asarray(x.reshape(devices, -1, *x.shape[1:]))[lax.axis_index(AXIS)] for x in ids
        )
        return loss_fn(kind, axis_name=AXIS, with_stats=True, ids=own, **options)(*args)

    grad = functools.partial(jax.value_and_grad, argnums=(0, 1, 2, 3), has_aux=True)

    def with_pmean(*args):
        out, (dx, dy, dt, db) = grad(f)(*args)
        # Embeddings stand for activations: the pmean of the parameters behind them divides.
        return out, (dx / devices, dy / devices, *lax.pmean((dt, db), AXIS))

    if mode == "pmap":
        x, y, t, b = args
        split = [z.reshape(devices, -1, z.shape[1]) for z in (x, y)]
        mapped = jax.pmap(with_pmean, AXIS, in_axes=(0, 0, None, None))
        out, (dx, dy, dt, db) = jax.device_get(mapped(*split, t, b))
        np.testing.assert_array_equal(out[0], np.full(devices, out[0][0]))
        first = jax.tree.map(lambda a: a[0], out)
        return first, (dx.reshape(x.shape), dy.reshape(y.shape), dt[0], db[0])
    where, checked = mode.split("_")[0], mode.endswith("_vma")
    shard = functools.partial(
        jax.shard_map, mesh=make_mesh(devices), in_specs=SPECS, check_vma=checked
    )
    if where == "outside":
        return jax.jit(grad(shard(f, out_specs=P())))(*args)
    return jax.jit(shard(grad(f) if checked else with_pmean, out_specs=(P(), SPECS)))(*args)


def check(kind, mode, devices, n, *, dtype="float32", t=7.0, noise=1.0, width=16, **options):
    x, y = (jnp.asarray(z, dtype) for z in embeddings(devices * n, width, seed=n, noise=noise))
    args = x, y, np.float32(t), np.float32(-3)
    (loss, stats), gradients = run(kind, mode, devices, args, **options)
    expected_loss, expected_gradients, expected_stats = dense(
        kind, x, y, t, -3.0, options.get("ids", ())
    )

    chex.assert_type([loss, *gradients], ["float32", x.dtype, x.dtype, "float32", "float32"])
    assert relative_error(loss, expected_loss, floor=1e-12) < 1e-4
    for actual, expected in zip(gradients, expected_gradients, strict=True):
        assert relative_error(actual, expected, 1e-12) < (1e-4 if dtype == "float32" else 1e-2)
    for name, expected in expected_stats.items():
        if expected is not None:
            assert stats[name] == pytest.approx(expected, abs=1e-4), name


@pytest.mark.parametrize(
    "devices",
    [3, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 4)), *map(only_in_full, (2, 8))],
)
@pytest.mark.parametrize("mode", ["inside_vma", "pmap"])
@pytest.mark.parametrize("backward", ["fused", "autodiff"])
@pytest.mark.parametrize("collective", COLLECTIVES)
@pytest.mark.parametrize("kind", KINDS)
def test_matches_dense_reference(kind, collective, backward, mode, devices):
    check(kind, mode, devices, 7, collective=collective, backward=backward, tile=3)


@pytest.mark.parametrize("mode", ["inside", "outside", "outside_vma"])
@pytest.mark.parametrize("collective", ["ppermute", *map(only_in_full, COLLECTIVES[1:])])
@pytest.mark.parametrize("kind", KINDS)
def test_follows_the_conventions_of_pmean(kind, collective, mode):
    check(kind, mode, 4, 6, collective=collective, tile=4)


def repeating_ids(n):
    """Captions of one word, and images of two words, of which often only one is equal."""
    rng = np.random.default_rng(n)
    images = rng.integers(2**32 - 3, 2**32, (n, 2), dtype=np.uint32)
    return rng.integers(-2, 2, n, dtype=np.int32), images


@pytest.mark.parametrize(
    ("devices", "n", "mode"),
    [
        (3, 7, "inside_vma"),
        pytest.param(1, 11, "outside_vma", marks=pytest.mark.slow),
        pytest.param(4, 10, "pmap", marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize("backward", ["fused", "autodiff"])
@pytest.mark.parametrize("collective", COLLECTIVES)
@pytest.mark.parametrize("kind", KINDS)
def test_duplicates_are_left_out(kind, collective, backward, devices, n, mode):
    ids = repeating_ids(devices * n)
    check(kind, mode, devices, n, ids=ids, collective=collective, backward=backward, tile=3)


@pytest.mark.parametrize("backward", ["fused", "autodiff"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_batch_of_one_caption_has_no_negatives(kind, backward):
    x, y = embeddings(5, 8)
    f = loss_fn(kind, ids=np.full(5, 7), backward=backward, tile=2, with_stats=True)
    (loss, stats), dx = jax.jit(jax.value_and_grad(f, has_aux=True))(x, y, 300.0, -200.0)
    expected_loss, expected, _ = dense(kind, x, y, 300.0, -200.0, [np.full(5, 7)])
    np.testing.assert_allclose(loss, expected_loss, rtol=1e-4, atol=1e-4)
    np.testing.assert_allclose(dx, expected[0], atol=1e-3)
    assert (stats["accuracy"], stats["ignored_pairs"]) == (1, 1)
    assert stats["negative_logit"] == (-200 if kind == "sigmoid" else 0)


@given(
    kind=st.sampled_from(KINDS),
    collective=st.sampled_from(COLLECTIVES),
    devices=st.sampled_from([1, 2, 3, 4, 8]),
    n=st.integers(1, 23),
    width=st.integers(2, 33),
    tile=st.integers(1, 30),
)
def test_any_sizes(kind, collective, devices, n, width, tile):
    check(kind, "inside_vma", devices, n, collective=collective, tile=tile, width=width)


@pytest.mark.parametrize("collective", COLLECTIVES)
@pytest.mark.parametrize("kind", KINDS)
def test_bfloat16_accumulates_in_float32(kind, collective):
    check(kind, "inside", 8, 64, dtype="bfloat16", collective=collective, tile=8)


@pytest.mark.parametrize("kind", KINDS)
def test_the_default_tile(kind):
    check(kind, "inside_vma", 2, 601)


@pytest.mark.parametrize("kind", KINDS)
def test_a_nearly_solved_batch_keeps_its_precision(kind):
    check(kind, "inside", 2, 8, t=30.0, noise=0.1, width=64)


@pytest.mark.parametrize("backward", ["fused", "autodiff"])
@pytest.mark.parametrize("kind", KINDS)
def test_zero_embedding_and_high_temperature_without_an_axis(kind, backward):
    x, y = embeddings(9, 8)
    x[0] = y[3] = 0
    f = jax.value_and_grad(loss_fn(kind, backward=backward, tile=4), (0, 1, 2, 3))
    loss, gradients = jax.jit(f)(x, y, 300.0, -3.0)
    expected_loss, expected, _ = dense(kind, x, y, 300.0, -3.0)
    for a, b in zip((loss, *gradients), (expected_loss, *expected), strict=True):
        assert relative_error(a, b) < 1e-4


@pytest.mark.parametrize("kind", KINDS)
def test_scaled_loss_over_two_mesh_axes(kind):
    x, y = embeddings(24, 8)
    axes = ("a", "b")
    mesh = Mesh(np.reshape(jax.devices()[:6], (2, 3)), axes)
    f = jax.shard_map(
        loss_fn(kind, axis_name=axes),
        mesh=mesh,
        in_specs=(P(axes), P(axes), P(), P()),
        out_specs=P(),
    )
    dy = jax.jit(jax.grad(lambda y: 5 * f(x, y, jnp.array([7.0]), jnp.array([-3.0]))))(y)
    assert relative_error(dy, 5 * dense(kind, x, y, 7.0, -3.0)[1][1]) < 1e-4


def test_a_collapsed_model_has_no_accuracy():
    z = np.full((6, 4), 0.5, np.float32)
    assert sigmoid_loss(z, z, 10.0, -10.0, with_stats=True)[1]["accuracy"] == 0


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"collective": "permute"}, "Did you mean 'ppermute'"),
        ({"backward": "auto"}, "Did you mean 'autodiff'"),
        ({"tile": 0}, "at least 1"),
        ({"ztxt": np.ones((3, 4))}, r"\(2, 4\) and \(3, 4\)"),
        ({"ids": np.arange(3)}, r"each of the 2 examples .* not int32\[3\]"),
        ({"ids": (np.arange(2), np.ones(2))}, "ids must be integers"),
        ({"bias": np.ones(2)}, "bias must be one number"),
        ({"negatives": np.ones((3, 5))}, r"\(count, 4\), not \(3, 5\)"),
        ({"negative_mask": np.ones(3)}, "describe negatives"),
        ({"negatives": np.ones((3, 4)), "negative_mask": np.ones(2)}, r"\(3,\), not \(2,\)"),
        ({"negatives": np.ones((3, 4)), "negative_ids": np.arange(3)}, "each array of ids"),
    ],
)
def test_bad_arguments(change, message):
    good = dict(zimg=np.ones((2, 4)), ztxt=np.ones((2, 4)), temperature=1.0, bias=0.0)
    with pytest.raises(UserError, match=message):
        sigmoid_loss(**good | change)


def test_import_loads_nothing_heavier_than_jax():
    code = "import sys, jaxmem.losses; print(*{name.split('.')[0] for name in sys.modules})"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert "jax" in loaded
    assert not loaded & {"flax", "optax", "orbax", "grain", "ml_collections", "PIL", "chex"}
