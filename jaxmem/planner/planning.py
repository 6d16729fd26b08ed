"""Makes rows by compiling the step that training would run."""

import contextlib
import dataclasses
import functools
import inspect
import logging
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P
from jax.stages import Compiled, Traced
from ml_collections import ConfigDict

from jaxmem import trees
from jaxmem.config.load import override
from jaxmem.config.values import plain
from jaxmem.errors import UserError
from jaxmem.planner import advice, costs
from jaxmem.planner.breakdown import Built, step_row
from jaxmem.planner.cache import Cache, fingerprint
from jaxmem.planner.compiled.footprint import Footprint, compile_traced
from jaxmem.planner.evaluation import EvaluatorPlan
from jaxmem.planner.row import Row
from jaxmem.planner.targets import Target, host_memory
from jaxmem.planner.traced.arithmetic import equations
from jaxmem.planner.traced.estimate import Estimate
from jaxmem.runtime import hosts, plugins
from jaxmem.step import dtypes, ignored
from jaxmem.step.builder import Step
from jaxmem.step.settings import build_trainer
from jaxmem.step.sharding import abstract
from jaxmem.trainer import AXIS, Batch, Context, Variables

_log = logging.getLogger(__name__)
_PATIENCE_SECONDS = 5
_EQUATIONS_A_SECOND = {"cpu": 800, "gpu": 200, "tpu": 200}
"""What each compiler gets through, on two cores."""


def with_device_batch(config: ConfigDict, target: Target, examples: int) -> ConfigDict:
    """Returns the config with this many examples on each device."""
    return override(config, {"input.batch_size": examples * target.count})


def batch_unit(config: ConfigDict) -> int:
    """Returns the number that a device's batch must be a multiple of."""
    return config.memory.microbatch or 1


@dataclasses.dataclass
class Planner:
    """Plans configs for targets.

    Attributes:
        cache: The compiles of this and earlier runs, or None to remember nothing.
        sizes_evaluators: Whether to compile evaluators that are far from filling the device.
        count: How many compiles have been asked for, remembered ones included.
        total: How many there will be, in words, if that is known.
    """

    cache: Cache | None = dataclasses.field(default_factory=Cache)
    sizes_evaluators: bool = True
    count: int = 0
    total: str = ""
    _estimates: dict[str, Estimate] = dataclasses.field(default_factory=dict)
    _last_step: dict[str, Step] = dataclasses.field(default_factory=dict)
    _last_logged: float = dataclasses.field(default_factory=time.monotonic)
    _slowness: float = 1  # How many times as long as expected the last long compile took.

    def expect(self, configs: Sequence[ConfigDict], *, only_loss: bool) -> None:
        """Sets `total`, for a call of `everything` with each config, or only of `loss`."""
        losses = len([config for config in configs if _has_loss_alone(config)])
        steps = 0 if only_loss else len(configs)
        self.total = str(losses + steps)

    def step(self, config: ConfigDict, target: Target) -> Row:
        """Returns the peak, its parts, the verdict and the time, from one compile of the step."""
        self.count += 1
        step = self._build(config, target)
        traces = [program.traced for program in step.programs().values()]
        row = self._row(traces, config, target, lambda: self._compile_step(step, target))
        row.notes += ignored.notes(step)
        row.capacity_bytes = target.capacity()
        if row.peak_bytes is not None:
            compile_evaluator = functools.partial(self._compile_evaluator, step, target)
            EvaluatorPlan(step).add_to(row, compile_evaluator, self._harmless(row))
            row.decode_cores = advice.decode_cores(row, step, target.card)
        row.judge(target.capacity())
        if target.present:
            row.judge_host(host_memory(), min(target.count, target.card.devices_per_host))
        return row

    def loss(self, config: ConfigDict, target: Target) -> Row:
        """Returns the temporaries of a loss that couples examples and its gradient, alone."""
        if not _has_loss_alone(config):
            note = "This trainer's loss does not couple examples, so it has no plan alone."
            return Row(target.name, target.count, config.input.batch_size, notes=[note])
        self.count += 1
        step = self._build(config, target)
        traced = _trace_loss(step)
        row = self._row([traced], config, target, lambda: self._compile_loss(traced, step, target))
        row.capacity_bytes = target.capacity()
        return row

    def estimate(
        self, config: ConfigDict, target: Target, witness: Estimate | None = None
    ) -> Estimate:
        """Returns a rough plan, from tracing alone.

        `witness` is this process's estimate of the same run with other settings. While that and
        the trainer's file stay the same, an estimate that an earlier plan made is not traced again.
        """
        key = _describe(config, target)
        if key in self._estimates:
            return self._estimates[key]
        cache = self.cache if witness else None
        lasting_key = key, witness, _trainer_source(config)
        found = cache.get(lasting_key) if cache else None
        if found:
            estimate = Estimate(**found)
        else:
            if time.monotonic() - self._last_logged > _PATIENCE_SECONDS:
                number = len(self._estimates) + 1
                self._say("Estimating setting %d for %s, without compiling ...", number, target)
            estimate = Estimate.of(self._build(config, target), target.card)
            if cache:
                cache.put(lasting_key, estimate._asdict())
        self._estimates[key] = estimate
        return estimate

    def estimate_evaluators(self, config: ConfigDict, target: Target) -> int:
        """Returns roughly the most that an evaluator takes beyond the state, from tracing alone."""
        return EvaluatorPlan(self._build(config, target)).estimate

    def everything(self, config: ConfigDict, target: Target) -> Row:
        """Returns the row of `step`, with the cost of an example and the loss's own share."""
        row = self.step(config, target)
        if row.peak_bytes is not None:
            self.add_slope(row, config, target)
            self.add_loss(row, config, target)
        elif _has_loss_alone(config):
            self.count += 1  # That compile is skipped, but `total` has it.
        return row

    def add_slope(self, row: Row, config: ConfigDict, target: Target) -> None:
        """Fills in the fixed cost and the cost per example, from an estimate of another batch."""
        assert row.peak_bytes is not None
        unit = batch_unit(config)
        examples = config.input.batch_size // target.count
        half = examples // 2 // unit * unit
        other = with_device_batch(config, target, half if half > unit else 2 * examples)
        with contextlib.suppress(UserError):  # The trainer may refuse that batch.
            here = self.estimate(config, target)
            there = self.estimate(other, target, witness=here)
            if row.peak_bytes - here.resident < 2 * here.temporaries:
                peak = there.corrected(here, row).peak
            else:  # The difference is the kernels' workspace, which does not grow.
                peak = row.peak_bytes + there.peak - here.peak
            set_slope(row, Row(row.target, row.devices, other.input.batch_size, peak_bytes=peak))

    def add_loss(self, row: Row, config: ConfigDict, target: Target) -> None:
        """Fills in the loss's own share, where the trainer's loss can stand alone."""
        loss = self.loss(config, target)
        row.loss_bytes = loss.loss_bytes
        row.loss_peak_bytes = loss.loss_peak_bytes

    def add_dtype_advice(self, row: Row, config: ConfigDict, target: Target) -> None:
        """Notes what 16 bits would save, if the run is in float32 and that is much."""
        dtype = advice.faster_dtype(config, target.card)
        if not (dtype and row.step_seconds):
            return
        with contextlib.suppress(UserError):  # The trainer may refuse that dtype.
            here = self.estimate(config, target)
            there = self.estimate(override(config, {"dtype": dtype}), target, witness=here)
            row.notes += advice.on_dtype(dtype, there.seconds / here.seconds)

    def _harmless(self, row: Row) -> int:
        """Returns a peak up to which evaluators need no compile. All hosts get the same."""
        if self.sizes_evaluators:
            return 0
        return min(mib for (mib,) in hosts.everyone(row.limit >> 20)) << 20

    def _build(self, config: ConfigDict, target: Target) -> Step:
        """Returns the step. The last is kept, so that its estimate and compile share one trace."""
        key = _describe(config, target)
        if key not in self._last_step:
            compilable, _ = _compilable(config, target)
            self._last_step = {key: Step(compilable, target.devices(), target.pool())}
        return self._last_step[key]

    def _row(
        self,
        traces: Sequence[Traced],
        config: ConfigDict,
        target: Target,
        compile_: Callable[[], Row],
    ) -> Row:
        """Returns the row that `compile_` makes of these programs, or made of them before."""
        key = [fingerprint(traced) for traced in traces], _describe(config, target)
        found = self.cache.get(key) if self.cache else None
        if found:
            return Row(**found)
        row = compile_()
        _, notes = _compilable(config, target)
        row.dtype = dtypes.resolved(config, target.devices()[0]).dtype
        row.notes += notes + advice.on_auto(config, row) + target.card.caveats(row.dtype)
        # Refusals for other reasons than size may be the installation's fault.
        if self.cache and (row.peak_bytes or not row.error):
            self.cache.put(key, dataclasses.asdict(row))
        return row

    def _compile_step(self, step: Step, target: Target) -> Row:
        programs = list(step.programs().values())
        results = self._compile("the step", [x.traced for x in programs], step, target, long=True)
        built = [Built(x, *result) for x, result in zip(programs, results, strict=True)]
        row = step_row(step, built, target.name, target.card.devices_per_host)
        costs.add_step(row, built, target.card, step)
        return row

    def _compile_loss(self, traced: Traced, step: Step, target: Target) -> Row:
        row = Row(target.name, target.count, step.config.input.batch_size)
        [(compiled, footprint)] = self._compile("the loss", [traced], step, target, long=False)
        row.loss_bytes = footprint.temporaries
        row.error = footprint.refusal
        row.notes += footprint.notes
        if target.platform == "tpu":
            row.loss_peak_bytes = footprint.compiler_peak or footprint.peak
        costs.add_to(row, traced, compiled, target.card)
        return row

    def _compile_evaluator(
        self, step: Step, target: Target, name: str, traced: Traced
    ) -> Footprint:
        """Rows that differ in what evaluators do not see, such as the batch, share this compile."""
        key = fingerprint(traced), str(target), target.card
        found = self.cache.get(key) if self.cache else None
        if found:
            return Footprint(found["peak"], refusal=found["refusal"])
        self._say("Compiling evals.%s for %s ...", name, target)
        _, footprint = compile_traced(traced, step.mesh, long=True)
        if self.cache and footprint.peak is not None:
            self.cache.put(key, {"peak": footprint.peak, "refusal": footprint.refusal})
        return footprint

    def _compile(
        self, what: str, traces: Sequence[Traced], step: Step, target: Target, *, long: bool
    ) -> list[tuple[Compiled | None, Footprint]]:
        """Compiles each trace, and first logs how long that may take."""
        usual_seconds = sum(map(equations, traces)) / _EQUATIONS_A_SECOND[target.platform]
        progress = f"{self.count} of {self.total}" if self.total else str(self.count)
        self._say(
            "Compiling %s: %s for %s, batch %s (about %.0f s) ...",
            progress,
            what,
            target,
            f"{step.config.input.batch_size:,}",
            max(1, usual_seconds * self._slowness),
        )
        results = [compile_traced(traced, step.mesh, long=long) for traced in traces]
        took = time.monotonic() - self._last_logged
        if took > _PATIENCE_SECONDS:
            self._slowness = took / usual_seconds
        self._say("  took %.1f s", took)
        return results

    def _say(self, message: str, *values: object) -> None:
        _log.info(message, *values)
        self._last_logged = time.monotonic()


def set_slope(row: Row, other: Row) -> None:
    """Splits the peak into a fixed cost and a cost per example, along the line to `other`."""
    if row.peak_bytes and other.peak_bytes and row.batch_size and other.batch_size:
        examples = row.batch_size // row.devices
        more_examples = examples - other.batch_size // other.devices
        row.bytes_per_example = round((row.peak_bytes - other.peak_bytes) / more_examples)
        row.fixed_bytes = row.peak_bytes - examples * row.bytes_per_example


def _describe(config: ConfigDict, target: Target) -> str:
    return repr((plain(config), str(target), target.card, target.pool()))


def _trainer_source(config: ConfigDict) -> bytes:
    return Path(inspect.getfile(plugins.trainer_module(config.trainer))).read_bytes()


def _has_loss_alone(config: ConfigDict) -> bool:
    return build_trainer(config).couples_examples


def _compilable(config: ConfigDict, target: Target) -> tuple[ConfigDict, list[str]]:
    """Returns the config, with cuDNN attention replaced if the target is no GPU, and any note."""
    if config.memory.attention != "cudnn" or target.devices()[0].platform == "gpu":
        return config, []
    note = "memory.attention=cudnn cannot train on this target, so blockwise was planned instead."
    return override(config, {"memory.attention": "blockwise"}), [note]


def _trace_loss(step: Step) -> Traced:
    """Traces the trainer's loss, and its gradient for the outputs and the scalar parameters."""
    trainer = step.trainer

    def inputs(batch: Batch) -> tuple[Batch, Context]:
        examples = len(jax.tree.leaves(batch)[0])
        keys = jax.random.split(jax.random.key(0), examples)
        return step.pipeline.device(batch), Context(keys, AXIS)

    def forward(variables: Variables, batch: Batch) -> Any:
        return trainer.forward(variables, *inputs(batch))

    def gradient(variables: Variables, outputs: Any, batch: Batch) -> Any:
        def objective(outputs: Any, scalars: Any) -> Any:
            whole = variables._replace(params=trees.replace(variables.params, scalars))
            loss = trainer.loss(whole, outputs, *inputs(batch))
            return loss.value.total, loss

        scalars = {k: x for k, x in trees.flatten(variables.params).items() if x.size == 1}
        (by_output, by_scalar), loss = jax.grad(objective, (0, 1), has_aux=True)(outputs, scalars)
        return by_output, jax.lax.psum(jax.tree.map(jnp.float32, (by_scalar, loss)), AXIS)

    variables = step.state.variables
    batch = step.batches.whole
    mapped_forward = step.tracer.shard_map(forward, (P(), P(AXIS)), P(AXIS))
    shapes = jax.eval_shape(mapped_forward, variables, batch)
    outputs = jax.tree.map(lambda x: abstract(step.mesh, x.shape, x.dtype, P(AXIS)), shapes)
    mapped_gradient = step.tracer.shard_map(gradient, (P(), P(AXIS), P(AXIS)), (P(AXIS), P()))
    return jax.jit(mapped_gradient).trace(variables, outputs, batch)
