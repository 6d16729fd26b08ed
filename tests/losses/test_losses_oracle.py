"""The losses and their gradients, on four devices, against open_clip's on one."""

import importlib.util
from pathlib import Path

import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P
from loss_reference import embeddings
from support import make_mesh, relative_error

from jaxmem.losses import distillation_loss, sigmoid_loss, softmax_loss
from jaxmem.trainer import AXIS

pytestmark = pytest.mark.oracle


@pytest.fixture(scope="module")
def open_clip():
    """Only its loss.py, since the package imports torchvision."""
    path = Path(importlib.util.find_spec("open_clip").origin).with_name("loss.py")
    spec = importlib.util.spec_from_file_location("open_clip_loss", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.mark.parametrize("collective", ["ppermute", "psum", "all_gather"])
@pytest.mark.parametrize(
    ("loss", "name", "scalars"),
    [(sigmoid_loss, "SigLipLoss", (12.0, -7.0)), (softmax_loss, "ClipLoss", (12.0,))],
)
def test_loss_and_gradients(open_clip, loss, name, scalars, collective):
    import torch

    z = np.random.default_rng(0).normal(size=(2, 28, 16))
    inputs = [np.float32(x) for x in (*z / np.linalg.norm(z, axis=-1, keepdims=True), *scalars)]
    tensors = [torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in inputs]
    expected = getattr(open_clip, name)()(*tensors)
    expected.backward()

    sharded = jax.shard_map(
        lambda *args: loss(*args, axis_name=AXIS, collective=collective, tile=3),
        mesh=make_mesh(4),
        in_specs=(P(AXIS), P(AXIS), *[P()] * len(scalars)),
        out_specs=P(),
    )
    value, gradients = jax.jit(jax.value_and_grad(lambda args: sharded(*args)))(inputs)
    assert relative_error(value, expected.item()) < 1e-5
    for gradient, tensor in zip(gradients, tensors, strict=True):
        assert relative_error(gradient, tensor.grad.numpy()) < 1e-5


def test_distillation(open_clip):
    import torch

    student = *embeddings(28, 16), np.float32(12)
    teacher = *embeddings(28, 24, seed=1), np.float32(40)
    tensors = [torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in student]
    targets = [torch.tensor(x, dtype=torch.float64) for x in teacher]
    _, expected = open_clip.DistillClipLoss()(*tensors, *targets)
    expected.backward()

    sharded = jax.shard_map(
        lambda *args: distillation_loss(*args, axis_name=AXIS, tile=3),
        mesh=make_mesh(4),
        in_specs=(P(AXIS), P(AXIS), P()) * 2,
        out_specs=P(),
    )
    value, gradients = jax.jit(jax.value_and_grad(sharded, (0, 1, 2)))(*student, *teacher)
    assert relative_error(value, expected.item()) < 1e-5
    for gradient, tensor in zip(gradients, tensors, strict=True):
        assert relative_error(gradient, tensor.grad.numpy()) < 1e-4
