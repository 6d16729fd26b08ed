"""From indices into a source to a batch of stacked NumPy arrays."""

from collections.abc import Container, Iterable, Iterator, Sequence

import numpy as np

from jaxmem.data.pp import Pipeline
from jaxmem.data.registry import Example
from jaxmem.data.sources import Source, read
from jaxmem.errors import UserError

_NARROWER = {"int64": np.int32, "float64": np.float32}


def load_batch(
    source: Source,
    pipeline: Pipeline,
    indices: Sequence[int],
    seed: int,
    positions: Iterable[int],
    keys: Container[str] | None = None,
) -> dict[str, np.ndarray]:
    """Reads, preprocesses and stacks. An example's randomness is that of (seed, its position).

    Entries that are not numeric, or not among `keys`, are dropped. 64-bit ones are narrowed, as
    JAX would do.
    """
    pairs = zip(read(source, indices), _generators(seed, positions), strict=True)
    examples = [pipeline.host(example, rng) for example, rng in pairs]
    return {
        key: _stack(key, examples)
        for key, value in examples[0].items()
        if (keys is None or key in keys) and _numeric(value)
    }


def _generators(seed: int, positions: Iterable[int]) -> Iterator[np.random.Generator]:
    """Yields one generator, moved to each position's own stream: cheaper than making many."""
    bits = np.random.Philox(seed)
    generator, state = np.random.Generator(bits), bits.state
    for position in positions:
        state["state"]["counter"][-1] = position
        bits.state = state
        yield generator


def _numeric(value: object) -> bool:
    if isinstance(value, list | tuple):
        return bool(value) and all(map(_numeric, value))
    return np.asarray(value).dtype.kind in "biuf"


def _stack(key: str, examples: Sequence[Example]) -> np.ndarray:
    try:
        stacked = np.array([example[key] for example in examples])
    except (KeyError, ValueError):
        raise UserError(
            f"Cannot batch {key!r}, which does not have one shape in all examples. In the pp "
            "string, resize it, or leave it out with keep(...)."
        ) from None
    return stacked.astype(_NARROWER.get(stacked.dtype.name, stacked.dtype), copy=False)
