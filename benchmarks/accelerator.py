"""Runs the checks that need an accelerator, on all that this machine has. One GPU will do.

The exit status is 1 if a result is wrong or a check fails to run. Speeds and peaks are only told.
Two races against PyTorch on one GPU run on request: `--only transformers`, which needs the extra
`oracles`, and `--only siglip-kernel`, which needs the package of that name.
"""

import argparse
import functools
import math
import subprocess
import sys
from typing import Any

import numpy as np
import torch_peers
from timing import elsewhere, interleave, report

from jaxmem.runtime import devices, units

TRAINERS: dict[str, tuple[str, int, str, dict[str, Any]]] = {
    # The config and its device batch, which fit 24 GB. Then the reduced form.
    "contrastive": ("siglip_b16.py", 256, "siglip_digits.py", {}),
    "clip": ("clip_b32.py", 2048, "siglip_digits.py", {"loss.kind": "softmax"}),
    "classify": ("vit_s16_i1k.py", 256, "vit_digits.py", {}),
    "ijepa": ("ijepa_h14.py", 16, "ijepa_small.py", {}),
    "distill": (
        "distill_sd14.py",
        2,
        "distill_small.py",
        {"model.student": "tiny", "loss.feature": 0, "loss.output": 0},
    ),
    "segment": ("segment_deeplabv3.py", 4, "segment_small.py", {}),
    "offloaded": ("siglip_b16.py", 4096, "vit_digits.py", {}),
}


def float64_loss(kind: str, x: np.ndarray, y: np.ndarray) -> Any:
    """Returns the loss at a temperature of 10 and a bias of -10, and its gradients."""
    from scipy.special import expit, log_expit, log_softmax

    cosine, own = x @ y.T, np.eye(len(x))
    if kind == "sigmoid":
        margin = (2 * own - 1) * (10 * cosine - 10)
        value, g = -log_expit(margin).sum(), (1 - 2 * own) * expit(-margin)
    else:
        rows, columns = (log_softmax(10 * cosine, axis) for axis in (1, 0))
        value, g = -np.trace(rows + columns) / 2, (np.exp(rows) + np.exp(columns)) / 2 - own
    return [part / len(x) for part in (value, 10 * g @ y, 10 * g.T @ x, (g * cosine).sum())]


def losses(local: list[Any], reduced: bool) -> bool:
    import contenders
    import jax

    mesh, right = jax.sharding.Mesh(np.array(local), ("data",)), True
    examples, tiles = (128, [32]) if reduced else (16_384, [1024, 2048, 4096, 8192])
    for kind in "sigmoid", "softmax":
        for dtype, limit in ("float32", 1e-4), ("bfloat16", 1e-2):
            z = contenders.embeddings(mesh, 37 if reduced else 5001 // mesh.size, 768, dtype)
            expected = float64_loss(kind, *(np.asarray(x, np.float64) for x in z))
            with jax.default_matmul_precision("highest" if dtype == "float32" else "default"):
                runs = [contenders.loss(kind, mesh, z, collective=c) for c in ("ppermute", "psum")]
                error = max(contenders.difference(run(), expected) for run in runs)
            print(f"{kind} in {dtype}: error {error:.1e}, of {limit:g} allowed")
            right &= error <= limit
        z = contenders.embeddings(mesh, examples // mesh.size, 768, "bfloat16")
        variants: dict[str, dict[str, Any]] = {
            "dense": contenders.DENSE,
            "psum": dict(collective="psum"),
            **{f"ppermute, tile {tile}": dict(tile=tile) for tile in tiles},
        }
        report(
            interleave({k: contenders.loss(kind, mesh, z, **x) for k, x in variants.items()}, 7),
            "dense",
        )
    return right


def attention(local: list[Any], reduced: bool) -> bool:
    import contenders

    kinds, right = ["xla", "blockwise"], True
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
        runs = {kind: contenders.attention(kind, shape, "bfloat16", **options) for kind in kinds}
        expected = contenders.attention("xla", shape, "float32", **options)()
        errors = {kind: contenders.difference(run(), expected) for kind, run in runs.items()}
        print(f"{shape[1]} tokens, errors:", ", ".join(f"{k} {x:.1e}" for k, x in errors.items()))
        report(interleave(runs, 7), "xla")
        right &= max(errors.values()) < 0.05
    return right


def trainer(name: str, local: list[Any], reduced: bool) -> bool:
    from jaxmem.config import load_config
    from jaxmem.loop.memory import compile_if_it_fits
    from jaxmem.planner.measure import run_steps
    from jaxmem.step.builder import Step

    config, batch, small, keys = TRAINERS[name]
    config, batch, keys = (small, 8, keys) if reduced else (config, batch, {})
    if name == "offloaded":
        keys = {"memory": dict(offload="inputs+activations+optimizer", microbatch=min(128, batch))}
    step = Step(
        load_config(f"configs/{config}", keys | {"input.batch_size": batch * len(local)}), local
    )
    compiled, _, plan = compile_if_it_fits(step, force=False)
    planned = plan.peak_bytes or 0
    measured, seconds = run_steps(step, compiled)
    predicted = plan.step_seconds or math.nan
    print(
        f"{config}, {batch} examples a device: {units.memory(planned)} compiled, "
        f"{units.memory(measured)} measured ({measured / planned - 1:+.1%}); a step of "
        f"{predicted * 1e3:,.1f} ms predicted, {seconds * 1e3:,.1f} ms measured"
    )
    return True


def transformers(local: list[Any], reduced: bool) -> bool:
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
    return weights == their_weights


def siglip_kernel(local: list[Any], reduced: bool) -> bool:
    """Times the sigmoid loss beside siglip-kernel's, on the same embeddings and the first GPU."""
    import contenders
    import jax

    if reduced:
        raise SystemExit("siglip-kernel runs only on a GPU.")
    mesh = jax.sharding.Mesh(np.array(local[:1]), ("data",))
    errors = []
    for examples in 16_384, 65_536:
        z = contenders.embeddings(mesh, examples, 768, "bfloat16")
        runs = {
            f"jaxmem, tile {tile}": contenders.loss("sigmoid", mesh, z, tile=tile)
            for tile in (2048, 4096, 8192)
        }
        ours = jax.tree.leaves(runs["jaxmem, tile 2048"]())[0]
        peer = [np.asarray(x, np.float32) for x in z]
        with elsewhere(torch_peers.siglip_kernel_loss, [peer]) as theirs:
            errors.append(contenders.difference(ours, theirs["loss"]()))
            print(f"{examples:,} pairs, whose losses differ by {errors[-1]:.1e}:")
            report(interleave(runs | {"siglip-kernel": theirs["loss"]}, 7), "siglip-kernel")
    return max(errors) < 1e-2


def main() -> int:
    checks: dict[str, Any] = {"losses": losses, "attention": attention}
    checks |= {name: functools.partial(trainer, name) for name in TRAINERS}
    races = {"transformers": transformers, "siglip-kernel": siglip_kernel}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=[*checks, *races])
    parser.add_argument("--reduced", action="store_true", help="tiny sizes, on two CPU devices")
    args = parser.parse_args()
    if not args.only:  # A process for each, because an allocator's peak cannot be reset.
        runs = [subprocess.run([sys.executable, *sys.argv, f"--only={name}"]) for name in checks]
        return int(any(run.returncode for run in runs))
    if args.only in races:
        devices.leave_gpus_free()
    devices.import_jax()
    local = devices.start(2 if args.reduced else None)
    if local[0].platform == "cpu" and not args.reduced:
        raise SystemExit("There is no accelerator here. --reduced runs on the CPU.")
    print(f"\n== {args.only} on {len(local)} x {local[0].device_kind}", flush=True)
    return int(not (checks | races)[args.only](local, args.reduced))


if __name__ == "__main__":
    sys.exit(main())
