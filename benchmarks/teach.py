"""Trains a small student with configs/siglip_distill.py, taught by SigLIP B/16 and alone.

python benchmarks/teach.py --folder DIR                     scores the test pairs
python benchmarks/teach.py --folder DIR --on validation     scores others, to choose settings on

`pairs.py` names the packages with the data. To suit a CPU, the student is tiny, and the teacher
embeds each pair once for all runs. What is in DIR is not made again.
"""

import argparse
import csv
import json
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pairs
from jaxmem.trainers.contrastive import teaching
from ml_collections import ConfigDict

import jaxmem
from jaxmem.config import load_config
from jaxmem.data import Example
from jaxmem.loop.training import train
from jaxmem.runtime import devices
from jaxmem.trainer import Batch, Context
from jaxmem.trees import Tree

CONFIG = "configs/siglip_distill.py:variant=Ti/8,res=32"
TOWER = dict(width=128, depth=2, mlp_dim=512, num_heads=4)
STUDENTS: dict[str, dict[str, Any]] = {
    "alone": {"teacher": None},
    "taught": {},
    "taught_as_in_open_clip": {"loss.distill": 1.0, "loss.teacher_temperature": 0.0},
}
RANKS = 1, 5, 10


class RememberingTeacher(teaching.Teacher):
    """Looks up the embeddings that `Teacher` would compute again in every epoch."""

    def __init__(self, config: ConfigDict) -> None:
        super().__init__(config)
        table = Path(config.input.data.path)
        memory = table.with_suffix(".npy")
        if not memory.exists():
            np.save(memory, embeddings(config.teacher, table))
        _, captions = columns(table)
        both = np.load(memory)
        by_caption = dict(zip(captions, both.swapaxes(0, 1), strict=True))

        def look_up(stored: Example, example: Example, rng: np.random.Generator) -> Example:
            return {"taught": by_caption[stored["caption"]]}

        self.prepare: Any = look_up
        self.entries = {"taught": jax.ShapeDtypeStruct(both[:, 0].shape, jnp.float32)}

    def init(self) -> Tree:
        return {"t": jnp.zeros(1)}

    def load(self, shapes: Tree) -> Tree:
        return {"t": super().load(jax.eval_shape(super().init))["t"]}

    def embed(self, weights: Tree, batch: Batch, ctx: Context) -> tuple[jax.Array, ...]:
        return batch["taught"][:, 0], batch["taught"][:, 1]


def columns(table: Path) -> tuple[list[Path], list[str]]:
    """Returns the images and the captions of a table."""
    with table.open(newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    return [table.parent / row["image"] for row in rows], [row["caption"] for row in rows]


def embeddings(source: str, table: Path) -> np.ndarray:
    """Returns a model's embeddings of a table's images and captions, as (2, pairs, width)."""
    model = jaxmem.load(source)
    images, captions = columns(table)
    return np.stack([model.embed_images(images), model.embed_texts(captions)])


def trained(workdir: Path, overrides: dict[str, Any], remember: bool = True) -> Path:
    """Trains on the train.csv beside `workdir`. A finished run does nothing more."""
    keys = {
        **{f"model.{tower}": TOWER for tower in ("image", "text")},
        "input.data": dict(path=str(workdir.parent / "train.csv"), holdout=0),
        "input.batch_size": 128,
        "input.workers": 0,
        "total_epochs": 40,
        "lr": 2e-3,
        "evals.heldout": None,
    }
    config = load_config(CONFIG, keys | overrides)
    teacher = RememberingTeacher if remember else teaching.Teacher
    with mock.patch.object(teaching, "Teacher", teacher):
        train(config, jax.devices()[:1], str(workdir))
    return workdir


def check_remembering(folder: Path) -> None:
    """Stops unless a step with the real teacher has the loss of a step with the remembered one."""
    keys = {"input.batch_size": 8, "total_steps": 1}

    def first_term(name: str, remember: bool) -> float:
        log = trained(folder / name, keys, remember) / "metrics.jsonl"
        return json.loads(log.read_text().splitlines()[-1])["loss/distillation"]

    real = first_term("step_real", remember=False)
    remembered = first_term("step_remembered", remember=True)
    print(f"The first distillation term is {real:.6f}, and {remembered:.6f} from memory.")
    if not np.isclose(real, remembered, rtol=1e-4):
        raise SystemExit("The remembered teacher differs from the real one.")


def ranks(workdir: Path, table: Path) -> np.ndarray:
    """Returns the place of each image's caption and of each caption's image, as (2, pairs)."""
    zimg, ztxt = embeddings(str(workdir), table)
    scores = zimg @ ztxt.T
    own = np.diag(scores)
    return np.stack([(scores >= own[:, None]).sum(axis=1), (scores >= own).sum(axis=0)])


def recalls(places: np.ndarray) -> np.ndarray:
    """Turns (seeds, 2, pairs) of `ranks` into (`RANKS`, seeds, pairs), over both directions."""
    return np.stack([100 * (places <= rank).mean(axis=1) for rank in RANKS])


def report(name: str, places: np.ndarray, alone: np.ndarray) -> None:
    """Prints a student's scores, and its gain in the mean of the recalls.

    The gain's standard error counts both the choice of the seeds and that of the pairs.
    """
    gains = (recalls(places) - recalls(alone)).mean(axis=0)
    seeds, count = gains.shape
    by_seed, by_pair = gains.mean(axis=1), gains.mean(axis=0)
    error = np.sqrt(by_seed.var(ddof=1) / seeds + by_pair.var(ddof=1) / count)
    cells = [f"{x.mean():.1f}%" for x in recalls(places)]
    gain = f"{gains.mean():+.1f} ± {error:.1f}, by seed {by_seed.round(1)}"
    print(name, *cells, gain, f"median rank {np.median(places):.0f}", sep=" | ", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, required=True)
    parser.add_argument("--on", choices=["test", "validation"], default="test")
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    folder = args.folder
    devices.start()

    rest, test = pairs.split(pairs.tagged_emoji(), held_out=400)
    for name, some in dict(train=rest[:1024], validation=rest[1024:], test=test).items():
        if not (folder / f"{name}.csv").exists():
            pairs.write(folder / f"{name}.csv", some)
    check_remembering(folder)

    places = {}
    for name, keys in STUDENTS.items():
        seeds = range(1, args.seeds + 1)
        runs = [trained(folder / f"{name}_{seed}", keys | {"seed": seed}) for seed in seeds]
        places[name] = np.stack([ranks(run, folder / f"{args.on}.csv") for run in runs])
        report(name, places[name], places["alone"])


if __name__ == "__main__":
    main()
