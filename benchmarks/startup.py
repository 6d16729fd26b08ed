"""Times the first step of `train` on more and more shards, and the opening of many tables.

python benchmarks/startup.py --shards 20 200 40000
"""

import argparse
import io
import json
import os
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

import numpy as np

from jaxmem.data import encode_png, open_source

CONFIG = Path(__file__).parent.parent / "configs" / "siglip_digits.py"
MOST_COUNTED = 200


def write_shard(path: Path, examples: int) -> None:
    picture = encode_png(np.random.default_rng(0).integers(256, size=(8, 24, 3)))
    with tarfile.open(path, "w") as archive:
        for key in range(examples):
            for field, data in ("png", picture), ("txt", b"one two three"):
                info = tarfile.TarInfo(f"{key}.{field}")
                info.size = len(data)
                archive.addfile(info, io.BytesIO(data))


def first_step(folder: Path, *flags: str) -> str:
    """Runs one step with an empty cache. Returns its seconds and its peak memory."""
    with tempfile.TemporaryDirectory() as scratch:
        command = [sys.executable, "-m", "jaxmem.train", f"--config={CONFIG}", *flags]
        command += [f"--config.input.data.path={folder}", f"--workdir={scratch}/run"]
        command += ["--config.total_steps=1", "--config.evals={}"]
        began, env = time.perf_counter(), os.environ | {"XDG_CACHE_HOME": scratch}
        log = Path(scratch, "log")
        with open(log, "w") as out:
            _, status, usage = os.wait4(
                subprocess.Popen(command, env=env, stdout=out, stderr=out).pid, 0
            )
        if status:
            sys.exit(log.read_text())
    return f"{time.perf_counter() - began:.0f} s, {usage.ru_maxrss / 1024:,.0f} MiB"


def tables(count: int, rows: int) -> list[str]:
    """Returns the CPU time to open so many tables, to open them again, and to read a row."""
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["XDG_CACHE_HOME"] = scratch
        Path(scratch, "a.jpg").write_bytes(b"x")
        for number in range(count):
            Path(scratch, f"{number}.csv").write_text("image,caption\n" + "a.jpg,a kettle\n" * rows)
        times = [time.process_time()]
        for _ in "first", "again":
            source = open_source({"path": f"{scratch}/*.csv"})
            times.append(time.process_time())
        for index in np.random.default_rng(0).integers(len(source), size=10_000).tolist():
            source[index]
        first, again, reads = np.diff([*times, time.process_time()])
    return [f"{count:,} of {rows:,} rows", f"{first:.2f}", f"{again:.2f}", f"{100 * reads:.0f} µs"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shards", type=int, nargs="*", default=[20, 200, 2000, 40_000, 400_000])
    parser.add_argument("--examples", type=int, default=1000, help="in each shard")
    args = parser.parse_args()
    print("| Shards | No counts | `sizes.json` | `num_examples=exact` |\n|---|---|---|---|")
    for count in args.shards:
        with tempfile.TemporaryDirectory() as scratch:
            original = Path(scratch, "original")
            write_shard(original, args.examples)
            folder = Path(scratch, "shards")
            folder.mkdir()
            sizes = {f"{number:06}.tar": args.examples for number in range(count)}
            for name in sizes:
                (folder / name).symlink_to(original)
            cells = [f"{count:,}", first_step(folder)]
            (folder / "sizes.json").write_text(json.dumps(sizes))
            cells.append(first_step(folder))
            exact = "--config.input.data.num_examples=exact"
            cells.append(first_step(folder, exact) if count <= MOST_COUNTED else "")
            print("|", " | ".join(cells), "|", flush=True)
    print("\n| Tables | First time | From the cache | One row |\n|---|---|---|---|")
    for count, rows in (1, 10**6), (20, 200), (640, 200), (6400, 200):
        print("|", " | ".join(tables(count, rows)), "|", flush=True)


if __name__ == "__main__":
    main()
