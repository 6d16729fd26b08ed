"""Finds the cheapest `memory.*` settings that fit: fewest FLOPs, then fewest collective bytes.

FLOPs come from tracing alone, so the candidates are ranked without compiling. A compile of a lean
setting that does not fit then rules out every setting that is no leaner.
"""

import contextlib
import itertools
from typing import Any, NamedTuple

from ml_collections import ConfigDict

from jaxmem import plugins, units
from jaxmem.config.defaults import REMATS
from jaxmem.config.load import override
from jaxmem.engine.settings import divisors
from jaxmem.planner import targets
from jaxmem.planner.planning import Planner
from jaxmem.planner.row import Row

COMPILES = 10
_STATE = ("weights", "optimizer_state", "ema_and_frozen", "gradients")


class _Setting(NamedTuple):
    microbatch: int
    remat: str
    attention: str
    sharding: str

    def keys(self) -> dict[str, Any]:
        return {f"memory.{name}": value for name, value in self._asdict().items()}

    def at_least_as_lean(self, other: "_Setting") -> bool:
        return (
            self.sharding in (other.sharding, "fsdp")
            and self.attention in (other.attention, "blockwise")
            and REMATS.index(self.remat) >= REMATS.index(other.remat)
            and (not other.microbatch or 0 < self.microbatch <= other.microbatch)
        )


class _OutOfCompiles(Exception):
    pass


def search(planner: Planner, config: ConfigDict, target: targets.Target) -> list[Row]:
    """Returns a row for each setting that was compiled. The cheapest that fits is the `answer`."""
    return _Search(planner, config, target).run()


class _Search:
    def __init__(self, planner: Planner, config: ConfigDict, target: targets.Target) -> None:
        self.planner, self.config, self.target = planner, config, target
        self.rows: dict[_Setting, Row] = {}
        self.allowance = COMPILES
        trainer = plugins.trainer_module(config.trainer).build(config)
        examples = config.input.batch_size // target.count
        self.sizes = [] if trainer.batch_statistics else divisors(examples)[:-1]
        self.attentions = ["cudnn"] if config.memory.attention == "cudnn" else ["xla", "blockwise"]
        can_shard = config.spmd != "pmap" and target.count > 1
        self.shardings = ["replicate", "optimizer", "fsdp"] if can_shard else ["replicate"]

    def variant(self, setting: _Setting) -> ConfigDict:
        return override(self.config, setting.keys())

    def compile(self, setting: _Setting) -> Row:
        if setting not in self.rows:
            if len(self.rows) >= self.allowance:
                raise _OutOfCompiles
            self.rows[setting] = self.planner.step(self.variant(setting), self.target)
            self.rows[setting].settings = setting.keys()
        return self.rows[setting]

    def run(self) -> list[Row]:
        best: _Setting | None = _Setting(0, "none", self.attentions[0], "replicate")
        assert best is not None
        if not self.compile(best).fits:
            best = self.fewest_flops()
        if best is None:
            self.explain()
        else:
            best = self.largest_microbatch(self.least_sharding(best))
            self.rows[best].answer = True
            if len(self.rows) < COMPILES:
                self.planner.add_loss(self.rows[best], self.variant(best), self.target)
        return list(self.rows.values())

    def leanest(self, microbatch: int) -> _Setting:
        return _Setting(microbatch, "full", self.attentions[-1], self.shardings[-1])

    def may_fit(self, setting: _Setting, *, infer: bool) -> bool:
        for known, row in self.rows.items():
            if not row.fits and known.at_least_as_lean(setting):
                return False
            if infer and row.fits and setting.at_least_as_lean(known):
                return True
        return bool(self.compile(setting).fits)

    def fewest_flops(self) -> _Setting | None:
        """Gives each candidate all that costs no FLOPs: most sharding, the smallest micro-batch."""
        product = itertools.product([0, *self.sizes[:1]], REMATS, self.attentions)
        candidates = [_Setting(*choice, self.shardings[-1]) for choice in product]
        flops = {c: self.planner.flops(self.variant(c), self.target) for c in candidates}
        self.allowance = COMPILES - 3  # The rest is for the sharding and the micro-batch.
        with contextlib.suppress(_OutOfCompiles):
            for candidate in sorted(candidates, key=lambda c: _rounded(flops[c])):
                lean = self.leanest(candidate.microbatch)
                guards = [lean, lean._replace(remat="dots")][: 1 + (candidate.remat != "full")]
                if candidate[:3] == (1, "none", self.attentions[0]):  # Nearly always fits.
                    guards = []
                if all(self.may_fit(guard, infer=True) for guard in guards) and self.may_fit(
                    candidate, infer=False
                ):
                    break
        self.allowance = COMPILES
        if not any(row.fits for row in self.rows.values()):
            self.compile(self.leanest(min(self.sizes, default=0)))
        fitting = [c for c in candidates if c in self.rows and self.rows[c].fits]
        return min(fitting, key=lambda setting: _rounded(flops[setting]), default=None)

    def least_sharding(self, best: _Setting) -> _Setting:
        """Tries only what the state's sizes make likely."""
        row, count = self.rows[best], self.target.count
        assert row.parts is not None
        assert row.peak_bytes is not None
        for sharding in self.shardings[:-1]:
            gathered = [
                part for part in _STATE if (sharding, part) != ("optimizer", "optimizer_state")
            ]
            # Gradients share buffers with activations, so they may add nothing.
            growth = (count - 1) * sum(row.parts[part] for part in gathered if part != "gradients")
            candidate = best._replace(sharding=sharding)
            with contextlib.suppress(_OutOfCompiles):
                if row.peak_bytes + 0.9 * growth <= row.limit and self.may_fit(
                    candidate, infer=False
                ):
                    return candidate
        return best

    def largest_microbatch(self, best: _Setting) -> _Setting:
        """A larger micro-batch costs the same FLOPs and runs faster. Memory is affine in it."""
        sizes = [size for size in self.sizes if size > best.microbatch > 0]
        points, limit = [(best.microbatch, self.rows[best].peak_bytes or 0)], self.rows[best].limit
        while sizes and len(self.rows) < COMPILES:
            size = min(sizes, key=lambda size: abs(size - 64))
            if len(points) > 1:
                (x0, y0), (x1, y1) = sorted(points)[-2:]
                likely = [x for x in sizes if y0 + (x - x0) * (y1 - y0) / (x1 - x0) <= limit]
                if not likely:
                    break
                size = likely[-1]
            row = self.compile(best._replace(microbatch=size))
            points += [(size, row.peak_bytes)] if row.peak_bytes else []
            best = best._replace(microbatch=size) if row.fits else best
            sizes = [x for x in sizes if (x > size if row.fits else x < size)]
        return best

    def explain(self) -> None:
        """Says what is too large even at the leanest, and how many devices would do."""
        setting = self.leanest(min(self.sizes, default=0))
        row, target = self.rows[setting], self.target
        if row.parts is None:
            return
        name, size = max(row.parts.items(), key=lambda part: part[1])
        row.notes.append(
            f"Nothing fits. Of the {units.memory(row.peak_bytes)} that the leanest settings need, "
            f"the largest part is {name.replace('_', ' ')}, at {units.memory(size)}."
        )
        if name == "input_batches" and self.config.prefetch_to_device:
            row.notes.append("--config.prefetch_to_device=0 keeps only one batch on the device.")
        can_shard = self.config.spmd != "pmap"
        shrinking = ["input_batches", *(_STATE if can_shard else ())]
        shrinking += [] if setting.microbatch else ["activations_and_temporaries"]
        divided = sum(row.parts[part] for part in shrinking)
        kept, batch = sum(row.parts.values()) - divided, self.config.input.batch_size
        counts = [
            n for n in targets.valid_counts(target.name) if n > target.count and batch % n == 0
        ]
        likely = [n for n in counts if kept + divided * target.count / n <= row.limit]
        if likely and target.present:
            row.notes.append(f"About {likely[0]} devices with this much memory each would do.")
            return
        more = self.variant(setting._replace(sharding="fsdp" if can_shard else "replicate"))
        for count in likely[: COMPILES - len(self.rows)]:
            if self.planner.step(more, targets.Target(target.name, count)).fits:
                row.notes.append(f"{count} devices would do: plan again for {target.name}:{count}.")
                return
        row.notes.append(
            "No number of these devices is likely to do: the model or input must shrink."
        )


def _rounded(flops: int) -> float:
    """Differences in the fifth digit, as from a loss's tiling, are no reason to choose."""
    return float(f"{flops:.4g}")
