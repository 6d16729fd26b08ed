"""The loader against the `webdataset` library on JPEG shards, and its memory over a long run.

    python benchmarks/loader_speed.py speed --workers 0 2
    python benchmarks/loader_speed.py memory

Both loaders read the same shards, shuffle, decode with Pillow and stack batches of uint8.
`speed` needs the extras `oracles`, `gcs` and `s3`, and curl. Its buckets are the tests' servers.
"""

import argparse
import contextlib
import gc
import importlib
import io
import itertools
import json
import multiprocessing
import os
import sys
import tarfile
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from PIL import Image

from jaxmem.data import pp
from jaxmem.data.loader.batches import train_batches
from jaxmem.data.opening import open_for_training

BATCH, SIDE, PICTURES = 64, 256, 500


def write_shards(folder: Path, count: int, length: int) -> list[str]:
    """Writes crops from scikit-learn's two photographs, as img2dataset writes by default."""
    from sklearn.datasets import load_sample_images

    photos, rng, jpegs = load_sample_images().images, np.random.default_rng(0), []
    for i in range(PICTURES):
        top, left, file = rng.integers(170), rng.integers(380), io.BytesIO()
        crop = photos[i % 2][top : top + SIDE, left : left + SIDE]
        Image.fromarray(crop).save(file, "JPEG", quality=95)
        jpegs.append(file.getvalue())
    folder.mkdir(exist_ok=True)
    paths = [str(folder / f"{shard:03}.tar") for shard in range(count)]
    for shard, path in enumerate(paths):
        with tarfile.open(path, "w") as tar:
            for i, jpeg in zip(range(length), itertools.cycle(jpegs)):
                key, caption = f"{shard:05}{i:04}", f"photograph number {i}"
                about = json.dumps(dict(key=key, caption=caption, width=SIDE, height=SIDE))
                fields = {"jpg": jpeg, "json": about.encode(), "txt": caption.encode()}
                for extension, data in fields.items():
                    member = tarfile.TarInfo(f"{key}.{extension}")
                    member.size, member.mtime = len(data), 1.7e9 + 0.5  # It takes a PAX header.
                    tar.addfile(member, io.BytesIO(data))
    return paths


def our_batches(paths: list[str], workers: int, stack: contextlib.ExitStack) -> Iterator[Any]:
    source = open_for_training(
        {"path": f"{os.path.dirname(paths[0])}/{{000..{len(paths) - 1:03}}}.tar"}
    )
    batches = train_batches(
        source,
        pp.parse("decode|keep('image')"),
        seed=0,
        batch_size=BATCH,
        start_step=0,
        pieces=[range(BATCH)],
        options={"workers": workers},
    )
    return (batch["image"] for batch in stack.enter_context(batches))


def their_batches(paths: list[str], workers: int, stack: contextlib.ExitStack) -> Iterator[Any]:
    import webdataset

    examples = webdataset.WebDataset(paths, shardshuffle=len(paths)).shuffle(1000)
    pairs = examples.decode("rgb8", only=["jpg", "txt"]).to_tuple("jpg", "txt")
    batches = pairs.batched(BATCH)
    if workers:
        batches = webdataset.WebLoader(batches, batch_size=None, num_workers=workers)
    return stack.enter_context(contextlib.closing(images for images, _ in batches))


def drain(batches: Iterator[Any], count: int) -> None:
    shapes = [tuple(images.shape) for images in itertools.islice(batches, count)]
    assert shapes == [(BATCH, SIDE, SIDE, 3)] * count


def serve(folder: str) -> dict[str, Callable[[], object]]:
    """Puts the shards in loopback buckets. It runs in a process whose time is not counted."""
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    gcs, s3 = (importlib.import_module(name).Bucket() for name in ("gcs_server", "s3_server"))
    for path in Path(folder).glob("*/*.tar"):
        name = str(path.relative_to(folder))
        data = path.read_bytes()
        gcs.put(name, data)
        s3.put(name, data)
    return {
        "environment": lambda: gcs.environment(folder) | s3.environment(folder),
        "address": lambda: f"{s3.url}/bucket",
        "sent": lambda: gcs.sent + s3.sent,
    }


def cpu_seconds(load: Callable[..., Any], paths: list[str], workers: int, batches: int) -> float:
    """Opens the shards with an empty cache and loads an epoch. Workers and curl count too."""
    with tempfile.TemporaryDirectory() as os.environ["XDG_CACHE_HOME"]:
        gc.collect()
        before = sum(os.times()[:4])
        with contextlib.ExitStack() as stack:
            drain(load(paths, workers, stack), batches)
        return sum(os.times()[:4]) - before


def speed(folder: str, shards: int, length: int, workers: int, rounds: int) -> None:
    """Prints images for each CPU second, and our ratio to webdataset in the same round.

    The time of an epoch of one batch a shard is taken off: it is that of starting the workers.
    """
    from timing import elsewhere

    with elsewhere(serve, [[folder]]) as server:
        os.environ.update(server["environment"]())  # type: ignore[call-overload]
        loaders: dict[str, tuple[Callable[..., Any], object, str]] = {
            "webdataset, disk": (their_batches, folder, "webdataset, disk"),
            "jaxmem, disk": (our_batches, folder, "webdataset, disk"),
            "webdataset, HTTP": (their_batches, server["address"](), "webdataset, HTTP"),
            "jaxmem, gs://": (our_batches, "gs://bucket", "webdataset, HTTP"),
            "jaxmem, s3://": (our_batches, "s3://bucket", "webdataset, HTTP"),
        }

        def epoch(name: str, part: str, each: int) -> float:
            load, root, _ = loaders[name]
            paths = [f"{root}/{part}/{shard:03}.tar" for shard in range(shards)]
            return cpu_seconds(load, paths, workers, shards * each // BATCH)

        rates: dict[str, list[float]] = {name: [] for name in loaders}
        fetched = dict.fromkeys(loaders, 0)
        for name in loaders:
            epoch(name, "tiny", BATCH)  # It imports the libraries.
        for _, name in itertools.product(range(rounds), loaders):
            start, sent = epoch(name, "tiny", BATCH), server["sent"]()
            rates[name].append(shards * (length - BATCH) / (epoch(name, "full", length) - start))
            fetched[name] += server["sent"]() - sent  # type: ignore[operator]
    size = sum(path.stat().st_size for path in Path(folder, "full").iterdir())
    print(f"{workers} workers, {shards} shards of {size / shards / 1e6:.0f} MB")
    for name, (_, _, peer) in loaders.items():
        ratios = np.divide(rates[name], rates[peer])
        print(
            f"{name:17} {np.median(rates[name]):5,.0f} images a CPU second, ratio "
            f"{np.median(ratios):.2f} ({ratios.min():.2f} to {ratios.max():.2f}), "
            f"fetched {fetched[name] / rounds / size:.2f} of the bytes",
            flush=True,
        )


def memory(paths: list[str], workers: int, batches: int) -> None:
    """Prints the highest memory of this process and its workers in each fifth of a run."""
    me, peaks = psutil.Process(), []
    with contextlib.ExitStack() as stack:
        loader = our_batches(paths, workers, stack)
        for _ in range(5):
            samples = []
            for _ in range(batches // 50):
                drain(loader, 10)
                samples.append(sum(p.memory_info().rss for p in [me, *me.children()]))
            peaks.append(f"{max(samples) / 2**20:.0f}")
    print(
        f"{len(paths) * PICTURES:,} records, {batches * BATCH:,} images, {workers} workers: "
        f"{', '.join(peaks)} MiB",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("what", choices=["speed", "memory"])
    parser.add_argument("--workers", type=int, nargs="+", default=[2])
    parser.add_argument("--batches", type=int, default=500, help="in a run for memory")
    parser.add_argument("--shards", type=int, default=2, help="for speed; a multiple of --workers")
    parser.add_argument("--shard_batches", type=int, default=156, help="in each of those shards")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if args.what == "speed":
            write_shards(Path(folder, "tiny"), args.shards, BATCH)
            length = args.shard_batches * BATCH
            write_shards(Path(folder, "full"), args.shards, length)
            for workers in args.workers:  # The clients keep the first address that they are given.
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                    pool.submit(speed, folder, args.shards, length, workers, args.rounds).result()
            return
        paths = write_shards(Path(folder), 40, PICTURES)
        for workers in args.workers:
            for part in (paths[:4], paths):  # Each in a new process, with a heap of its own.
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                    pool.submit(memory, part, workers, args.batches or 500).result()


if __name__ == "__main__":
    main()
