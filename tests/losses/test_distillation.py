"""The distillation loss, against a dense float64 one."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P
from loss_reference import dense_distillation, embeddings
from support import make_mesh, only_in_full, relative_error

from jaxmem.errors import UserError
from jaxmem.losses import distillation_loss
from jaxmem.trainer import AXIS


@pytest.mark.parametrize(
    ("devices", "n", "dtype", "options"),
    [
        (3, 7, "float32", dict(tile=3)),
        (4, 3, "bfloat16", {}),
        (3, 7, "float32", dict(tile=3, collective="psum")),
        (3, 7, "float32", dict(tile=4, collective="all_gather")),
        (2, 5, "float32", dict(backward="autodiff")),
        only_in_full(3, 5, "float32", dict(backward="autodiff", collective="psum")),
        only_in_full(3, 5, "float32", dict(backward="autodiff", collective="all_gather")),
        only_in_full(1, 601, "float32", {}),
    ],
)
def test_matches_dense_reference(devices, n, dtype, options):
    student = *(jnp.asarray(z, dtype) for z in embeddings(devices * n, 8)), 9.0
    teacher = *embeddings(devices * n, 12, seed=1, noise=3.0), 100.0
    mapped = jax.shard_map(
        functools.partial(distillation_loss, axis_name=AXIS, **options),
        mesh=make_mesh(devices),
        in_specs=(P(AXIS), P(AXIS), P()) * 2,
        out_specs=P(),
    )
    tripled = jax.value_and_grad(lambda *args: 3 * mapped(*args), range(6))
    loss, gradients = jax.device_get(jax.jit(tripled)(*student, *teacher))

    expected_loss, expected = dense_distillation(*student, *teacher)
    assert relative_error(loss, 3 * expected_loss) < 1e-4
    for actual, wanted in zip(gradients[:3], expected, strict=True):
        assert relative_error(actual, 3 * wanted) < (1e-4 if dtype == "float32" else 1e-2)
    assert not any(x.any() for x in gradients[3:])


def test_the_teacher_must_embed_the_same_examples():
    z, fewer = np.ones((3, 4)), np.ones((2, 6))
    with pytest.raises(UserError, match="3 examples, but teacher_img has 2 rows"):
        distillation_loss(z, z, 1.0, fewer, fewer, 1.0)
    with pytest.raises(UserError, match="teacher_img and teacher_txt must have one shape"):
        distillation_loss(z, z, 1.0, z, fewer, 1.0)
