"""Fine-tunes the released DINOv2-S on Fashion-MNIST, beside classifiers on its frozen features.

The data is Zalando Research's, from Debian's package dataset-fashion-mnist. To suit a CPU, the
images are small and few.

python benchmarks/vit_finetune.py [--res 56] [--train 1000] [--test 2000] [--epochs 3]
"""

import argparse
import json
import tempfile
from pathlib import Path

from finetune import run
from ijepa_fashion import read
from PIL import Image


def write_classes(data: Path, split: str, count: int, folder: Path) -> str:
    """Writes the first images of a split, in a subfolder for each class."""
    images, labels = read(data, split)
    for index in range(count):
        place = folder / split / str(labels[index])
        place.mkdir(parents=True, exist_ok=True)
        Image.fromarray(images[index]).save(place / f"{index}.png")
    return str(folder / split)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--model", default="facebook/dinov2-small")
    for name, default in dict(res=56, train=1000, test=2000, epochs=3).items():
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()
    config = f"configs/vit_finetune.py:model={args.model},res={args.res}"
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        train = write_classes(args.data, "train", args.train, folder)
        test = write_classes(args.data, "t10k", args.test, folder)
        overrides = {
            "input.data.path": train,
            "input.data.holdout": 0,
            "input.workers": 0,
            "evals.val.data": dict(path=test),
            "evals.val.log_steps": 0,
            "total_epochs": args.epochs,
            "memory.remat": "none",
        }
        flags = [f"--config.{key}={value}" for key, value in overrides.items()]
        print("| Method | Top-1 |\n|---|---|", flush=True)
        probe = ["--config.evals.val.type=probe", f"--config.evals.val.fit_data={dict(path=train)}"]
        scores = json.loads(run("eval", "--config", config, *flags, *probe))
        for label, name in ("Nearest neighbours", "knn"), ("Logistic regression", "probe"):
            print(f"| {label} | {scores[f'z/{name}/val_accuracy']:.3f} |", flush=True)
        for label, argument in ("The head alone", ",lock_image"), ("Fine-tuned", ""):
            run("train", "--config", config + argument, *flags, "--workdir", str(folder / label))
            last = (folder / label / "metrics.jsonl").read_text().splitlines()[-1]
            print(f"| {label} | {json.loads(last)['val/prec@1']:.3f} |", flush=True)


if __name__ == "__main__":
    main()
