"""The short forms of the sigmoid loss, against float64 and against the fast code."""

import functools

import jax
import jax.numpy as jnp
import loss_reference
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from support import make_mesh, relative_error

from jaxmem.losses import reference, sigmoid_loss

FAST_TWINS = {
    reference.dense_loss: dict(collective="all_gather", backward="autodiff"),
    reference.ppermute_loss: dict(collective="ppermute", backward="autodiff"),
    reference.psum_loss: dict(collective="psum", backward="autodiff"),
    reference.fused_loss: dict(collective="ppermute", backward="fused"),
}
each_form = pytest.mark.parametrize("form", FAST_TWINS, ids=lambda form: form.__name__)


def mapped(loss, devices):
    specs = P("data"), P("data"), P(), P()
    local = functools.partial(loss, axis_name="data")
    return jax.shard_map(local, mesh=make_mesh(devices), in_specs=specs, out_specs=P())


def with_gradients(loss, devices):
    return jax.jit(jax.value_and_grad(mapped(loss, devices), (0, 1, 2, 3)))


def assert_close(found, expected):
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert relative_error(a, b) <= 1e-5


@each_form
def test_the_value_and_gradients_are_float64s_and_the_fast_codes(form):
    arguments = *loss_reference.embeddings(15, 8), jnp.float32(7), jnp.float32(-3)
    found = with_gradients(form, 3)(*arguments)
    assert_close(found, loss_reference.dense("sigmoid", *arguments[:2], 7, -3)[:2])
    fast = functools.partial(sigmoid_loss, **FAST_TWINS[form])
    assert_close(found, with_gradients(fast, 3)(*arguments))


@each_form
def test_under_pmap_the_mean_of_the_scalars_gradients_is_the_true_one(form):
    x, y = loss_reference.embeddings(8, 4)
    local = jax.grad(functools.partial(form, axis_name="data"), (2, 3))
    on_each = jax.pmap(local, "data", in_axes=(0, 0, None, None))
    found = on_each(x.reshape(2, 4, 4), y.reshape(2, 4, 4), jnp.float32(7), jnp.float32(-3))
    _, gradients, _ = loss_reference.dense("sigmoid", x, y, 7, -3)
    assert_close([each.mean() for each in found], gradients[2:])


EXAMPLES, WIDTH = 512, 64
LOGITS, EMBEDDINGS = 4 * EXAMPLES * EXAMPLES, 4 * EXAMPLES * WIDTH


def memory(function, devices):
    sharding = NamedSharding(make_mesh(devices), P("data"))
    z = jax.ShapeDtypeStruct((devices * EXAMPLES, WIDTH), jnp.float32, sharding=sharding)
    scalar = jax.ShapeDtypeStruct((), jnp.float32)
    return jax.jit(function).lower(z, z, scalar, scalar).compile().memory_analysis()


def kept(loss, devices):
    """Returns the bytes that a device's forward pass hands to the backward pass."""
    forward = functools.partial(jax.vjp, mapped(loss, devices))
    return memory(forward, devices).output_size_in_bytes


def temporaries(loss, devices):
    return memory(with_gradients(loss, devices), devices).temp_size_in_bytes


@pytest.mark.parametrize("form", list(FAST_TWINS)[:3], ids=lambda form: form.__name__)
def test_three_forms_keep_a_block_for_each_device_as_the_fast_code_does(form):
    fast = functools.partial(sigmoid_loss, **FAST_TWINS[form])
    growth, fast_growth = (kept(loss, 8) - kept(loss, 2) for loss in (form, fast))
    assert growth >= 6 * (LOGITS + EMBEDDINGS)
    assert growth == pytest.approx(fast_growth, rel=0.02)


@pytest.mark.usefixtures("default_generator")
def test_the_fused_form_keeps_two_gradients_and_is_flat_as_the_fast_code_is():
    for loss in reference.fused_loss, sigmoid_loss:
        assert kept(loss, 8) == pytest.approx(2 * EMBEDDINGS, rel=0.01)
        assert temporaries(loss, 8) == pytest.approx(temporaries(loss, 2), rel=0.02)
