"""Fine-tunes the released SigLIP B/16 with configs/siglip_finetune.py, and scores held-out pairs.

python benchmarks/finetune.py search --folder DIR    the settings, on stamps at a small size
python benchmarks/finetune.py report --folder DIR    the defaults, on emoji at the model's size

`pairs.py` names the packages with the data. The report also needs Debian's dataset-fashion-mnist.
To suit a CPU, each run is one epoch in batches of 32. What is in DIR is not made again, so several
processes can share the rows with --only.
"""

import argparse
import gzip
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pairs
from PIL import Image, ImageOps

CONFIG = "configs/siglip_finetune.py"
RELEASED = "google/siglip-base-patch16-224"
FASHION = Path("/usr/share/datasets/fashion-mnist")
GARMENTS = ["t-shirt", "pair of trousers", "pullover", "dress", "coat"]
GARMENTS += ["sandal", "shirt", "sneaker", "bag", "ankle boot"]

Keys = dict[str, object]
SIGMOID: Keys = {"loss.kind": "sigmoid"}
SOFTMAX: Keys = {"loss.kind": "softmax"}
SMALL_BIAS: Keys = {
    "model_init": dict(image=RELEASED, text=RELEASED, t=RELEASED),
    "model.bias_init": -6.0,  # The released -12.9, plus log(32,768 / 32).
}
SEARCH: dict[str, tuple[str, Keys]] = {
    "short_sigmoid": ("res=112,max_len=16", SIGMOID),
    "short_sigmoid_bias": ("res=112,max_len=16", SIGMOID | SMALL_BIAS),
    "short_softmax": ("res=112,max_len=16", SOFTMAX),
    "short_lora": ("res=112,max_len=16,lora", {}),
    "sigmoid": ("res=112", SIGMOID),
    "softmax": ("res=112", SOFTMAX),
    "layer_decay": ("res=112", {**SOFTMAX, "lr": 5e-5, "lr_layer_decay": 0.8}),
}
"""The config's argument and the overrides of each run."""


def run(command: str, *words: object) -> str:
    """Runs one of jaxmem's commands, and returns what it prints."""
    argv = [sys.executable, "-m", f"jaxmem.{command}", *map(str, words)]
    return subprocess.run(argv, check=True, stdout=subprocess.PIPE, text=True).stdout


def trained(workdir: Path, argument: str, overrides: Keys) -> Path:
    """Trains on the train.csv beside `workdir`. A finished run does nothing more."""
    keys = {
        "input.data": dict(path=str(workdir.parent / "train.csv"), holdout=0),
        "input.batch_size": 32,
        "input.workers": 0,
        "total_epochs": 1,
        "memory.remat": "none",
        "evals.heldout": None,
    }
    flags = [f"--config.{key}={value}" for key, value in (keys | overrides).items()]
    run("train", f"--config={CONFIG}:{argument}", f"--workdir={workdir}", *flags)
    return workdir


def blended(workdir: Path, share: float) -> Path:
    out = workdir.with_name(f"{workdir.name}_{round(100 * share)}")
    if not out.exists():
        run("export", "--workdir", workdir, "--format=hf", f"--blend={share}", "--out", out)
    return out


def cosines(model: Path | str, table: Path) -> np.ndarray:
    """Returns those of each image in the table with each caption."""
    out = table.with_name(f"{Path(model).name}_on_{table.stem}.npz")
    if not out.exists():
        run("embed", "--model", model, table, "--out", out)
    with np.load(out) as z:
        return np.asarray(z["image"] @ z["text"].T)


def hits(scores: np.ndarray) -> list[np.ndarray]:
    """Returns whether each image, and each text, ranks its own partner strictly first."""
    own = np.diag(scores)
    return [(scores >= own[:, None]).sum(axis=1) == 1, (scores >= own).sum(axis=0) == 1]


def cell(right: np.ndarray, before: np.ndarray, families: Sequence[object]) -> str:
    """Formats a share, and its gain with a standard error that counts each family once."""
    gains = right.astype(float) - before
    if not gains.any():
        return f"{right.mean():.1%}"
    _, family = np.unique(np.array(families), return_inverse=True)
    sums = np.bincount(family, gains - gains.mean())
    error = np.sqrt(np.sum(sums**2)) / len(gains)
    return f"{right.mean():.1%} ({100 * gains.mean():+.1f} ± {100 * error:.1f})"


def write_splits(folder: Path, train: list[pairs.Pair], test: list[pairs.Pair]) -> Path:
    for name, some in ("train", train), ("test", test):
        if not (folder / f"{name}.csv").exists():
            pairs.write(folder / f"{name}.csv", some)
    return folder / "test.csv"


def write_fashion(table: Path, count: int) -> np.ndarray:
    """Writes the first test images, dark on white, with their prompts. Returns their classes."""
    pixels, labels = (
        np.frombuffer(gzip.decompress((FASHION / f"t10k-{name}-ubyte.gz").read_bytes()), np.uint8)
        for name in ("images-idx3", "labels-idx1")
    )
    images, labels = pixels[16:].reshape(-1, 28, 28)[:count], labels[8:][:count]
    garments = [
        pairs.Pair(ImageOps.invert(Image.fromarray(x)), f"a photo of a {GARMENTS[label]}.", "")
        for x, label in zip(images, labels, strict=True)
    ]
    if not table.exists():
        pairs.write(table, garments)
    return labels


def search(folder: Path, only: Sequence[str]) -> None:
    train, test = pairs.split(pairs.stamps(), held_out=256)
    table = write_splits(folder, train, test)
    for name in only or SEARCH:
        recalls = hits(cosines(trained(folder / name, *SEARCH[name]), table))
        print(name, *(f"{x.mean():.1%}" for x in recalls), sep=" | ", flush=True)


def report(folder: Path, only: Sequence[str]) -> None:
    train, test = pairs.split(pairs.emoji(), held_out=500)
    table = write_splits(folder, train[:768], test)
    families = [pair.family for pair in test]
    classes = write_fashion(folder / "fashion.csv", count=300)
    models = {
        "full": lambda: trained(folder / "full", "", {}),
        "full_blended": lambda: blended(trained(folder / "full", "", {}), 0.5),
        "lora": lambda: trained(folder / "lora", "lora", {}),
        "sigmoid": lambda: trained(folder / "sigmoid", "", SIGMOID),
    }

    def results(model: Path | str) -> list[np.ndarray]:
        guesses = classes[cosines(model, folder / "fashion.csv").argmax(axis=1)]
        return [*hits(cosines(model, table)), guesses == classes]

    for name in only or ["released", *models]:
        after = results(RELEASED if name == "released" else models[name]())
        groups = families, families, range(len(classes))
        print(name, *map(cell, after, results(RELEASED), groups), sep=" | ", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["search", "report"])
    parser.add_argument("--folder", type=Path, required=True)
    parser.add_argument("--only", action="append", default=[], help="the name of a row")
    args = parser.parse_args()
    part = search if args.part == "search" else report
    part(args.folder / args.part, args.only)


if __name__ == "__main__":
    main()
