"""Guesses from a trace what the compiler will make of it: which kernels, and how much memory.

The guess fuses as XLA does. Elementwise results are not stored, but worked out inside whichever
matmul's operand, reduction or loop needs them. A stored array lives until its last reader.
"""

import collections
import dataclasses
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import jax
from jax.extend.core import Literal, jaxprs_in_params

from jaxmem.planner.cards import DTYPES
from jaxmem.planner.traced import arithmetic
from jaxmem.runtime.compiling import is_fused_attention

_VIEWS = {"reshape", "squeeze", "transpose", "copy", "stop_gradient", "name", "sharding_constraint"}
_VIEWS |= {"freeze"}  # Of a reference, to which gradients were added in place.
_SLICES = {"slice", "dynamic_slice", "gather", "split", "unstack"}
_PRODUCTS = {"dot_general", "conv_general_dilated"}
_REDUCTIONS = ("reduce_", "arg", "cum", "scatter", "select_and", "sort", "top_k")
_COLLECTIVES = {
    **dict.fromkeys(["psum", "pmax", "pmin"], "all-reduce"),
    "all_gather": "all-gather",
    "reduce_scatter": "reduce-scatter",
    "ppermute": "collective-permute",
    "all_to_all": "all-to-all",
}


@dataclasses.dataclass(eq=False)
class _Array:
    """A device's share of a value. Until it is stored, `reads` has the bytes it takes of others."""

    size: float
    reads: "dict[_Array, float] | None" = None
    is_argument: bool = False


class Sketch:
    """One pass through a program, or through the body of one of its loops.

    Attributes:
        kernels: How often each is launched, by its bytes moved, its FLOPs and their dtype.
        collectives: How often each kind runs, by the bytes of its operands.
        transferred: The bytes that go to the host's memory or come from it.
    """

    def __init__(self, platform: str, devices: int) -> None:
        self.kernels = collections.Counter[tuple[float, int, str]]()
        self.collectives = collections.Counter[tuple[str, float]]()
        self.transferred = 0.0
        self._platform, self._devices, self._now = platform, devices, 0
        self._born: dict[_Array, int] = {}
        self._last_read: dict[_Array, int] = {}

    @classmethod
    def of(
        cls, traced: Any, arguments: Sequence[int], donated: int, platform: str, devices: int
    ) -> "Sketch":
        """Takes a device's bytes of the leading arguments. Results replace the first `donated`."""
        self, jaxpr = cls(platform, devices), arithmetic.live(traced)
        sizes = *arguments, *map(_bytes, jaxpr.invars[len(arguments) :])
        given = [_Array(size, is_argument=True) for size in sizes]
        results = self._run(jaxpr, given)
        for old, new in zip(given[:donated], results, strict=False):
            if new is not old:
                self._launch([new], new.size)
            if new.size < old.size:
                self.collectives["all-gather", new.size] += 1
        return self

    @property
    def temporaries(self) -> float:
        """The most bytes that are stored at once, besides the arguments."""
        changes = [0.0] * (self._now + 3)
        for array, born in self._born.items():
            changes[born] += array.size
            changes[self._last_read.get(array, born) + 1] -= array.size
        return max(itertools.accumulate(changes))

    def _read(self, arrays: Iterable[_Array]) -> float:
        reads = _reads(arrays)
        self._now += 1
        self._last_read |= dict.fromkeys(reads, self._now)
        return sum(reads.values())

    def _launch(
        self, arrays: Iterable[_Array], written: float, flops: int = 0, dtype: str = "float32"
    ) -> None:
        moved = self._read(arrays) + written
        self.kernels[moved, flops, dtype if dtype in DTYPES else "float32"] += 1

    def _allocate(self, sizes: Iterable[float], delay: int = 0) -> list[_Array]:
        arrays = [_Array(size) for size in sizes]
        self._born |= dict.fromkeys(arrays, self._now + delay)
        return arrays

    def _store(self, *arrays: _Array) -> None:
        for array in arrays:
            if array.reads is not None:
                self._launch([array], array.size)
                array.reads, self._born[array] = None, self._now

    def _run(self, jaxpr: Any, arguments: Sequence[_Array]) -> list[_Array]:
        jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
        known = dict(zip(jaxpr.invars, arguments, strict=True))
        users = collections.Counter(id(x) for equation in jaxpr.eqns for x in equation.invars)

        def find(variables: Sequence[Any]) -> list[_Array]:
            return [
                _Array(_bytes(x), {}) if isinstance(x, Literal) or x not in known else known[x]
                for x in variables
            ]

        for equation in jaxpr.eqns:
            results = self._apply(equation, find(equation.invars))
            known.update(zip(equation.outvars, results, strict=True))
            for variable, array in zip(equation.outvars, results, strict=True):
                if users[id(variable)] > 1 and _dear_to_repeat(array):
                    self._store(array)
        return find(jaxpr.outvars)

    def _apply(self, equation: Any, operands: list[_Array]) -> list[_Array]:
        name, params = equation.primitive.name, equation.params
        adds_axis = name == "broadcast_in_dim" and _bytes(equation.outvars[0]) == operands[0].size
        if name in _VIEWS or adds_axis or (name in _COLLECTIVES and self._devices == 1):
            return operands[: len(equation.outvars)]
        if name in ("optimization_barrier", "new_ref"):
            self._store(*operands)
            return operands
        if name == "addupdate":
            self._launch(operands, operands[0].size)
            return []
        if name == "device_put" and any(map(_on_host, [*equation.invars, *equation.outvars])):
            self._store(*operands)
            self._read(operands)
            self.transferred += sum(map(_bytes, [*equation.invars, *equation.outvars]))
            return self._allocate(map(_bytes, equation.outvars))
        if name == "scan":
            return self._scan(equation, operands)
        if name == "cond":  # `lax.platform_dependent` has its default last.
            platforms = params.get("branches_platforms") or ()
            own = (i for i, names in enumerate(platforms) if self._platform in (names or ()))
            return self._run(params["branches"][next(own, -1)], operands[1:])
        if name == "while":  # Its length is unknown, so it counts once.
            return self._run(params["body_jaxpr"], operands[params["cond_nconsts"] :])
        for called in jaxprs_in_params(params):
            signature = len(called.invars), len(called.outvars)
            if signature == (len(operands), len(equation.outvars)):
                return self._run(called, operands)
        if name == "dynamic_update_slice":
            self._store(operands[0])
            self._launch(operands[1:], operands[1].size)
            return operands[:1]

        sizes = [_share(x, equation.invars, operands) for x in equation.outvars]
        if name in _COLLECTIVES:
            self._store(*operands)
            self.collectives[_COLLECTIVES[name], self._read(operands)] += 1
        elif name in _PRODUCTS or is_fused_attention(equation.primitive, params):
            self._store(*operands)
            dtype = equation.invars[0].aval.dtype.name
            self._launch(operands, sum(sizes), arithmetic.equation_flops(equation), dtype)
        elif name.startswith(_REDUCTIONS) and name != "reduce_precision":
            self._launch(operands, sum(sizes))
        elif name in _SLICES:
            reads = _reads(operands).items()
            return [_Array(size, {x: min(n, size) for x, n in reads}) for size in sizes]
        else:
            return [_Array(size, _reads(operands)) for size in sizes]
        return self._allocate(sizes)

    def _scan(self, equation: Any, operands: list[_Array]) -> list[_Array]:
        params, body = equation.params, Sketch(self._platform, self._devices)
        inner, given = params["jaxpr"].jaxpr, []
        copies = 0 < params["unroll"] < params["length"]  # Unrolled, it has no stacked buffers.
        for whole, variable in zip(equation.invars, inner.invars, strict=True):
            array = _Array(_bytes(variable))
            is_slice = copies and whole.aval.shape != variable.aval.shape
            given.append(_Array(array.size, _reads([array])) if is_slice else array)
        pairs = zip(equation.outvars, inner.outvars, strict=True)
        carried = sum(whole.aval.shape == variable.aval.shape for whole, variable in pairs)
        for i, result in enumerate(body._run(inner, given)):
            if (copies and i >= carried) or result.reads is not None:
                body._launch([result], result.size)
        self.kernels.update({x: n * params["length"] for x, n in body.kernels.items()})
        self.collectives.update({x: n * params["length"] for x, n in body.collectives.items()})
        self.transferred += body.transferred * params["length"]

        self._store(*operands)
        self._read(operands)
        self._allocate([body.temporaries])
        sizes = [_bytes(x) for x in equation.outvars]
        # What is carried takes over the memory of its first value.
        return self._allocate(sizes[:carried], delay=1) + self._allocate(sizes[carried:])


def _bytes(variable: Any) -> float:
    """Returns what it takes on the device."""
    aval = variable.aval
    return (
        aval.size * aval.dtype.itemsize if hasattr(aval, "size") and not _on_host(variable) else 0
    )


def _on_host(variable: Any) -> bool:
    return getattr(variable.aval, "memory_space", None) == jax.memory.Space.Host


def _share(result: Any, variables: Sequence[Any], operands: Sequence[_Array]) -> float:
    """Outside `shard_map` shapes are global, and a result is split as its operands are."""
    alike = (
        array.size / _bytes(x)
        for x, array in zip(variables, operands, strict=True)
        if _bytes(x) and x.aval.shape == result.aval.shape
    )
    return _bytes(result) * min(alike, default=1)


def _reads(arrays: Iterable[_Array]) -> dict[_Array, float]:
    """Returns the bytes of each stored array that it takes to have all of these."""
    reads: dict[_Array, float] = {}
    for array in arrays:
        reads |= {array: array.size} if array.reads is None else array.reads
    return reads


def _dear_to_repeat(array: _Array) -> bool:
    """The update of an argument is never stored apart: one kernel does all of it in place."""
    large = [x for x, size in (array.reads or {}).items() if 2 * size >= array.size]
    return len(large) > 1 and not any(x.is_argument for x in large)
