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
from jax.extend.core import Jaxpr, JaxprEqn, Literal, jaxprs_in_params
from jax.stages import Traced

from jaxmem.planner.cards import DTYPES
from jaxmem.planner.timing.kernels import Kernel
from jaxmem.planner.traced import arithmetic
from jaxmem.runtime.compiling import is_fused_attention
from jaxmem.step.programs import opened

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
    """A device's share of a value.

    Attributes:
        size: In bytes.
        reads: None if it is stored. Otherwise, the bytes of each stored array that it is made from.
        is_argument: Whether the program was given it.
    """

    size: float
    reads: "dict[_Array, float] | None" = None
    is_argument: bool = False


class Sketch:
    """The likely work of one call of a program, or of one trip through the body of a loop.

    Attributes:
        kernels: How often each is launched.
        collectives: How often each kind runs, by the bytes of its operands.
        transferred: The bytes that go to the host's memory or come from it.
    """

    def __init__(self, platform: str, devices: int) -> None:
        self.kernels = collections.Counter[Kernel]()
        self.collectives = collections.Counter[tuple[str, float]]()
        self.transferred = 0.0
        self._platform = platform
        self._devices = devices
        self._now = 0  # A clock that ticks at each read, to tell which arrays are alive together.
        self._born: dict[_Array, int] = {}
        self._last_read: dict[_Array, int] = {}

    @classmethod
    def of(
        cls, traced: Traced, sizes: Sequence[int], donated: int, platform: str, devices: int
    ) -> "Sketch":
        """Returns the sketch of a whole program.

        Args:
            traced: The program.
            sizes: A device's bytes of each leading argument. The others count whole.
            donated: How many leading arguments the leading results replace.
            platform: "cpu", "gpu" or "tpu".
            devices: How many run it.
        """
        sketch = cls(platform, devices)
        jaxpr = arithmetic.live(traced)
        other_sizes = [_bytes(x) for x in jaxpr.invars[len(sizes) :]]
        arguments = [_Array(size, is_argument=True) for size in [*sizes, *other_sizes]]
        results = sketch._run(jaxpr, arguments)
        for old, new in zip(arguments[:donated], results, strict=False):
            if new is not old:
                sketch._launch([new], new.size)
            if new.size < old.size:
                sketch.collectives["all-gather", new.size] += 1
        return sketch

    @property
    def temporaries(self) -> float:
        """The most bytes that are stored at once, besides the arguments."""
        changes = [0.0] * (self._now + 3)
        for array, born in self._born.items():
            changes[born] += array.size
            changes[self._last_read.get(array, born) + 1] -= array.size
        return max(itertools.accumulate(changes))

    def _read(self, arrays: Iterable[_Array]) -> float:
        """Keeps alive until now what these arrays are made from, and returns its bytes."""
        reads = _reads(arrays)
        self._now += 1
        self._last_read |= dict.fromkeys(reads, self._now)
        return sum(reads.values())

    def _launch(self, arrays: Iterable[_Array], written: float) -> None:
        self.kernels[Kernel(self._read(arrays) + written)] += 1

    def _multiply(self, equation: JaxprEqn, operands: list[_Array], written: float) -> None:
        left: Any = equation.invars[0].aval
        dtype = left.dtype.name if left.dtype.name in DTYPES else "float32"
        moved = self._read(operands) + written
        flops = arithmetic.equation_flops(equation)
        self.kernels[Kernel(moved, flops, dtype, shape=arithmetic.product(equation))] += 1

    def _allocate(self, sizes: Iterable[float], delay: int = 0) -> list[_Array]:
        arrays = [_Array(size) for size in sizes]
        self._born |= dict.fromkeys(arrays, self._now + delay)
        return arrays

    def _store(self, *arrays: _Array) -> None:
        """Launches a kernel that writes each array to memory, unless it is there already."""
        for array in arrays:
            if array.reads is not None:
                self._launch([array], array.size)
                array.reads = None
                self._born[array] = self._now

    def _run(self, jaxpr: Jaxpr, arguments: Sequence[_Array]) -> list[_Array]:
        """Goes through the equations, and returns the results."""
        jaxpr = opened(jaxpr)
        known = dict(zip(jaxpr.invars, arguments, strict=True))
        users = collections.Counter(id(x) for equation in jaxpr.eqns for x in equation.invars)

        def find(variable: Any) -> _Array:
            is_constant = isinstance(variable, Literal) or variable not in known
            return _Array(_bytes(variable), reads={}) if is_constant else known[variable]

        for equation in jaxpr.eqns:
            results = self._apply(equation, [find(x) for x in equation.invars])
            for variable, array in zip(equation.outvars, results, strict=True):
                known[variable] = array
                if users[id(variable)] > 1 and _is_dear_to_repeat(array):
                    self._store(array)
        return [find(x) for x in jaxpr.outvars]

    def _apply(self, equation: JaxprEqn, operands: list[_Array]) -> list[_Array]:
        """Returns the results of any equation."""
        name = equation.primitive.name
        params = equation.params
        variables = [*equation.invars, *equation.outvars]
        adds_axis = name == "broadcast_in_dim" and _bytes(equation.outvars[0]) == operands[0].size
        if name in _VIEWS or adds_axis or (name in _COLLECTIVES and self._devices == 1):
            return operands[: len(equation.outvars)]
        if name in ("optimization_barrier", "new_ref"):
            self._store(*operands)
            return operands
        if name == "addupdate":
            self._launch(operands, operands[0].size)
            return []
        if name == "dynamic_update_slice":
            whole, update, *starts = operands
            self._store(whole)
            self._launch([update, *starts], update.size)
            return [whole]
        if name == "device_put" and any(map(_on_host, variables)):
            self._store(*operands)
            self._read(operands)
            self.transferred += sum(map(_bytes, variables))
            return self._allocate(map(_bytes, equation.outvars))
        if name == "scan":
            return self._scan(equation, operands)
        if name == "cond":
            _, *arguments = operands  # The first chooses the branch.
            return self._run(self._likely_branch(equation), arguments)
        if name == "while":  # Its length is unknown, so it counts once.
            return self._run(params["body_jaxpr"], operands[params["cond_nconsts"] :])
        for called in jaxprs_in_params(params):
            if len(called.invars) == len(operands) and len(called.outvars) == len(equation.outvars):
                return self._run(called, operands)
        return self._compute(equation, operands)

    def _likely_branch(self, cond: JaxprEqn) -> Jaxpr:
        """Returns this platform's branch of `lax.platform_dependent`, or else the last one."""
        branches = cond.params["branches"]
        for place, platforms in enumerate(cond.params.get("branches_platforms") or ()):
            if platforms and self._platform in platforms:
                return branches[place]
        return branches[-1]

    def _compute(self, equation: JaxprEqn, operands: list[_Array]) -> list[_Array]:
        """Returns the results of an equation that makes new values, and calls no other jaxpr."""
        name = equation.primitive.name
        sizes = [_share(x, equation.invars, operands) for x in equation.outvars]
        if name in _COLLECTIVES:
            self._store(*operands)
            self.collectives[_COLLECTIVES[name], self._read(operands)] += 1
            return self._allocate(sizes)
        if name in _PRODUCTS or is_fused_attention(equation.primitive, equation.params):
            self._store(*operands)
            self._multiply(equation, operands, sum(sizes))
            return self._allocate(sizes)
        if name.startswith(_REDUCTIONS) and name != "reduce_precision":
            self._launch(operands, sum(sizes))
            return self._allocate(sizes)
        # The rest is fused into whatever needs it.
        if name in _SLICES:
            reads = _reads(operands).items()
            return [_Array(size, {x: min(n, size) for x, n in reads}) for size in sizes]
        return [_Array(size, _reads(operands)) for size in sizes]

    def _scan(self, equation: JaxprEqn, operands: list[_Array]) -> list[_Array]:
        inner = equation.params["jaxpr"].jaxpr
        length = equation.params["length"]
        # A loop copies slices out of and into its stacked buffers. Wholly unrolled, it has none.
        copies_slices = 0 < equation.params["unroll"] < length
        arguments = []
        for outside, inside in zip(equation.invars, inner.invars, strict=True):
            array = _Array(_bytes(inside))
            if copies_slices and not _same_shape(outside, inside):
                array = _Array(array.size, _reads([array]))
            arguments.append(array)
        pairs = zip(equation.outvars, inner.outvars, strict=True)
        carried = len([outside for outside, inside in pairs if _same_shape(outside, inside)])

        body = Sketch(self._platform, self._devices)
        for place, result in enumerate(body._run(inner, arguments)):
            is_stacked = place >= carried
            if (copies_slices and is_stacked) or result.reads is not None:
                body._launch([result], result.size)
        self.kernels.update({x: count * length for x, count in body.kernels.items()})
        self.collectives.update({x: count * length for x, count in body.collectives.items()})
        self.transferred += body.transferred * length

        self._store(*operands)
        self._read(operands)
        self._allocate([body.temporaries])
        sizes = [_bytes(x) for x in equation.outvars]
        # What is carried takes over the memory of its first value.
        return self._allocate(sizes[:carried], delay=1) + self._allocate(sizes[carried:])


def _bytes(variable: Any) -> float:
    """Returns what a jaxpr's variable takes on the device. A token has no size."""
    aval = variable.aval
    if not hasattr(aval, "size") or _on_host(variable):
        return 0
    return aval.size * aval.dtype.itemsize


def _same_shape(variable: Any, other: Any) -> bool:
    return variable.aval.shape == other.aval.shape


def _on_host(variable: Any) -> bool:
    return getattr(variable.aval, "memory_space", None) == jax.memory.Space.Host


def _share(result: Any, variables: Sequence[Any], operands: Sequence[_Array]) -> float:
    """Returns a device's bytes of a result, which is split as the operands of its shape are.

    That matters outside `shard_map`, where shapes are global.
    """
    fractions = [
        array.size / _bytes(variable)
        for variable, array in zip(variables, operands, strict=True)
        if _bytes(variable) and _same_shape(variable, result)
    ]
    return _bytes(result) * min(fractions, default=1)


def _reads(arrays: Iterable[_Array]) -> dict[_Array, float]:
    """Returns the bytes of each stored array that it takes to have all of these."""
    reads: dict[_Array, float] = {}
    for array in arrays:
        if array.reads is None:
            reads[array] = array.size
        else:
            reads |= array.reads
    return reads


def _is_dear_to_repeat(array: _Array) -> bool:
    """Whether storing it is cheaper than making it again from several large arrays.

    The update of an argument is never stored apart: one kernel does all of it in place.
    """
    large = [x for x, size in (array.reads or {}).items() if 2 * size >= array.size]
    return len(large) > 1 and not any(x.is_argument for x in large)
