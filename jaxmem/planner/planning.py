"""Makes rows by compiling the step that training would run."""

import contextlib
import dataclasses
import functools
import logging
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from ml_collections import ConfigDict

from jaxmem import trees
from jaxmem.config.load import override, plain
from jaxmem.errors import UserError
from jaxmem.planner import costs
from jaxmem.planner.breakdown import Built, step_row
from jaxmem.planner.cache import Cache, fingerprint
from jaxmem.planner.compiled.footprint import Footprint, compile_traced
from jaxmem.planner.evaluation import EvaluatorPlan
from jaxmem.planner.row import Row
from jaxmem.planner.targets import Target, host_memory
from jaxmem.planner.traced.arithmetic import equations
from jaxmem.planner.traced.estimate import Estimate
from jaxmem.step import ignored
from jaxmem.step.builder import Step
from jaxmem.step.settings import build_trainer
from jaxmem.trainer import AXIS, Batch, Context, Variables

_log = logging.getLogger(__name__)
_PATIENCE_SECONDS = 5
_EQUATIONS_A_SECOND = 200, 800
"""What the compiler for an accelerator and the one for a CPU get through, on two cores."""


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
        count: How many compiles have been asked for, remembered ones included.
        total: How many there will be, in words, if that is known.
    """

    cache: Cache | None = dataclasses.field(default_factory=Cache)
    count: int = 0
    total: str = ""
    _estimates: dict[str, Estimate] = dataclasses.field(default_factory=dict)
    _last_step: dict[str, Step] = dataclasses.field(default_factory=dict)
    _last_word: float = dataclasses.field(default_factory=time.monotonic)
    _slowness: float = 1

    def expect(self, configs: Sequence[ConfigDict], *, only_loss: bool) -> None:
        """Sets the total for one call of `loss`, or else of `everything`, with each config."""
        self.total = str(sum(_has_loss_alone(config) + (not only_loss) for config in configs))

    def step(self, config: ConfigDict, target: Target) -> Row:
        """Returns the peak, its parts, the verdict and the time, from one compile of the step."""
        self.count += 1
        step = self._build(config, target)
        traces = [program.traced for program in step.programs().values()]
        row = self._row(traces, config, target, lambda: self._compile_step(step, target))
        row.notes += ignored.notes(step)
        if row.peak_bytes is not None:
            EvaluatorPlan(step).add_to(
                row, functools.partial(self._compile_evaluator, step, target)
            )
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

    def estimate(self, config: ConfigDict, target: Target) -> Estimate:
        """Returns a rough plan, from tracing alone."""
        key = _describe(config, target)
        if key not in self._estimates:
            if time.monotonic() - self._last_word > _PATIENCE_SECONDS:
                number = len(self._estimates) + 1
                self._say("Estimating setting %d for %s, without compiling ...", number, target)
            self._estimates[key] = Estimate.of(self._build(config, target), target.card)
        return self._estimates[key]

    def estimate_evaluators(self, config: ConfigDict, target: Target) -> int:
        """Returns roughly the most that an evaluator takes beyond the state, from tracing alone."""
        return EvaluatorPlan(self._build(config, target)).estimate

    def everything(self, config: ConfigDict, target: Target) -> Row:
        """Adds the slope and the loss's own share to `step`."""
        row = self.step(config, target)
        if row.peak_bytes is None:
            self.count += _has_loss_alone(config)
        else:
            self.add_slope(row, config, target)
            self.add_loss(row, config, target)
        return row

    def add_slope(self, row: Row, config: ConfigDict, target: Target) -> None:
        """Estimates the peak at another batch, scaled so that this one's estimate is right."""
        unit, examples = batch_unit(config), config.input.batch_size // target.count
        half = examples // 2 // unit * unit
        other = with_device_batch(config, target, half if half > unit else 2 * examples)
        with contextlib.suppress(UserError):  # The trainer may refuse that batch.
            own, rough = self.estimate(config, target), self.estimate(other, target)
            assert row.peak_bytes is not None
            if row.peak_bytes - own.resident < 2 * own.temporaries:
                peak = rough.corrected(own, row).peak
            else:  # The difference is the kernels' workspace, which does not grow.
                peak = row.peak_bytes + rough.peak - own.peak
            set_slope(row, Row(row.target, row.devices, other.input.batch_size, peak_bytes=peak))

    def add_loss(self, row: Row, config: ConfigDict, target: Target) -> None:
        """Fills in the loss's own share, where the trainer's loss can stand alone."""
        loss = self.loss(config, target)
        row.loss_bytes, row.loss_peak_bytes = loss.loss_bytes, loss.loss_peak_bytes

    def _build(self, config: ConfigDict, target: Target) -> Step:
        """Keeps the last step, so that its estimate and its compile share one trace."""
        key = _describe(config, target)
        if key not in self._last_step:
            compilable, _ = _compilable(config, target)
            self._last_step = {key: Step(compilable, target.devices())}
        return self._last_step[key]

    def _row(
        self,
        traces: Sequence[Any],
        config: ConfigDict,
        target: Target,
        compile_: Callable[[], Row],
    ) -> Row:
        """Returns the row that `compile_` makes of these programs, or made of them before."""
        key = [fingerprint(traced) for traced in traces], plain(config), str(target), target.card
        found = self.cache.get(key) if self.cache else None
        if found:
            return Row(**found)
        row = compile_()
        _, notes = _compilable(config, target)
        row.notes += notes + target.card.caveats(config.dtype)
        # Refusals for other reasons than size may be the installation's fault.
        if self.cache and (row.peak_bytes or not row.error):
            self.cache.put(key, dataclasses.asdict(row))
        return row

    def _compile_step(self, step: Step, target: Target) -> Row:
        programs = list(step.programs().values())
        results = self._compile("the step", [x.traced for x in programs], step, target)
        built = [Built(x, *result) for x, result in zip(programs, results, strict=True)]
        row = step_row(step, built, target.name, target.card.devices_per_host)
        costs.add_step(row, built, target.card, step)
        return row

    def _compile_loss(self, traced: Any, step: Step, target: Target) -> Row:
        row = Row(target.name, target.count, step.config.input.batch_size)
        [(compiled, footprint)] = self._compile("the loss", [traced], step, target)
        row.loss_bytes, row.error = footprint.temporaries, footprint.refusal
        row.notes += footprint.notes
        if target.platform == "tpu":
            row.loss_peak_bytes = footprint.compiler_peak or footprint.peak
        costs.add_to(row, traced, compiled, target.card)
        return row

    def _compile_evaluator(self, step: Step, target: Target, name: str, traced: Any) -> Footprint:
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
        self, what: str, traces: Sequence[Any], step: Step, target: Target
    ) -> list[tuple[Any, Footprint]]:
        """Says how long it may take, from the trace's length and from how the last one went."""
        usual = sum(map(equations, traces)) / _EQUATIONS_A_SECOND[target.platform == "cpu"]
        self._say(
            "Compiling %s: %s for %s, batch %s (about %.0f s) ...",
            f"{self.count} of {self.total}" if self.total else self.count,
            *(what, target, f"{step.config.input.batch_size:,}", max(1, usual * self._slowness)),
        )
        result = [compile_traced(x, step.mesh, long=what == "the step") for x in traces]
        took = time.monotonic() - self._last_word
        if took > _PATIENCE_SECONDS:
            self._slowness = took / usual
        self._say("  took %.1f s", took)
        return result

    def _say(self, *message: Any) -> None:
        _log.info(*message)
        self._last_word = time.monotonic()


def set_slope(row: Row, other: Row) -> None:
    """Splits the peak into a fixed cost and a cost per example, along the line to `other`."""
    if row.peak_bytes and other.peak_bytes and row.batch_size and other.batch_size:
        examples = row.batch_size // row.devices
        run = examples - other.batch_size // other.devices
        row.bytes_per_example = round((row.peak_bytes - other.peak_bytes) / run)
        row.fixed_bytes = row.peak_bytes - examples * row.bytes_per_example


def _describe(config: ConfigDict, target: Target) -> str:
    return repr((plain(config), str(target), target.card))


def _has_loss_alone(config: ConfigDict) -> bool:
    return build_trainer(config).couples_examples


def _compilable(config: ConfigDict, target: Target) -> tuple[ConfigDict, list[str]]:
    """Replaces cuDNN attention on a target that is no GPU, and says so."""
    if config.memory.attention != "cudnn" or target.devices()[0].platform == "gpu":
        return config, []
    note = "memory.attention=cudnn cannot train on this target, so blockwise was planned instead."
    return override(config, {"memory.attention": "blockwise"}), [note]


def _trace_loss(step: Step) -> Any:
    """Traces the trainer's loss, and its gradient for the outputs and the scalar parameters."""
    trainer, split = step.trainer, NamedSharding(step.mesh, P(AXIS))

    def inputs(batch: Batch) -> tuple[Batch, Context]:
        keys = jax.random.split(jax.random.key(0), len(jax.tree.leaves(batch)[0]))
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
    outputs = jax.eval_shape(
        step.tracer.shard_map(forward, (P(), P(AXIS)), P(AXIS)), variables, step.batches.whole
    )
    outputs = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=split), outputs
    )
    jitted = jax.jit(step.tracer.shard_map(gradient, (P(), P(AXIS), P(AXIS)), (P(AXIS), P())))
    return jitted.trace(variables, outputs, step.batches.whole)
