"""Times jaxmem's kernels on accelerators. `python -m jaxmem.check` tests their results.

`losses` and `attention` race jaxmem's own forms. `transformers` races PyTorch on one GPU, and needs
the extra `oracles`. `siglip-kernel` needs the package of that name.
"""

import argparse
from typing import Any

import numpy as np
import torch_peers
from timing import elsewhere, interleave, report

from jaxmem.runtime import devices


def losses(local: list[Any], reduced: bool) -> None:
    """Times both fused losses beside the dense ones, on all devices."""
    import contenders
    import jax

    mesh = jax.sharding.Mesh(np.array(local), ("data",))
    examples, tiles = (128, [32]) if reduced else (16_384, [1024, 2048, 4096, 8192])
    z = contenders.embeddings(mesh, examples // mesh.size, 768, "bfloat16")
    variants: dict[str, dict[str, Any]] = {
        "dense": contenders.DENSE,
        "psum": dict(collective="psum"),
        **{f"ppermute, tile {tile}": dict(tile=tile) for tile in tiles},
    }
    for kind in "sigmoid", "softmax":
        print(f"{kind}, {examples:,} pairs:")
        runs = {name: contenders.loss(kind, mesh, z, **x) for name, x in variants.items()}
        report(interleave(runs, 7), "dense")


def attention(local: list[Any], reduced: bool) -> None:
    """Times each form of attention with its gradients, on the first device."""
    import contenders

    kinds = ["xla", "blockwise"]
    if local[0].platform == "gpu":
        kinds.append("cudnn")
    cases: list[tuple[tuple[int, ...], dict[str, Any]]] = [
        ((128, 196, 12, 64), {}),
        ((128, 197, 12, 64), {}),
        ((16, 729, 16, 72), {}),
        ((128, 77, 8, 64), {"causal": True}),
        ((128, 135, 16, 24), {"valid": np.arange(8, 136, dtype=np.int32)}),
        ((4, 4096, 8, 40), {}),
    ]
    for shape, options in [((1, 197, 2, 8), {"valid": np.array([99])})] if reduced else cases:
        print(f"{shape[1]} tokens:")
        runs = {kind: contenders.attention(kind, shape, "bfloat16", **options) for kind in kinds}
        report(interleave(runs, 7), "xla")


def transformers(local: list[Any], reduced: bool) -> None:
    """Times SigLIP's step beside PyTorch's. Both stay on the first GPU, in 24 GB between them."""
    import contenders
    import jax

    from jaxmem.config import load_config
    from jaxmem.models.transformer import VARIANTS
    from jaxmem.step.builder import Step

    size, res, batch, count = ("mu", 32, 8, 2) if reduced else ("B", 224, 64, 10)
    keys = {"dtype": "bfloat16", "memory.remat": "none", "input.batch_size": batch}
    step = Step(load_config(f"configs/siglip_b16.py:variant={size}/16,res={res}", keys), local[:1])
    weights = sum(x.size for x in jax.tree.leaves(step.state.variables))
    peer = VARIANTS[size], res, batch, count, "cpu" if reduced else "cuda"
    with elsewhere(torch_peers.siglip_step, [peer]) as theirs:
        their_weights = theirs["weights"]()
        print(f"{count} steps at batch {batch}, with {weights:,} and {their_weights:,} weights:")
        runs = {"jaxmem": contenders.bare_steps(step, count), "torch.compile": theirs["step"]}
        report(interleave(runs, 7), "torch.compile")
    if weights != their_weights:
        raise SystemExit("The two models differ.")


def siglip_kernel(local: list[Any], reduced: bool) -> None:
    """Times the sigmoid loss beside siglip-kernel's, on the same embeddings and the first GPU."""
    import contenders
    import jax

    if reduced:
        raise SystemExit("siglip-kernel runs only on a GPU.")
    mesh = jax.sharding.Mesh(np.array(local[:1]), ("data",))
    for examples in 16_384, 65_536:
        z = contenders.embeddings(mesh, examples, 768, "bfloat16")
        runs = {
            f"jaxmem, tile {tile}": contenders.loss("sigmoid", mesh, z, tile=tile)
            for tile in (2048, 4096, 8192)
        }
        ours = jax.tree.leaves(runs["jaxmem, tile 4096"]())[0]
        peer = [np.asarray(x, np.float32) for x in z]
        with elsewhere(torch_peers.siglip_kernel_loss, [peer]) as theirs:
            error = contenders.difference(ours, theirs["loss"]())
            print(f"{examples:,} pairs, whose losses differ by {error:.1e}:")
            report(interleave(runs | {"siglip-kernel": theirs["loss"]}, 7), "siglip-kernel")
        if not error < 1e-2:
            raise SystemExit("The two losses differ.")


def main() -> None:
    races = {
        "losses": losses,
        "attention": attention,
        "transformers": transformers,
        "siglip-kernel": siglip_kernel,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("race", choices=list(races))
    parser.add_argument("--reduced", action="store_true", help="tiny sizes, on two CPU devices")
    args = parser.parse_args()
    devices.leave_gpus_free()  # PyTorch needs its share.
    devices.import_jax()
    local = devices.start(2 if args.reduced else None)
    if local[0].platform == "cpu" and not args.reduced:
        raise SystemExit("There is no accelerator here. --reduced runs on the CPU.")
    print(f"== {args.race} on {len(local)} x {local[0].device_kind}", flush=True)
    races[args.race](local, args.reduced)


if __name__ == "__main__":
    main()
