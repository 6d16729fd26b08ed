"""From indices into a source to a batch of stacked NumPy arrays."""

from collections.abc import Container, Iterable, Iterator, Sequence

import numpy as np

from jaxmem.data.pp import Pipeline
from jaxmem.data.source import BadRecord, Example, Source, attempt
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
    """Reads, preprocesses and stacks records that are known to be good."""
    loaded = load_examples(source, pipeline, indices, seed, positions)
    examples = []
    for index, example in zip(indices, loaded, strict=True):
        if isinstance(example, BadRecord):
            raise UserError(f"Cannot use {describe(source, index, example)}. Repair or remove it.")
        examples.append(example)
    return stack(examples, keys)


def load_examples(
    source: Source, pipeline: Pipeline, indices: Sequence[int], seed: int, positions: Iterable[int]
) -> list[Example | BadRecord]:
    """Returns each record preprocessed, or its fault. The seed and its position decide chance."""
    examples = list(source.read(indices))
    for i, (raw, rng) in enumerate(zip(examples, _generators(seed, positions), strict=True)):
        if isinstance(raw, BadRecord):
            continue
        try:
            examples[i] = attempt(pipeline.host, raw, rng)
        except MemoryError:
            raise UserError(
                f"Preprocessing {source.record_name(indices[i])} ran out of memory. "
                "Lower the sizes in the pp string, or the batch size."
            ) from None
    return examples


def describe(source: Source, index: int, fault: BadRecord) -> str:
    """Names a bad record and its fault on one line, with control characters escaped."""
    text = f"{source.record_name(index)}: {fault}"
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def stack(examples: Sequence[Example], keys: Container[str] | None = None) -> dict[str, np.ndarray]:
    """Stacks the numeric entries among `keys`. 64-bit ones are narrowed."""
    return {
        key: _stack(key, examples)
        for key, value in examples[0].items()
        if (keys is None or key in keys) and _numeric(value)
    }


def narrow(dtype: np.dtype) -> np.dtype:
    """Returns the 32-bit form of a 64-bit type, as JAX would, and any other type unchanged."""
    return np.dtype(_NARROWER.get(dtype.name, dtype))


def ragged(key: str) -> UserError:
    """Returns the error for an entry that cannot be stacked."""
    return UserError(
        f"Cannot batch {key!r}, which does not have one shape in all examples. In the pp "
        "string, resize it, or leave it out with keep(...)."
    )


def _generators(seed: int, positions: Iterable[int]) -> Iterator[np.random.Generator]:
    """Yields one generator, moved to each position's own stream: cheaper than making many."""
    bits = np.random.Philox(seed)
    generator = np.random.Generator(bits)
    state = bits.state
    for position in positions:
        state["state"]["counter"][-1] = position
        bits.state = state
        yield generator


def _numeric(value: object) -> bool:
    if isinstance(value, list | tuple):
        return bool(value) and all(map(_numeric, value))
    return not isinstance(value, str | bytes) and np.asarray(value).dtype.kind in "biuf"


def _stack(key: str, examples: Sequence[Example]) -> np.ndarray:
    try:
        stacked = np.array([example[key] for example in examples])
    except (KeyError, ValueError):
        raise ragged(key) from None
    return stacked.astype(narrow(stacked.dtype), copy=False)
