"""Predicts the step of a published JAX run on 8 H100: Llama-2 7B in MaxText, rebuilt here.

python benchmarks/llama_step.py

It needs the GPU compiler, but no GPU. The run is in github.com/NVIDIA/JAX-Toolbox, at
docs/frameworks/maxtext/README.md: bfloat16, FSDP, fused attention, unrolled layers, and remat that
keeps the results of matmuls and of attention.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from jaxmem.models.attention import attend
from jaxmem.planner import plan_function, target_mesh
from jaxmem.runtime import compiling

PUBLISHED_SECONDS = 0.721
TARGET = "h100:8"
BATCH, TOKENS, VOCABULARY = 16, 4096, 32000
DEPTH, WIDTH, HEADS, MLP = 32, 4096, 32, 11008
OPTIMIZER = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(3e-5))


def whole(shard: jax.Array) -> jax.Array:
    return jax.lax.all_gather(shard.astype(jnp.bfloat16), "data", tiled=True)


def norm(x: jax.Array) -> jax.Array:
    mean_square = jnp.square(jnp.float32(x)).mean(-1, keepdims=True)
    return (x * jax.lax.rsqrt(mean_square + 1e-5)).astype(x.dtype)


def rotate(x: jax.Array) -> jax.Array:
    first, second = jnp.split(x, 2, axis=-1)
    angles = jnp.arange(TOKENS)[:, None, None] / jnp.geomspace(1, 1e4, first.shape[-1])
    cos, sin = jnp.cos(angles).astype(x.dtype), jnp.sin(angles).astype(x.dtype)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


def is_kept(primitive: Any, *_: Any, **params: Any) -> bool:
    return primitive.name == "dot_general" or compiling.is_fused_attention(primitive, params)


@functools.partial(jax.checkpoint, policy=is_kept)
def layer(shards: dict[str, jax.Array], x: jax.Array) -> jax.Array:
    w = jax.tree.map(whole, shards)
    y = norm(x)
    q, k, v = ((y @ w[name]).reshape(len(x), TOKENS, HEADS, -1) for name in "qkv")
    attended = attend(rotate(q), rotate(k), v, causal=True, implementation="cudnn")
    x = x + attended.reshape(x.shape) @ w["out"]
    y = norm(x)
    return x + (jax.nn.silu(y @ w["gate"]) * (y @ w["up"])) @ w["down"]


def loss(shards: dict[str, Any], tokens: jax.Array) -> jax.Array:
    x = jax.nn.one_hot(tokens, VOCABULARY, dtype=jnp.bfloat16) @ whole(shards["embedding"])
    for layer_shards in shards["layers"]:
        x = layer(layer_shards, x)
    logits = jnp.float32(norm(x) @ whole(shards["head"]))
    return optax.softmax_cross_entropy(logits, jax.nn.one_hot(tokens, VOCABULARY)).mean()


def main() -> None:
    mesh = target_mesh(TARGET)

    def sharded(*shape: int, dtype: Any = jnp.float32) -> jax.ShapeDtypeStruct:
        spec = P("data") if shape else P()
        return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, spec))

    def step(params: Any, state: Any, tokens: jax.Array) -> Any:
        specs: dict[str, Any] = dict(in_specs=P("data"), out_specs=P("data"), check_vma=False)
        gradients = jax.shard_map(jax.grad(loss), mesh=mesh, **specs)(params, tokens)
        updates, state = OPTIMIZER.update(gradients, state, params)
        return optax.apply_updates(params, updates), state

    one = {name: sharded(WIDTH, WIDTH) for name in ("q", "k", "v", "out")}
    one |= dict(gate=sharded(WIDTH, MLP), up=sharded(WIDTH, MLP), down=sharded(MLP, WIDTH))
    params = dict(
        embedding=sharded(VOCABULARY, WIDTH), layers=[one] * DEPTH, head=sharded(WIDTH, VOCABULARY)
    )
    shapes = jax.eval_shape(OPTIMIZER.init, params)
    state = jax.tree.map(lambda x: sharded(*x.shape, dtype=x.dtype), shapes)
    options = compiling.options(compiling.Chip.of(mesh.devices[0]), prefetch_layers=False)
    options["xla_disable_hlo_passes"] = "rematerialization"
    jitted = jax.jit(step, donate_argnums=(0, 1), compiler_options=options)
    tokens = sharded(BATCH, TOKENS, dtype=jnp.int32)
    row = plan_function(jitted, params, state, tokens, target=TARGET)
    print(f"Published: {PUBLISHED_SECONDS} s. Predicted: {row.step_seconds} s, {row.time_parts}.")


if __name__ == "__main__":
    main()
