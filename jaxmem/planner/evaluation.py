"""The memory that evaluators take between steps, while the state stays on the devices."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
from jax.stages import Traced

from jaxmem import trees
from jaxmem.config.values import plain
from jaxmem.data import parse_pp
from jaxmem.errors import UserError
from jaxmem.evaluators.passes import LossPass, Pass
from jaxmem.evaluators.registry import passes_of
from jaxmem.planner.breakdown import device_bytes, resident_parts
from jaxmem.planner.cache import fingerprint
from jaxmem.planner.compiled.footprint import Footprint
from jaxmem.planner.row import Row
from jaxmem.planner.traced.sketch import Sketch
from jaxmem.step import batches
from jaxmem.step.builder import Step
from jaxmem.step.programs import Program
from jaxmem.step.scoring import Scorer
from jaxmem.trainer import Variables

_DOUBT = 4
"""A program is not compiled if it could not matter at this many times its estimate."""
_DOUBT_OF_ORDER = 2
"""Estimates err alike, so one that is this many times smaller than another stays the smaller."""


class _Call(NamedTuple):
    """A program of an evaluator.

    Attributes:
        evaluator: Its name in `config.evals`.
        traced: The result of `jax.jit(f).trace(...)`.
        beside: What to add to the program's own peak, to get the device's use beyond the state.
        estimate: That use, from the trace alone.
    """

    evaluator: str
    traced: Traced
    beside: int
    estimate: float


class EvaluatorPlan:
    """The programs of a step's evaluators. Building it traces them.

    Args:
        step: Has the evaluators and the model.
        training: Whether the whole state of training is on the devices, or only the variables.
        count: Gives the examples of an entry of `evals`, where its data is at hand. Otherwise
            they are assumed to fill the batch of a loss.

    Attributes:
        notes: Which evaluators are not planned in full, and why.
    """

    def __init__(
        self,
        step: Step,
        training: bool = True,
        count: Callable[[Mapping[str, Any]], int] | None = None,
    ) -> None:
        self._step = step
        self._config = plain(step.config)
        self._count = count
        self._resident = device_bytes(step.state.variables)
        if training:
            self._resident = sum(resident_parts(step).values())
        self._calls: list[_Call] = []
        self._traced: set[str] = set()
        self.notes: list[str] = []
        for name, entry in self._config["evals"].items():
            if isinstance(entry, Mapping):
                self._add(name, entry)

    @property
    def estimate(self) -> int:
        """Roughly the most that one of them takes beyond the state. It is 0 if there are none."""
        return round(max((call.estimate for call in self._calls), default=0))

    def add_to(
        self, row: Row, compile_: Callable[[str, Traced], Footprint], harmless: int = 0
    ) -> None:
        """Fills in `eval_bytes`, by compiling only the programs that may be the largest.

        Args:
            row: The plan of the step.
            compile_: Takes an evaluator's name, and one of its traced programs.
            harmless: A peak that need not be known exactly. If no program comes near it, none is
                compiled, and `eval_bytes` stays None.
        """
        row.notes += self.notes
        limit = row.limit if row.capacity_bytes else 0
        compiled = set()
        surely_smaller = 0.0
        for name, traced, beside, estimate in sorted(self._calls, key=lambda x: -x.estimate):
            if self._resident + _DOUBT * estimate < max(harmless, row.eval_bytes or 0):
                break
            if estimate < surely_smaller and self._resident + _DOUBT * estimate < limit:
                break
            identity = fingerprint(traced), beside
            if identity in compiled:
                continue
            compiled.add(identity)
            footprint = compile_(name, traced)
            if "RESOURCE_EXHAUSTED" in (footprint.refusal or ""):
                row.error = row.error or f"evals.{name}: {footprint.refusal}"
            elif footprint.refusal:
                row.notes.append(_unplanned(name, footprint.refusal))
            if footprint.peak is None:
                continue
            least = min(estimate, footprint.peak + beside)
            surely_smaller = max(surely_smaller, least / _DOUBT_OF_ORDER)
            peak = self._resident + footprint.peak + beside
            if peak > (row.eval_bytes or 0):
                row.eval_bytes, row.eval_name = peak, name

    def _add(self, name: str, entry: Mapping[str, Any]) -> None:
        try:
            passes, caveat = passes_of(entry, self._config, self._step.mesh, self._step.trainer)
        except UserError as error:
            self.notes.append(_unplanned(name, str(error)))
            return
        if caveat:
            self.notes.append(f"evals.{name} {caveat}")
        variables = self._step.state.variables
        copied_bytes = 0
        is_averaged = bool(entry.get("ema"))
        if is_averaged:
            variables, copied_bytes = _averaged(self._step)
        for each in passes:
            if self._count and isinstance(each, LossPass):
                batch_size = min(each.batch_size, self._count(entry))
                each = each._replace(batch_size=batch_size, rows=min(each.rows, batch_size))
            identity = repr((each, is_averaged))
            if identity in self._traced:
                continue
            for program in self._trace(name, each, variables):
                self._traced.add(identity)
                # The inputs of the next call may arrive before those of this one are freed.
                beside = copied_bytes + device_bytes(program.inputs) - device_bytes(variables)
                estimate = self._estimate_peak(program) + beside
                self._calls.append(_Call(name, program.traced, beside, estimate))

    def _trace(self, name: str, each: Pass | LossPass, variables: Variables) -> list[Program]:
        """Returns the programs of a pass. If it cannot be traced, a note says so instead."""
        step = self._step
        pipeline = parse_pp(each.pp)
        rows = math.ceil(each.rows / step.mesh.size) * step.mesh.size
        batch = batches.shapes(each.example, rows, pipeline, step.mesh)
        if isinstance(each, LossPass):
            return Scorer(step).programs(variables, batch, each.batch_size, pipeline.device)
        try:
            traced = step.predict.trace(variables, each.name, batch, pipeline.device)
        except Exception as error:  # The evaluator may give it other entries than were assumed.
            cause = f"{type(error).__name__}: {error}".splitlines()[0]
            reason = f"predict[{each.name!r}] cannot take {', '.join(batch)} as planned ({cause})"
            self.notes.append(_unplanned(name, reason))
            return []
        return [Program(traced, (variables, batch), inputs=batch)]

    def _estimate_peak(self, program: Program) -> float:
        mesh = self._step.mesh
        sizes = [device_bytes(x) for x in jax.tree.leaves(program.arguments)]
        platform = mesh.devices[0].platform
        sketch = Sketch.of(program.traced, sizes, donated=0, platform=platform, devices=mesh.size)
        return sum(sizes) + sketch.temporaries


def _averaged(step: Step) -> tuple[Variables, int]:
    """Returns the variables that `ema=True` shows, and the bytes of those that are copied."""
    variables = step.state.variables
    params = trees.flatten(variables.params)
    stored: Mapping[str, Any] = step.state.ema
    means = {name: x.update(dtype=params[name].dtype) for name, x in stored.items()}
    copies = [x for name, x in means.items() if x.dtype != stored[name].dtype]
    return variables._replace(params=trees.replace(variables.params, means)), device_bytes(copies)


def _unplanned(name: str, reason: str) -> str:
    return f"evals.{name} is not planned, so it may not fit: {reason.rstrip('.')}."
