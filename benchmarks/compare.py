"""Compares jaxmem's speed with its peers and its own floors, on this machine's CPU.

Each comparison is interleaved, and prints the median ratio with its range. `losses` and `step`
need the extra `oracles`, and `losses` also `pip install --no-deps open_clip_torch`.
"""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest import mock

import torch_peers
from timing import Run, elsewhere, interleave, ratio, report, with_peak

# JAX is imported inside the functions, because the PyTorch processes import this file too.
SIGLIP, DIGITS = "configs/siglip_b16.py:variant=Ti/16", "configs/siglip_digits.py"
PLAIN = {"dtype": "float32", "memory.remat": "none", "input.batch_size": 16}


def make_step(config: str, overrides: dict[str, Any], count: int) -> Any:
    from jaxmem.config import load_config
    from jaxmem.runtime import devices
    from jaxmem.step.builder import Step

    return Step(load_config(config, overrides), devices.start(count))


def losses(rounds: int) -> None:
    import contenders
    import jax

    mesh = jax.sharding.Mesh(jax.devices()[:2], ("data",))
    z = contenders.embeddings(mesh, 4096, 768, "float32")
    with tempfile.TemporaryDirectory() as folder:
        ranks = [(rank, f"{folder}/store", 4096, 768) for rank in (0, 1)]
        with elsewhere(torch_peers.open_clip_losses, ranks) as theirs:
            for kind, count, peer in ("sigmoid", 3, "SigLipLoss"), ("softmax", 4, "ClipLoss"):
                runs = {
                    "fused": contenders.loss(kind, mesh, z),
                    "all_gather under autodiff": contenders.loss(kind, mesh, z, **contenders.DENSE),
                    **{
                        f"matmuls, tile {n}": contenders.matmuls(count, mesh, z, n)
                        for n in (512, 2048)
                    },
                    **{name: run for name, run in theirs.items() if name.startswith(peer)},
                }
                times = interleave(runs, rounds)
                report(times, "fused")
                for rival in "all_gather", "matmuls", peer:
                    medians = {
                        k: statistics.median(x) for k, x in times.items() if k.startswith(rival)
                    }
                    best = min(medians, key=medians.__getitem__)
                    print(f"=> {kind}, fused over {best}: {ratio(times, 'fused', best)}")


def _our_step(remat: str) -> dict[str, Run]:
    from jaxmem.runtime import devices

    devices.import_jax()
    import contenders

    return with_peak(contenders.bare_steps(make_step(SIGLIP, PLAIN | {"memory.remat": remat}, 1)))


def step(rounds: int) -> None:
    """Twice, because both sides map and fault in fresh memory at every step."""
    for pages, tunables in ("default", ""), ("huge", "glibc.malloc.hugetlb=1"):
        print(f"With {pages} pages on both sides:")
        with mock.patch.dict(os.environ, GLIBC_TUNABLES=tunables):
            _step(rounds)


def _step(rounds: int) -> None:
    from jaxmem.models.transformer import VARIANTS

    sides: dict[str, Any] = {f"remat={x}": (_our_step, [(x,)]) for x in ("none", "dots")}
    sizes = VARIANTS["Ti"], 224, PLAIN["input.batch_size"]
    sides["transformers"] = torch_peers.siglip_step, [sizes]
    with contextlib.ExitStack() as stack:
        runs: Any = {name: stack.enter_context(elsewhere(*side)) for name, side in sides.items()}
        report(interleave({name: x["step"] for name, x in runs.items()}, rounds), "transformers")
        peaks = (f"{name} {x['peak']() >> 20:,} MiB" for name, x in runs.items())
        print("Peak resident memory (measured):", ", ".join(peaks))


def loop(rounds: int) -> None:
    import contenders

    from jaxmem.loop.training import train

    larger = {f"model.{x}": dict(width=192, depth=4, mlp_dim=768) for x in ("image", "text")}
    for name, sizes, steps in (
        ("the first run", {}, 100),
        ("the same, 16 times the weights", larger, 20),
    ):
        keys = sizes | {"total_steps": 2 * steps, "log_training_steps": steps, "evals": {}}
        built = make_step(DIGITS, keys, 2)
        bare, times = contenders.bare_steps(built, steps), dict[str, list[float]](loop=[], bare=[])
        for _ in range(rounds):
            with tempfile.TemporaryDirectory() as folder:
                train(built.config, list(built.mesh.devices), folder)
                last = json.loads(Path(folder, "metrics.jsonl").read_text().splitlines()[-1])
            times["loop"].append(built.config.input.batch_size / (2 * last["img/sec/core"]))
            began = time.perf_counter()
            bare()
            times["bare"].append((time.perf_counter() - began) / steps)
        print(f"{name}:")
        report(times, "bare")


def attention(rounds: int) -> None:
    import contenders

    for shape in (16, 256, 12, 64), (1, 4096, 8, 64):
        print(f"{shape[1]} tokens:")
        runs = {x: contenders.attention(x, shape, "float32") for x in ("xla", "blockwise")}
        report(interleave(runs, 2 * rounds), "xla")


def levers(rounds: int) -> None:
    import contenders

    base = PLAIN | {"model.image.depth": 4, "model.text.depth": 4, "input.batch_size": 32}
    changes: dict[str, dict[str, Any]] = {
        "plain": {},
        "microbatch=8": {"memory.microbatch": 8},
        "remat=full": {"memory.remat": "full"},
    }
    runs = {k: contenders.bare_steps(make_step(SIGLIP, base | x, 1)) for k, x in changes.items()}
    report(interleave(runs, rounds), "plain")


def norms(rounds: int) -> None:
    import contenders

    changes = {
        "local": ("local", "none"),
        "sync": ("sync", "none"),
        "sync, remat=dots": ("sync", "dots"),
    }
    runs = {}
    for name, (norm, remat) in changes.items():
        keys = {"model.norm": norm, "memory.remat": remat, "model.image.res": 128}
        runs[name] = contenders.bare_steps(make_step("configs/segment_small.py", keys, 2))
    report(interleave(runs, 2 * rounds), "local")


def first_run(rounds: int) -> None:
    """Once, with no data prepared and nothing compiled before."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "jaxmem.train", f"--config={DIGITS}"]
        empty, began = dict(TFDS_DATA_DIR=folder, XDG_CACHE_HOME=folder), time.perf_counter()
        subprocess.run(
            command, cwd=folder, env=os.environ | empty, check=True, stderr=subprocess.DEVNULL
        )
    print(f"{time.perf_counter() - began:.0f} s")


def main() -> None:
    known = {f.__name__: f for f in (losses, step, loop, attention, levers, norms, first_run)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=known, default=list(known))
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    from jaxmem.runtime import devices

    devices.import_jax()
    devices.start(2)
    for name in args.only:
        print(f"\n== {name}", flush=True)
        known[name](args.rounds)


if __name__ == "__main__":
    main()
