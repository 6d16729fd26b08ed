"""The settings that a search may choose among, and the best guess of what each one costs.

There are too many to trace them all. So the micro-batch is found along a line, the loss's levers
are tried one at a time, what offloading inputs or the optimizer would do is worked out from a trace
without it, and the other levers are tried in every combination that is not foreseen to be slow.
"""

import itertools
import math
from collections.abc import Callable, Collection, Iterator
from typing import Any

from ml_collections import ConfigDict

from jaxmem import trees
from jaxmem.config.defaults import trainer_levers
from jaxmem.config.keys import Situation
from jaxmem.config.load import override
from jaxmem.config.values import plain
from jaxmem.errors import UserError
from jaxmem.planner.planning import Planner
from jaxmem.planner.row import Row
from jaxmem.planner.targets import Target
from jaxmem.planner.traced.estimate import Estimate
from jaxmem.step.settings import build_trainer

MICROBATCH = "memory.microbatch"
OFFLOAD = "memory.offload"
_REMAT = "memory.remat"
_WORTHWHILE = 0.007
"""The share of a step that a lever must save, to leave its plainest value for speed alone."""
_HOPELESS = 1.15
"""A setting that takes this many times as long as the best is not worth making fit."""
_INTERPLAY = 0.03
"""The share of a step by which two levers together may do better than their sum."""


class Setting(dict[str, Any]):
    """A value for each lever that is searched."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(tuple(self.values()))

    def but(self, key: str, value: Any) -> "Setting":
        """Returns a copy in which one lever has another value."""
        return Setting(self | {key: value})

    @property
    def offloaded(self) -> set[str]:
        """The parts that it keeps on the host."""
        return set(self[OFFLOAD].split("+")) - {"none"}

    @property
    def traced(self) -> "Setting":
        """The setting from whose trace this one is estimated."""
        return self.but(OFFLOAD, "activations" if "activations" in self.offloaded else "none")


def is_loss_lever(key: str) -> bool:
    return key.startswith("loss.")


def ladders(config: ConfigDict, target: Target) -> dict[str, list[Any]]:
    """Returns each lever's ladder: the values that a search may give it, the plainest first."""
    run = Situation(config, target.count, target.platform, build_trainer(config).batch_statistics)
    found = {}
    for key, lever in trainer_levers(config.trainer).items():
        if lever.ladder and lever.resumable:
            found[key] = list(lever.ladder(run))
    return {key: values for key, values in found.items() if values}


class Candidates:
    """The settings of one config on one target. Each is traced when it first looks promising.

    Args:
        planner: Makes the estimates.
        config: The run.
        target: Its devices.
        held: The levers that keep the config's values.
        effort: Once this many equations are traced, no new combination of levers is begun.

    Attributes:
        ladders: The values that each lever may take.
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
        self.planner = planner
        self.config = config
        self.target = target
        self._effort = effort
        self._device_batch = config.input.batch_size // target.count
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
        """Returns the config with this setting."""
        return override(self.config, setting)

    def changes(self, setting: Setting) -> dict[str, Any]:
        """Returns its values that differ from the config's."""
        return {key: value for key, value in setting.items() if value != self.own[key]}

    def guess(self, setting: Setting) -> Estimate:
        """Returns its estimate, corrected by the most similar row: exact, if that is its own.

        Evaluators seldom need more than the step, so they count only once one has not fitted.
        """
        estimate = self._estimate(setting)
        sized = [other for other, row in self.rows.items() if row.peak_bytes]
        if not sized:
            return estimate
        nearest = min(sized, key=lambda other: self._distance(setting, other))
        its_estimate = self._estimate(nearest)
        its_row = self.rows[nearest]
        guess = estimate.corrected(its_estimate, its_row)
        if not its_row.eval_bytes or not any(x.evaluators_overflow for x in self.rows.values()):
            return guess
        growth = self._evaluators_estimate(setting) / self._evaluators_estimate(nearest)
        evaluators = growth * (its_row.eval_bytes - its_estimate.resident)
        return guess._replace(temporaries=max(guess.temporaries, evaluators))

    def _distance(self, setting: Setting, other: Setting) -> tuple[int, float]:
        """Returns in how many other levers they differ, and the ratio of their micro-batches."""
        unlike = [key for key in setting if key != MICROBATCH and setting[key] != other[key]]
        sizes = self._examples(setting), self._examples(other)
        return len(unlike), max(sizes) / min(sizes)

    def _evaluators_estimate(self, setting: Setting) -> int:
        traced = setting.traced
        if traced not in self._evaluators:
            size = self.planner.estimate_evaluators(self.variant(traced), self.target)
            self._evaluators[traced] = max(size, 1)
        return self._evaluators[traced]

    def cost(self, setting: Setting) -> float:
        """Returns its seconds, and a little more for each lever that leaves its plainest value."""
        pulled = [
            key for key in self.ladders if key != OFFLOAD and setting[key] != self._plainest(key)
        ]
        # An offloaded part counts twice, as it also takes the host's memory.
        penalties = len(pulled) + 2 * len(setting.offloaded)
        return self.guess(setting).seconds * (1 + _WORTHWHILE * penalties)

    def fits(self, setting: Setting, caution: float = 1) -> bool:
        """Whether it does, or is guessed to with `caution` times its temporaries."""
        if setting in self.rows:
            return bool(self.rows[setting].fits)
        guess = self.guess(setting)
        return guess.resident + caution * guess.temporaries <= self.limit

    def fitting(self, caution: float = 1) -> list[Setting]:
        """Returns the settings that are not compiled and are guessed to fit, the best first."""
        self.explore(caution)
        # A lever that this model ignores gives the same program again.
        seen = {self._estimate(x) for x, row in self.rows.items() if row.peak_bytes}
        found = []
        for setting in sorted(self._estimates, key=self.cost):
            is_new = setting not in self.rows and self._estimates[setting] not in seen
            if is_new and self.fits(setting, caution):
                seen.add(self._estimates[setting])
                found.append(setting)
        return found

    def best(self, caution: float) -> Setting | None:
        """Returns the fastest of the settings tried that fits, or is guessed to."""
        fitting = (x for x in self._estimates if self.fits(x, caution))
        return min(fitting, key=self.cost, default=None)

    def leanest(self) -> Setting:
        """Returns the smallest of the settings tried, unless the compiler has refused it."""
        if not self._estimates:
            raise next(iter(self._invalid.values()))
        return min(self._estimates, key=lambda x: (self._is_refused(x), self.guess(x).peak))

    def explore(self, caution: float, after_each: Callable[[], None] = lambda: None) -> None:
        """Estimates the promising settings, each at its best micro-batch, while effort is left."""
        best_cost = math.inf
        for tried, setting in enumerate(self._promising(caution)):
            # The first two are always tried, and a third if neither fits.
            is_required = tried < (3 if best_cost == math.inf else 2)
            is_begun = setting.traced.but(MICROBATCH, self._plainest(MICROBATCH)) in self._traces
            spent = sum(x.equations for x in self._traces.values())
            is_optional = not (is_required or is_begun)
            if is_optional and (spent >= self._effort or self._foreseen(setting) > best_cost):
                continue
            for variant in self._sharing_traces(setting):
                best_cost = self._find_microbatch(variant, caution, best_cost)
            after_each()

    def _foreseen(self, setting: Setting) -> float:
        """Returns the least seconds that it may take, without tracing it, or 0 if nothing tells.

        It starts from a traced setting that differs in one lever, and adds what the same change of
        that lever did to another traced setting.
        """
        wanted = setting.traced.but(MICROBATCH, self._plainest(MICROBATCH))
        forecasts = []
        for near in self._traces:
            unlike = [key for key in wanted if wanted[key] != near[key]]
            if len(unlike) != 1:
                continue
            [key] = unlike
            for before in self._traces:
                after = before.but(key, wanted[key])
                is_alike = before[key] == near[key] and before[MICROBATCH] == near[MICROBATCH]
                if is_alike and after in self._traces:
                    change = self.guess(after).seconds - self.guess(before).seconds
                    forecasts.append(self.guess(near).seconds + change)
        return min(forecasts, default=0) * (1 - _INTERPLAY)

    def _plainest(self, key: str) -> Any:
        return self.ladders[key][0]

    def _estimate(self, setting: Setting) -> Estimate:
        if setting not in self._estimates:
            traced = setting.traced
            if traced not in self._traces:
                first = next(iter(self._traces.values()), None)
                self._traces[traced] = self.planner.estimate(
                    self.variant(traced), self.target, witness=first
                )
            passes = self._device_batch // self._examples(setting)
            self._estimates[setting] = self._traces[traced].offloading(
                setting.offloaded, passes, self.config.prefetch_to_device
            )
        return self._estimates[setting]

    def _is_usable(self, setting: Setting) -> bool:
        """Traces it, and returns whether the levers' checks, the trainer and XLA all accept it."""
        if setting not in self._invalid:
            try:
                self._estimate(setting)
            except UserError as error:
                self._invalid[setting] = error
        return setting not in self._invalid and not self._is_refused(setting)

    def _is_refused(self, setting: Setting) -> bool:
        return setting in self.rows and self.rows[setting].fits is None

    def _examples(self, setting: Setting) -> int:
        """Returns how many a device works on at once."""
        return setting[MICROBATCH] or self._device_batch

    def _promising(self, caution: float) -> Iterator[Setting]:
        """Yields the settings to try. The later ones vary whichever is the best by then."""
        combinations = self._model_combinations()
        usual_offload = {OFFLOAD: self._plainest(OFFLOAD)}
        model_changes = [x | usual_offload for x in combinations]
        # Offloading activations implies the last remat.
        last_remat = self.ladders[_REMAT][-1]
        offloading_changes = [
            x | {OFFLOAD: "activations"} for x in combinations if x[_REMAT] == last_remat
        ]
        loss_changes = [
            {key: value}
            for key in filter(is_loss_lever, self.ladders)
            for value in self.ladders[key]
        ]
        own = {
            key: value if value in self.ladders[key] else self._plainest(key)
            for key, value in self.own.items()
        }

        # The config's own setting, the leanest, and then all between.
        yield Setting(own | usual_offload)
        yield Setting(own | model_changes[-1])
        if not self.best(caution):
            yield Setting(own | offloading_changes[-1])
        yield from _changed(own, model_changes)

        yield from _changed(self._leader(caution), loss_changes)
        yield from _changed(self._leader(caution), model_changes)
        leader = self._leader(caution)
        if leader[MICROBATCH] or leader.offloaded:  # Otherwise memory is not what slows it.
            yield from _changed(leader, offloading_changes)
        yield from _changed(self._leader(caution), loss_changes)

    def _model_combinations(self) -> list[dict[str, Any]]:
        """Returns every combination of the levers that are not searched alone, the leanest last."""
        keys = [
            key
            for key in self.ladders
            if key not in (MICROBATCH, OFFLOAD) and not is_loss_lever(key)
        ]
        products = itertools.product(*(self.ladders[key] for key in keys))
        combinations = [dict(zip(keys, values, strict=True)) for values in products]

        def others_pulled(values: dict[str, Any]) -> int:  # Remat alone is most often enough.
            return len([x for x in keys if x != _REMAT and values[x] != self._plainest(x)])

        return sorted(combinations, key=others_pulled)

    def _leader(self, caution: float) -> Setting:
        return self.best(caution) or self.leanest()

    def _sharing_traces(self, setting: Setting) -> list[Setting]:
        """Returns it with each choice of offloading inputs and the optimizer."""
        variants = (setting.but(OFFLOAD, value) for value in self.ladders[OFFLOAD])
        return [x for x in variants if x.traced == setting.traced]

    def _find_microbatch(self, setting: Setting, caution: float, to_beat: float) -> float:
        """Traces micro-batches until it has the largest that fits, since smaller ones are slower.

        Returns its cost or `to_beat`, whichever is lower.
        """
        sizes = [setting.but(MICROBATCH, size) for size in self.ladders[MICROBATCH]]  # Falling.
        too_large: list[Setting] = []
        fitting: list[Setting] = []
        while sizes:
            size = next((x for x in sizes if x.traced in self._traces), None)
            if size is None:
                size = self._likely(sizes, fitting[-1:] + too_large[-2:], caution)
            if size is None:
                break
            place = sizes.index(size)
            if not self._is_usable(size):
                del sizes[place]
            elif self.fits(size, caution):
                fitting.append(size)
                sizes = sizes[:place]
                to_beat = min(to_beat, self.cost(size))
            elif self.cost(size) > _HOPELESS * to_beat:
                break
            else:
                too_large.append(size)
                sizes = sizes[place + 1 :]
        return to_beat

    def _likely(self, sizes: list[Setting], known: list[Setting], caution: float) -> Setting | None:
        """Returns the largest that may fit, along a line through the nearest that are known."""
        if not known:
            return sizes[0]
        guess = self.guess(known[0])
        points = sorted((self._examples(x), self.guess(x).temporaries) for x in known)
        if len(points) == 1:  # With no examples, about the gradients would remain.
            points.insert(0, (0, min(guess.gradients, guess.temporaries / 2)))
        (x0, y0), (x1, y1) = points[:2]
        room = (self.limit - guess.resident) / caution
        for size in sizes:
            on_line = y0 + (self._examples(size) - x0) * (y1 - y0) / (x1 - x0)
            # Memory is convex in the micro-batch, so the line may be too high.
            if 0.9 * on_line <= room:
                return size
        return None if self.fits(known[0], caution) else sizes[-1]


def _changed(start: dict[str, Any], changes: list[dict[str, Any]]) -> list[Setting]:
    return [Setting(start | change) for change in changes]
