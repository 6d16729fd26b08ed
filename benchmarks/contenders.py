"""jaxmem's side of the comparisons: compiled functions with their inputs."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from timing import Run

from jaxmem.losses import sigmoid_loss, softmax_loss
from jaxmem.models.attention import attend
from jaxmem.step.builder import Step

DENSE = dict(collective="all_gather", backward="autodiff")


def embeddings(mesh: Mesh, examples: int, width: int, dtype: str) -> list[jax.Array]:
    """Returns unit vectors for images and texts, `examples` on each device."""
    z = np.random.default_rng(0).normal(size=(2, mesh.size * examples, width))
    z[1] += z[0]
    z /= np.linalg.norm(z, axis=-1, keepdims=True)
    return [jax.device_put(jnp.asarray(x, dtype), NamedSharding(mesh, P("data"))) for x in z]


def loss(kind: str, mesh: Mesh, z: list[jax.Array], **options: Any) -> Run:
    """Returns the loss with its gradients, at a temperature of 10 and a bias of -10."""

    def local(x: jax.Array, y: jax.Array, t: jax.Array) -> Any:
        if kind == "sigmoid":
            return sigmoid_loss(x, y, t, -10.0, axis_name="data", **options)
        return softmax_loss(x, y, t, axis_name="data", **options)

    specs = P("data"), P("data"), P()
    mapped = jax.shard_map(
        jax.value_and_grad(local, (0, 1, 2)), mesh=mesh, in_specs=specs, out_specs=(P(), specs)
    )
    return functools.partial(jax.jit(mapped), *z, jnp.float32(10))


def matmuls(count: int, mesh: Mesh, z: list[jax.Array], side: int) -> Run:
    """Returns the loss's three or four matmuls alone, on square tiles, with nothing sent."""

    def local(x: jax.Array, y: jax.Array) -> Any:
        def tile(carry: Any, index: None) -> Any:
            x, y, *_ = carry
            s = x @ y.T
            dx, dy = s @ y, s.T @ x
            return (dx, dy, *([dx @ dy.T] if count == 4 else [])), None

        # All zeros, so that feeding each tile's results to the next overflows nothing.
        start = x[:side], y[:side], *[jnp.zeros_like(x, shape=(side, side))] * (count - 3)
        return lax.scan(tile, start, length=mesh.size * (len(x) // side) ** 2)[0]

    mapped = jax.shard_map(local, mesh=mesh, in_specs=P("data"), out_specs=P("data"))
    return functools.partial(jax.jit(mapped), *(0 * x for x in z))


def attention(implementation: str, shape: tuple[int, ...], dtype: str, **options: Any) -> Run:
    """Returns attention's gradients, for inputs of [batch, tokens, heads, width]."""
    f = functools.partial(attend, implementation=implementation, **options)
    q, k, v, weights = jnp.asarray(np.random.default_rng(0).normal(size=(4, *shape)), dtype)

    def gradients(weights: jax.Array, *inputs: jax.Array) -> Any:
        out, pull_back = jax.vjp(f, *inputs)
        return out, pull_back(weights)

    return functools.partial(jax.jit(gradients), weights, q, k, v)


def bare_steps(step: Step, count: int = 1) -> Run:
    """Returns `count` compiled steps on one batch that is on the devices already."""
    program = step.single.trace().lower().compile()
    state = step.initializer.state()
    rng = np.random.default_rng(0)
    shapes = step.batches.whole
    rows = {name: rng.integers(10, size=x.shape).astype(x.dtype) for name, x in shapes.items()}
    batch = step.batches.put(rows)
    controls = step.controls(0, 1, np.full(step.optimizer.rate_count, 0.1, np.float32))

    def run() -> None:
        nonlocal state
        for _ in range(count):
            state, _ = program(state, batch, controls)
        jax.block_until_ready(state)

    return run


def difference(found: Any, expected: Any) -> float:
    """Returns the largest relative error of any array."""
    pairs = zip(
        *([np.asarray(x, np.float64) for x in jax.tree.leaves(t)] for t in (found, expected)),
        strict=True,
    )
    return max(float(np.abs(a - b).max() / np.abs(b).max()) for a, b in pairs)
