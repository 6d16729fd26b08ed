"""Prints the error of the predicted time on published runs, and the shares that fit them best.

python benchmarks/time_model.py --programs runs/programs

It needs the GPU compiler, but no GPU. Only the runs that `throughputs.toml` marks "fit" reach the
fit. Those marked "check" state its error.
"""

import argparse
import dataclasses
import hashlib
import json
import math
import statistics
import sys
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import scipy.optimize
import tabulate

from jaxmem.config import load_config
from jaxmem.planner import targets
from jaxmem.planner.breakdown import device_bytes
from jaxmem.planner.cards import Card
from jaxmem.planner.compiled import hlo
from jaxmem.planner.compiled.footprint import compile_traced
from jaxmem.planner.timing import rates as timing
from jaxmem.planner.timing import schedule as timing_schedule
from jaxmem.runtime import units
from jaxmem.step.builder import Step


@dataclasses.dataclass(frozen=True)
class Run:
    """A published run, and the program that jaxmem would run in its place."""

    facts: dict[str, Any]
    card: Card
    module: hlo.Module
    batch_bytes: int

    def predicted(self, shares: timing.Shares) -> float:
        tally = timing_schedule.play(self.module, self.card, shares)
        timing_schedule.feed(tally, self.card, self.batch_bytes, ahead=True)
        return timing_schedule.seconds(tally)

    @property
    def published(self) -> float:
        """The seconds of a step."""
        batch = self.facts["overrides"]["input.batch_size"]
        return float(batch / self.facts["examples_per_second"])


def compiled(facts: dict[str, Any], folder: Path) -> Run:
    """Compiles a run, unless `folder` has its program already."""
    [target] = targets.parse(facts["target"])
    attention = "auto" if facts["fused_attention"] else "xla"
    overrides = facts["overrides"] | {"memory.attention": attention}
    key = json.dumps([facts["config"], overrides, facts["target"]])
    path = folder / f"{hashlib.sha256(key.encode()).hexdigest()[:16]}.json"
    if not path.exists():
        print(f"Compiling {facts['name']} ...", file=sys.stderr, flush=True)
        step = Step(load_config(facts["config"], overrides), target.devices())
        program, _ = compile_traced(step.single.trace(), step.mesh, long=True)
        assert program is not None
        path.write_text(json.dumps([program.as_text(), device_bytes(step.batches.whole)]))
    text, batch_bytes = json.loads(path.read_text())
    return Run(facts, target.card, hlo.Module(text), batch_bytes)


def fitted(runs: Sequence[Run]) -> timing.Shares:
    """Minimises the errors of the logarithms. Those beyond 10% count in proportion, not squared."""

    def errors(shares: Sequence[float]) -> list[float]:
        return [math.log(run.predicted(timing.Shares(*shares)) / run.published) for run in runs]

    start = [0.7] * len(timing.Shares._fields)
    found = scipy.optimize.least_squares(
        errors, start, bounds=(0.1, 1), loss="soft_l1", f_scale=0.1, ftol=1e-4, xtol=1e-3
    )
    return timing.Shares(*(round(float(share), 2) for share in found.x))


def report(runs: Sequence[Run], shares: timing.Shares) -> None:
    """Prints each run's error, and then those of each set."""
    cells = []
    ratios: dict[str, list[float]] = {"fit": [], "check": []}
    for run in runs:
        facts, predicted = run.facts, run.predicted(shares)
        ratio = predicted / run.published
        ratios[facts["use"]].append(ratio)
        times = units.seconds(run.published), units.seconds(predicted)
        cells.append([facts["name"], facts["target"], facts["use"], *times, f"{ratio - 1:+.0%}"])
    headings = "Run", "Target", "Use", "Published step", "Predicted step", "Error"
    print(tabulate.tabulate(cells, headings, "github", disable_numparse=True))
    for use, found in ratios.items():
        errors = [abs(ratio - 1) for ratio in found]
        print(
            f"{use}: median error {statistics.median(errors):.0%}, worst {max(errors):.0%}, and "
            f"{sum(error <= 0.3 for error in errors)} of {len(errors)} within 30%. The published "
            f"steps take {1 / max(found):.2f} to {1 / min(found):.2f} times the prediction."
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--programs", type=Path, required=True, help="where to keep the compiles")
    args = parser.parse_args()
    args.programs.mkdir(parents=True, exist_ok=True)
    listed = tomllib.loads(Path(__file__).with_name("throughputs.toml").read_text())["run"]
    runs = [compiled(facts, args.programs) for facts in listed]
    best = fitted([run for run in runs if run.facts["use"] == "fit"])
    for name, shares in ("In use", timing.FITTED), ("Fitted to these programs", best):
        print(f"\n{name}: {shares}\n")
        report(runs, shares)


if __name__ == "__main__":
    main()
