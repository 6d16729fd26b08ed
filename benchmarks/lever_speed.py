"""Times a whole step under each memory lever against the plain step, on one device."""

import argparse
from collections.abc import Callable
from typing import Any

import numpy as np
from timing import interleave, report

from jaxmem import devices
from jaxmem.config import load_config
from jaxmem.engine.step import Step

SMALL = {"model.image.depth": 4, "model.text.depth": 4, "model.text.vocab_size": 1000}


def runner(config: str, overrides: dict[str, Any]) -> Callable[[], object]:
    step = Step(load_config(config, overrides), devices.start()[:1])
    program, state = step.trace().lower().compile(), step.init()
    batch = step.put({name: np.ones(x.shape, x.dtype) for name, x in step.batch.items()})
    controls = step.controls(0, 1, np.zeros(step.optimizer.rate_count, np.float32))

    def run() -> object:
        nonlocal state
        state, metrics = program(state, batch, controls)
        return state, metrics

    return run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument(
        "--levers", nargs="+", default=["microbatch=16"], help="memory keys, such as remat=full"
    )
    args = parser.parse_args()
    base: dict[str, Any] = {"memory.remat": "none", "input.batch_size": 128}
    config = "configs/siglip_b16.py"
    if devices.start()[0].platform == "cpu":
        config += ":variant=Ti/16,res=96"
        base |= SMALL | {"dtype": "float32", "input.batch_size": 64}
    runs = {"plain": runner(config, base)}
    for lever in args.levers:
        key, value = lever.split("=")
        runs[lever] = runner(config, base | {f"memory.{key}": value})
    report(interleave(runs, args.rounds), "plain")


if __name__ == "__main__":
    main()
