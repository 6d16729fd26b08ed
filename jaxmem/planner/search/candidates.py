"""The settings that a search may choose among, and the best guess of what each one costs.

There are too many to trace them all. So the micro-batch is found along a line, the loss's levers
are tried one at a time, what offloading inputs or the optimizer would do is worked out from a trace
without it, and only the other levers are tried in every combination.
"""

import itertools
import math
from collections.abc import Collection, Iterator
from typing import Any

from ml_collections import ConfigDict

from jaxmem import trees
from jaxmem.config.defaults import trainer_levers
from jaxmem.config.keys import Situation
from jaxmem.config.load import override, plain
from jaxmem.errors import UserError
from jaxmem.planner.planning import Planner
from jaxmem.planner.row import Row
from jaxmem.planner.targets import Target
from jaxmem.planner.traced.estimate import Estimate
from jaxmem.step.settings import build_trainer

MICROBATCH, OFFLOAD, _REMAT = "memory.microbatch", "memory.offload", "memory.remat"
_WORTHWHILE = 0.007
"""The share of a step that a lever must save, to leave its plainest value for speed alone."""
_HOPELESS = 1.15
"""A setting that takes this many times as long as the best is not worth making fit."""


class Setting(dict[str, Any]):
    """A value for each lever that is searched."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(tuple(self.values()))

    def but(self, key: str, value: Any) -> "Setting":
        return Setting(self | {key: value})

    @property
    def offloaded(self) -> set[str]:
        return {*self[OFFLOAD].split("+")} - {"none"}

    @property
    def traced(self) -> "Setting":
        """The setting from whose trace this one is estimated."""
        return self.but(OFFLOAD, "activations" if "activations" in self.offloaded else "none")


def ladders(config: ConfigDict, target: Target) -> dict[str, list[Any]]:
    """Returns the values that a search may give each lever, the plainest first."""
    run = Situation(config, target.count, target.platform, build_trainer(config).batch_statistics)
    declared = trainer_levers(config.trainer)
    rungs = {key: list(x.ladder(run)) for key, x in declared.items() if x.ladder and x.resumable}
    return {key: values for key, values in rungs.items() if values}


class Candidates:
    """Traces settings as they become promising. After `effort` equations, it begins no new kind.

    Attributes:
        own: The config's setting.
        limit: The largest peak that fits.
        rows: The settings that have been compiled. Whoever compiles one adds it.
    """

    def __init__(
        self,
        planner: Planner,
        config: ConfigDict,
        target: Target,
        held: Collection[str],
        effort: int,
    ) -> None:
        self.planner, self.config, self.target, self._effort = planner, config, target, effort
        values = trees.flatten(plain(config), ".")
        self.ladders = ladders(config, target)
        self.ladders |= {key: [values[key]] for key in held if key in self.ladders}
        self.own = Setting({key: values[key] for key in self.ladders})
        self.limit = Row(target.name, target.count, capacity_bytes=target.capacity()).limit
        self.rows: dict[Setting, Row] = {}
        self._traces: dict[Setting, Estimate] = {}
        self._estimates: dict[Setting, Estimate] = {}
        self._evaluators: dict[Setting, int] = {}
        self._invalid: dict[Setting, UserError] = {}

    def variant(self, setting: Setting) -> ConfigDict:
        return override(self.config, setting)

    def guess(self, setting: Setting) -> Estimate:
        """Returns its estimate, corrected by the most similar row: exact, if that is its own.

        Evaluators seldom need more than the step, so they count only once one has not fitted.
        """
        estimate = self._estimate(setting)
        sized = [other for other, row in self.rows.items() if row.peak_bytes]
        if not sized:
            return estimate
        nearest = min(sized, key=lambda other: self._distance(setting, other))
        like, row = self._estimate(nearest), self.rows[nearest]
        guess = estimate.corrected(like, row)
        if not row.eval_bytes or not any(x.evaluators_overflow for x in self.rows.values()):
            return guess
        growth = self._evaluators_estimate(setting) / self._evaluators_estimate(nearest)
        evaluators = growth * (row.eval_bytes - like.resident)
        return guess._replace(temporaries=max(guess.temporaries, evaluators))

    def _distance(self, setting: Setting, other: Setting) -> tuple[int, float]:
        unlike = sum(x != other[key] for key, x in setting.items() if key != MICROBATCH)
        sizes = self._examples(setting), self._examples(other)
        return unlike, max(sizes) / min(sizes)

    def _evaluators_estimate(self, setting: Setting) -> int:
        traced = setting.traced
        if traced not in self._evaluators:
            size = self.planner.estimate_evaluators(self.variant(traced), self.target)
            self._evaluators[traced] = max(size, 1)
        return self._evaluators[traced]

    def cost(self, setting: Setting) -> float:
        """Returns its seconds, and a little more for each lever that it pulls."""
        pulled = sum(setting[k] != rungs[0] for k, rungs in self.ladders.items() if k != OFFLOAD)
        pulled += 2 * len(setting.offloaded)  # Each part also takes the host's memory.
        return self.guess(setting).seconds * (1 + _WORTHWHILE * pulled)

    def fits(self, setting: Setting, caution: float = 1) -> bool:
        """Whether it does, or is guessed to with `caution` times its temporaries."""
        if setting in self.rows:
            return bool(self.rows[setting].fits)
        guess = self.guess(setting)
        return guess.resident + caution * guess.temporaries <= self.limit

    def fitting(self, caution: float = 1) -> list[Setting]:
        """Returns the settings that are not compiled and are guessed to fit, the best first."""
        to_beat = math.inf
        for tried, setting in enumerate(self._promising(caution)):
            begun = setting.traced.but(MICROBATCH, self.ladders[MICROBATCH][0]) in self._traces
            spent = sum(x.equations for x in self._traces.values())
            if tried < 2 + (to_beat == math.inf) or begun or spent < self._effort:
                for variant in self._sharing_traces(setting):
                    to_beat = self._find_microbatch(variant, caution, to_beat)
        # A lever that this model ignores gives the same program again.
        seen = {self._estimate(x) for x, row in self.rows.items() if row.peak_bytes}
        found = []
        for setting in sorted(self._estimates, key=self.cost):
            is_new = setting not in self.rows and self._estimates[setting] not in seen
            if is_new and self.fits(setting, caution):
                seen.add(self._estimates[setting])
                found.append(setting)
        return found

    def leanest(self) -> Setting:
        """Returns the smallest of the settings tried, unless the compiler has refused it."""
        if not self._estimates:
            raise next(iter(self._invalid.values()))
        return min(self._estimates, key=lambda x: (self._is_refused(x), self.guess(x).peak))

    def _estimate(self, setting: Setting) -> Estimate:
        if setting not in self._estimates:
            if (traced := setting.traced) not in self._traces:
                self._traces[traced] = self.planner.estimate(self.variant(traced), self.target)
            passes = self.config.input.batch_size // self.target.count // self._examples(setting)
            self._estimates[setting] = self._traces[traced].offloading(
                setting.offloaded, passes, self.config.prefetch_to_device
            )
        return self._estimates[setting]

    def _is_usable(self, setting: Setting) -> bool:
        """Traces it. A lever's check or the trainer may refuse a combination of values."""
        if setting not in self._invalid:
            try:
                self._estimate(setting)
            except UserError as error:
                self._invalid[setting] = error
        return setting not in self._invalid and not self._is_refused(setting)

    def _is_refused(self, setting: Setting) -> bool:
        return setting in self.rows and self.rows[setting].fits is None

    def _examples(self, setting: Setting) -> int:
        return setting[MICROBATCH] or self.config.input.batch_size // self.target.count

    def _promising(self, caution: float) -> Iterator[Setting]:
        """Yields the config's own setting, the leanest, its other variants, then the best's."""
        loss = [{key: x} for key in self.ladders if key[:5] == "loss." for x in self.ladders[key]]
        apart = MICROBATCH, OFFLOAD
        model = {k: x for k, x in self.ladders.items() if k not in apart and k[:5] != "loss."}
        every = [dict(zip(model, x, strict=True)) for x in itertools.product(*model.values())]
        # Offloading activations implies the last remat.
        leaner = [x | {OFFLOAD: "activations"} for x in every if x[_REMAT] == every[-1][_REMAT]]
        every = [x | {OFFLOAD: self.ladders[OFFLOAD][0]} for x in every]
        own = {k: x if x in self.ladders[k] else self.ladders[k][0] for k, x in self.own.items()}
        yield Setting(own | {OFFLOAD: self.ladders[OFFLOAD][0]})
        yield Setting(own | every[-1])
        if not self._best(caution):
            yield Setting(own | leaner[-1])
        yield from (Setting(own | change) for change in every)
        for changes in loss, every, leaner, loss:
            start = self._best(caution) or self.leanest()
            if changes is not leaner or start[MICROBATCH] or start.offloaded:
                yield from (Setting(start | change) for change in changes)

    def _best(self, caution: float) -> Setting | None:
        fitting = (x for x in self._estimates if self.fits(x, caution))
        return min(fitting, key=self.cost, default=None)

    def _sharing_traces(self, setting: Setting) -> list[Setting]:
        """Returns it with each choice of offloading inputs and the optimizer."""
        variants = (setting.but(OFFLOAD, value) for value in self.ladders[OFFLOAD])
        return [x for x in variants if x.traced == setting.traced]

    def _find_microbatch(self, setting: Setting, caution: float, to_beat: float) -> float:
        """Traces micro-batches until it has the largest that fits, since smaller ones are slower.

        Returns its cost or `to_beat`, whichever is lower.
        """
        sizes = [setting.but(MICROBATCH, size) for size in self.ladders[MICROBATCH]]
        too_large: list[Setting] = []
        fitting: list[Setting] = []
        while sizes:
            size = next((x for x in sizes if x.traced in self._traces), None)
            size = size or self._likely(sizes, [*fitting[-1:], *too_large[-2:]], caution)
            if size is None:
                break
            place = sizes.index(size)
            if not self._is_usable(size):
                del sizes[place]
            elif self.fits(size, caution):
                fitting, sizes = [size], sizes[:place]
                to_beat = min(to_beat, self.cost(size))
            elif self.cost(size) > _HOPELESS * to_beat:
                break
            else:
                too_large, sizes = [*too_large, size], sizes[place + 1 :]
        return to_beat

    def _likely(self, sizes: list[Setting], known: list[Setting], caution: float) -> Setting | None:
        """Returns the largest that may fit, along a line through the nearest that are known."""
        if not known:
            return sizes[0]
        guess = self.guess(known[0])
        points = sorted((self._examples(x), self.guess(x).temporaries) for x in known)[:2]
        (x0, y0), (x1, y1) = [(0, min(guess.gradients, guess.temporaries / 2)), *points][-2:]
        room = (self.limit - guess.resident) / caution
        for size in sizes:  # Memory is convex in the micro-batch, so the line may be too high.
            if 0.9 * (y0 + (self._examples(size) - x0) * (y1 - y0) / (x1 - x0)) <= room:
                return size
        return None if self.fits(known[0], caution) else sizes[-1]
