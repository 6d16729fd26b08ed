"""jaxmem's flat loss in a program of your own: a Flax NNX model, trained in exact micro-batches.

    python examples/nnx_flat_loss.py

A contrastive loss compares every example with every other, so adding up the losses of
micro-batches would train with fewer negatives. `gradients` gets the whole batch's gradient
instead, while it holds the activations of only one micro-batch. The program checks that against
a plain step on one device, and then learns to match the top half of a digit to its bottom half.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import lax
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P
from sklearn.datasets import load_digits

from jaxmem.losses import sigmoid_loss

BATCH, MICROBATCH, STEPS = 256, 16, 300
AXIS = "data"
Pair = tuple[jax.Array, jax.Array]
Params = Any  # An `nnx.State`, which JAX treats as a tree of arrays.


class TwoTowers(nnx.Module):
    """Any model will do whose embedding of an example does not depend on the other examples."""

    def __init__(self, rngs: nnx.Rngs) -> None:
        self.top, self.bottom = _tower(rngs), _tower(rngs)
        self.log_temperature = nnx.Param(jnp.log(jnp.float32(10)))
        self.bias = nnx.Param(jnp.float32(-10))

    def embed(self, batch: Pair) -> Pair:
        top, bottom = batch
        return _normalized(self.top(top)), _normalized(self.bottom(bottom))

    def loss(self, embeddings: Pair, **options: Any) -> Any:
        temperature = jnp.exp(self.log_temperature[...])
        return sigmoid_loss(*embeddings, temperature, self.bias[...], **options)


def _tower(rngs: nnx.Rngs) -> nnx.Module:
    return nnx.Sequential(nnx.Linear(32, 128, rngs=rngs), nnx.gelu, nnx.Linear(128, 32, rngs=rngs))


def _normalized(z: jax.Array) -> jax.Array:
    return z * lax.rsqrt(jnp.sum(z * z, axis=1, keepdims=True) + 1e-12)


def gradients(graph: Any, params: Params, batch: Pair) -> tuple[jax.Array, Params]:
    """Returns the global batch's loss and gradients, from one device's part of the batch.

    With dropout, give each example a key of its own, and use the same keys in steps 1 and 3.
    """

    def embed(params: Params, microbatch: Pair) -> Pair:
        return nnx.merge(graph, params).embed(microbatch)

    def loss(params: Params, embeddings: Pair) -> jax.Array:
        return nnx.merge(graph, params).loss(embeddings, axis_name=AXIS)

    # 1. Embed one micro-batch at a time, and keep no activations.
    microbatches = _split(batch)
    embeddings = lax.map(lambda microbatch: embed(params, microbatch), microbatches)

    # 2. Differentiate the loss once, for all embeddings and for the temperature and the bias.
    value, (total, cotangents) = jax.value_and_grad(loss, (0, 1))(params, _join(embeddings))

    # 3. Embed each micro-batch again, and carry its embeddings' gradient back to the weights.
    def add_microbatch(total: Params, inputs: tuple[Pair, Pair]) -> tuple[Params, None]:
        microbatch, cotangent = inputs
        _, pull_back = jax.vjp(lambda params: embed(params, microbatch), params)
        (share,) = pull_back(cotangent)
        return jax.tree.map(jnp.add, total, share), None

    total, _ = lax.scan(add_microbatch, total, (microbatches, _split(cotangents)))
    return value, lax.pmean(total, AXIS)


def _split(pair: Pair) -> Any:
    return jax.tree.map(lambda x: x.reshape(-1, MICROBATCH, x.shape[-1]), pair)


def _join(pair: Pair) -> Any:
    return jax.tree.map(lambda x: x.reshape(-1, x.shape[-1]), pair)


def largest_error(found: Params, expected: Params) -> float:
    errors = jax.tree.map(lambda a, b: np.abs(a - b).max() / np.abs(b).max(), found, expected)
    return float(max(jax.tree.leaves(errors)))


def main() -> None:
    jax.config.update("jax_num_cpu_devices", 4)  # Accelerators are used instead, if there are any.
    jax.config.update("jax_default_matmul_precision", "highest")  # For the check of the gradients.
    graph, params = nnx.split(TwoTowers(nnx.Rngs(0)))
    # With `check_vma=False`, the devices' gradients are reduced once, by the `pmean` above. With
    # True, JAX would sum them over the devices by itself, after every micro-batch.
    sharded_gradients = jax.shard_map(
        lambda params, batch: gradients(graph, params, batch),
        mesh=Mesh(np.array(jax.devices()), (AXIS,)),
        in_specs=(P(), P(AXIS)),
        out_specs=P(),
        check_vma=False,
    )

    pixels = load_digits().data.astype(np.float32) / 16
    rng = np.random.default_rng(0)

    def next_batch() -> Any:
        digits = rng.choice(pixels, BATCH, replace=False)
        return digits[:, :32], digits[:, 32:]

    def plain_loss(params: Params, batch: Pair) -> jax.Array:
        model = nnx.merge(graph, params)
        return model.loss(model.embed(batch), backward="autodiff")

    batch = next_batch()
    _, found = jax.jit(sharded_gradients)(params, batch)
    expected = jax.jit(jax.grad(plain_loss))(params, batch)
    error = largest_error(jax.device_get(found), jax.device_get(expected))
    print(f"The gradients differ from those of one plain batch by {error:.1e}.")

    optimizer = optax.adam(3e-3)

    @jax.jit
    def step(params: Params, moments: Any, batch: Pair) -> tuple[Params, Any, jax.Array]:
        loss, grads = sharded_gradients(params, batch)
        updates, moments = optimizer.update(grads, moments)
        return optax.apply_updates(params, updates), moments, loss

    moments = optimizer.init(params)
    for done in range(1, STEPS + 1):
        params, moments, loss = jax.block_until_ready(step(params, moments, next_batch()))
        if done == 1 or done % 100 == 0:
            print(f"step {done}: loss {loss:.3f}")


if __name__ == "__main__":
    main()
