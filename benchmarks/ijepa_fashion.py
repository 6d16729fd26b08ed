"""Trains a small I-JEPA on Fashion-MNIST, and probes it, its initialisation and raw pixels.

The data is Zalando Research's, from Debian's package dataset-fashion-mnist.
"""

import argparse
import gzip
import io
import json
import tarfile
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

from jaxmem.config import load_config
from jaxmem.evaluators.probe import accuracies
from jaxmem.loop import training
from jaxmem.loop.evaluation import Evaluation
from jaxmem.runtime import cli, devices
from jaxmem.step.builder import Step

LABELLED = 10_000


def read(folder: Path, split: str) -> tuple[np.ndarray, np.ndarray]:
    images, labels = (
        np.frombuffer(gzip.decompress((folder / f"{split}-{name}-ubyte.gz").read_bytes()), np.uint8)
        for name in ("images-idx3", "labels-idx1")
    )
    return images[16:].reshape(-1, 28, 28), labels[8:]


def write_shard(path: Path, images: np.ndarray, labels: np.ndarray) -> str:
    with tarfile.open(path, "w") as shard:
        for index, (image, label) in enumerate(zip(images, labels, strict=True)):
            png = io.BytesIO()
            Image.fromarray(image).save(png, "PNG", compress_level=0)
            for extension, data in ("png", png.getvalue()), ("cls", b"%d" % label):
                member = tarfile.TarInfo(f"{index:05}.{extension}")
                member.size = len(data)
                shard.addfile(member, io.BytesIO(data))
    return str(path)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--steps", type=int, default=2000)
    args = parser.parse_args()
    began, train, test = time.perf_counter(), read(args.data, "train"), read(args.data, "t10k")
    labelled = train[0][:LABELLED], train[1][:LABELLED]
    with tempfile.TemporaryDirectory() as folder:
        parts = {"train": train, "labelled": labelled, "test": test}
        paths = {name: write_shard(Path(folder, f"{name}.tar"), *x) for name, x in parts.items()}
        pp = "decode|value_range(-1,7)"
        probe = dict(
            type="probe", fit_data=dict(path=paths["labelled"]), data=dict(path=paths["test"])
        )
        overrides = {
            "input.data.path": paths["train"],
            "input.pp": f'{pp}|keep("image")',
            "total_steps": args.steps,
            "evals": {"fashion": probe | dict(pp=pp, batch_size=250)},
        }
        config, local = load_config("configs/ijepa_small.py", overrides), devices.start(1)
        step = Step(config, local)
        print(
            "At initialisation:",
            Evaluation(step, None).run(step.initializer.variables(), 0),
            flush=True,
        )
        print(training.train(config, local, f"{folder}/run"), flush=True)
        lines = Path(folder, "run", "metrics.jsonl").read_text().splitlines()
        spreads = [json.loads(line)["feature_spread"] for line in lines]
        print(f"Spread: first {spreads[0]:.3f}, least {min(spreads):.3f}, last {spreads[-1]:.3f}")
    known, scored = (x.reshape(len(x), -1).astype(np.float32) for x in (labelled[0], test[0]))
    print("Raw pixels:", accuracies(known, labelled[1], scored, test[1]))
    print(f"{time.perf_counter() - began:.0f} s in all")
    return 0


if __name__ == "__main__":
    cli.run(main)
