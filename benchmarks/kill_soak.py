"""Kills training at random moments, and checks that the same command still gives the same run."""

import argparse
import collections
import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from jaxmem.runtime import cli, devices

CONFIGS = [
    f"configs/{x}.py" for x in ("siglip_digits", "ijepa_small", "distill_small", "segment_small")
]
MOMENTS = ("saving", "training", "saving", "training", "starting")


def saving(workdir: Path) -> set[Path]:
    return set(workdir.glob("checkpoints/*.orbax-checkpoint-tmp*"))


def newest(workdir: Path) -> int:
    return max(
        (int(x.name) for x in workdir.glob("checkpoints/*") if x.name.isdecimal()), default=0
    )


def kill_once(command: list[str], workdir: Path, moment: str, rng: random.Random) -> bool:
    """Returns False if the run ended first."""
    before = newest(workdir)
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(command, stdout=log, stderr=log) as run,
    ):
        while run.poll() is None and moment != "starting":
            # After a new checkpoint, so that each start resumes from another step.
            if newest(workdir) > before and (moment == "training" or saving(workdir)):
                break
            time.sleep(0.01)
        time.sleep(rng.uniform(0, dict(starting=10, training=0.5, saving=0.05)[moment]))
        run.kill()
        if run.wait() > 0:
            log.seek(0)
            raise SystemExit(f"The run failed by itself:\n{log.read()}")
        return run.returncode < 0


def outcome(workdir: Path) -> Any:
    """Returns the bytes of all variables, and each line's step and loss."""
    from jaxmem import trees
    from jaxmem.workdir.checkpoint import read_variables
    from jaxmem.workdir.runs import locate

    step, variables = read_variables(locate(str(workdir)))
    lines = map(json.loads, (workdir / "metrics.jsonl").read_text().splitlines())
    arrays = {name: x.tobytes() for name, x in trees.flatten(variables._asdict()).items()}
    return step, arrays, [(line["step"], line["training_loss"]) for line in lines]


def soak(
    config: str, kills: int, steps: int, more: list[str], folder: Path, rng: random.Random
) -> bool:
    def command(workdir: Path) -> list[str]:
        keys = dict(total_steps=steps, ckpt_steps=2, log_training_steps=1, evals={})
        flags = [f"--config.{key}={value}" for key, value in keys.items()]
        return [
            sys.executable,
            "-m",
            "jaxmem.train",
            f"--config={config}",
            *flags,
            *(f"--config.{setting}" for setting in more),
            "--fake_devices=1",  # So that the compilation cache serves.
            f"--workdir={workdir}",
        ]

    def finished(workdir: Path) -> Any:
        run = subprocess.run(command(workdir), capture_output=True, text=True)
        if run.returncode:
            raise SystemExit(f"The run failed by itself:\n{run.stderr}")
        return outcome(workdir)

    expected, done, runs = finished(folder / "undisturbed"), 0, 0
    same = [step for step, _ in expected[2]] == [*range(1, steps + 1)]
    hits = collections.Counter[str]()
    while done < kills:
        runs += 1
        workdir = folder / f"killed{runs}"
        while done < kills:
            moment = MOMENTS[done % len(MOMENTS)]
            if not kill_once(command(workdir), workdir, moment, rng):
                break
            hits["mid-save" if moment != "starting" and saving(workdir) else "other"] += 1
            done += 1
        same &= finished(workdir) == expected
    verdict = "bit-identical, each step once" if same else "DIFFERENT"
    print(
        f"{config}: {done} kills in {runs} runs, {hits['mid-save']} mid-save: {verdict}", flush=True
    )
    return same


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("configs", nargs="*", default=CONFIGS)
    parser.add_argument("--kills", type=int, default=50, help="in all")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    args, rng, results = parser.parse_args(), random.Random(0), []
    devices.import_jax()
    devices.start(1)
    for index, config in enumerate(args.configs):
        with tempfile.TemporaryDirectory() as folder:
            kills = len(range(index, args.kills, len(args.configs)))
            results.append(soak(config, kills, args.steps, args.set, Path(folder), rng))
    return int(not all(results))


if __name__ == "__main__":
    cli.run(main)
