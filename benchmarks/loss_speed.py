"""Times the fused losses and their gradients against all_gather under autodiff, and checks them."""

import argparse
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from timing import interleave, report

from jaxmem.losses import sigmoid_loss, softmax_loss

BASELINE = "all_gather, autodiff"


def gradient(kind: str, mesh: Mesh, **options: Any) -> Callable[..., Any]:
    def local(x: jax.Array, y: jax.Array, t: jax.Array) -> Any:
        if kind == "sigmoid":
            return sigmoid_loss(x, y, t, -10.0, axis_name="data", **options)
        return softmax_loss(x, y, t, axis_name="data", **options)

    specs = P("data"), P("data"), P()
    f = jax.value_and_grad(local, (0, 1, 2))
    return jax.jit(jax.shard_map(f, mesh=mesh, in_specs=specs, out_specs=(P(), specs)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cpu_devices", type=int, default=2)
    parser.add_argument("--examples", type=int, default=4096, help="on each device")
    parser.add_argument("--width", type=int, default=768)
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--tiles", type=int, nargs="*", default=[], help="others to try")
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", args.cpu_devices)
    mesh = Mesh(jax.devices(), ("data",))
    z = np.random.default_rng(0).normal(size=(2, mesh.size * args.examples, args.width))
    z[1] += z[0]
    z /= np.linalg.norm(z, axis=-1, keepdims=True)
    x, y = (jax.device_put(jnp.asarray(a, args.dtype), NamedSharding(mesh, P("data"))) for a in z)
    variants: dict[str, dict[str, Any]] = {
        BASELINE: dict(collective="all_gather", backward="autodiff"),
        **{f"{c}, fused": dict(collective=c) for c in ("ppermute", "psum", "all_gather")},
        **{f"ppermute, tile {tile}": dict(tile=tile) for tile in args.tiles},
    }
    for kind in "sigmoid", "softmax":
        print(f"{kind}: {mesh.size} x {jax.devices()[0].device_kind}, {x.shape} {args.dtype}")
        runs = {
            name: functools.partial(gradient(kind, mesh, **options), x, y, jnp.float32(10))
            for name, options in variants.items()
        }
        report(interleave(runs, args.rounds), BASELINE)
        results = [
            [np.asarray(a, np.float64) for a in jax.tree.leaves(run())] for run in runs.values()
        ]
        worst = max(
            np.abs(a - b).max() / np.abs(b).max()
            for result in results[1:]
            for a, b in zip(result, results[0], strict=True)
        )
        print(f"largest relative difference from the baseline: {worst:.1e}\n")


if __name__ == "__main__":
    main()
