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


def with_gradients(loss, devices):
    specs = P("data"), P("data"), P(), P()
    local = functools.partial(loss, axis_name="data")
    mapped = jax.shard_map(local, mesh=make_mesh(devices), in_specs=specs, out_specs=P())
    return jax.jit(jax.value_and_grad(mapped, (0, 1, 2, 3)))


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
    mapped = jax.pmap(local, "data", in_axes=(0, 0, None, None))
    found = mapped(x.reshape(2, 4, 4), y.reshape(2, 4, 4), jnp.float32(7), jnp.float32(-3))
    _, gradients, _ = loss_reference.dense("sigmoid", x, y, 7, -3)
    assert_close([each.mean() for each in found], gradients[2:])


def temporaries(loss, devices, examples=512):
    sharding = NamedSharding(make_mesh(devices), P("data"))
    z = jax.ShapeDtypeStruct((devices * examples, 64), jnp.float32, sharding=sharding)
    scalar = jax.ShapeDtypeStruct((), jnp.float32)
    compiled = with_gradients(loss, devices).lower(z, z, scalar, scalar).compile()
    return compiled.memory_analysis().temp_size_in_bytes


@each_form
@pytest.mark.usefixtures("default_generator")
def test_three_forms_grow_and_one_does_not_as_in_the_fast_code(form):
    fast = functools.partial(sigmoid_loss, **FAST_TWINS[form])
    few, many = temporaries(form, 2), temporaries(form, 8)
    fast_few, fast_many = temporaries(fast, 2), temporaries(fast, 8)
    if form is reference.fused_loss:
        assert many == pytest.approx(few, rel=0.02)
        assert fast_many == pytest.approx(fast_few, rel=0.02)
        assert fast_many <= many  # Tiles only save memory.
    else:
        # Each further device costs a block of logits, less what the compiler can overlay.
        block = 512 * 512 * 4
        assert min(many - few, fast_many - fast_few) > 6 * block / 2
        assert few == pytest.approx(fast_few, rel=0.02)
