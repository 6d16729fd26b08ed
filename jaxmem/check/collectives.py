"""Both losses with one collective: their results against float64, and their memory."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxmem.check.accuracy import error
from jaxmem.check.outcome import Bench, Figure, Outcome
from jaxmem.losses import sigmoid_loss, softmax_loss
from jaxmem.planner.compiled.footprint import Footprint
from jaxmem.runtime import compiling

_KINDS = ("sigmoid", "softmax")
_BOUNDS = {"float32": 1e-4, "bfloat16": 1e-2}
_TEMPERATURE, _BIAS = 10.0, -10.0
_WIDTH = 256
_PLANNED_EXAMPLES = 8192
"""On each device, where memory is compared. That is several tiles, and is only compiled."""
_ROUNDING = 1.1
"""How much the compiler's memory may differ from what the shapes imply."""


def check(bench: Bench, collective: str) -> Outcome:
    """Runs the losses on all devices, and compiles them for larger batches and fewer devices."""
    count = len(bench.devices)
    if count == 1 and collective != "ppermute":
        return Outcome(skipped="With one device, all collectives are the same program.")
    ring = _rings(bench, count)
    outcome = Outcome(_errors(ring, collective, pairs=300 if bench.on_cpu else 2000))

    def growth(usual: dict[str, int], mesh: Mesh, examples: int) -> float:
        other = _temporaries(mesh, collective, examples)
        return max(usual[kind] / other[kind] for kind in _KINDS)

    usual = _temporaries(ring, collective, 4 * _PLANNED_EXAMPLES)
    what = "compiled memory at 4 times the batch (all pairs would take 16)"
    outcome.figures.append(Figure(what, growth(usual, ring, _PLANNED_EXAMPLES), 4 * _ROUNDING))

    fewer = next((size for size in range(2, count) if count % size == 0), None)
    if collective == "all_gather":
        outcome.notes.append("It holds all texts, so its memory is not meant to be flat.")
    elif fewer:
        what = f"compiled memory on {count} devices over that on {fewer}"
        ratio = growth(usual, _rings(bench, fewer), 4 * _PLANNED_EXAMPLES)
        outcome.figures.append(Figure(what, ratio, _ROUNDING))
    else:
        unseen = "that memory is flat in the number of devices"
        if count == 1:
            unseen = f"that devices exchange the right data, or {unseen}"
        outcome.notes.append(
            f"These devices are too few to show {unseen}. --fake_devices 4 shows it for a CPU."
        )
    return outcome


def _rings(bench: Bench, size: int) -> Mesh:
    """Returns all devices as separate rings of this size, so that every host takes part."""
    return Mesh(np.array(bench.devices).reshape(-1, size), ("rings", "data"))


def _errors(mesh: Mesh, collective: str, pairs: int) -> list[Figure]:
    """Compares the losses and their gradients, at an odd batch whose last tile is not full."""
    examples = max(5, pairs // mesh.size) | 1
    images, texts = _embeddings(examples * mesh.size)
    expected = {kind: _in_float64(kind, images, texts) for kind in _KINDS}
    sharding = NamedSharding(mesh, P("data"))
    figures = []
    for dtype, bound in _BOUNDS.items():
        inputs = [
            jax.make_array_from_callback(z.shape, sharding, z.astype(dtype).__getitem__)
            for z in (images, texts)
        ]
        for kind in _KINDS:
            loss = _with_gradients(kind, mesh, collective, tile=examples * 2 // 5)
            with jax.default_matmul_precision("highest" if dtype == "float32" else "default"):
                found = loss(*inputs, np.float32(_TEMPERATURE))
            what = f"{kind} loss and gradients in {dtype}, error against float64"
            figures.append(Figure(what, error(found, expected[kind]), bound))
    return figures


def _embeddings(count: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns unit vectors for images and for like texts. bfloat16 holds their numbers exactly."""
    z = np.random.default_rng(0).normal(size=(2, count, _WIDTH))
    z[1] += z[0]
    z /= np.linalg.norm(z, axis=-1, keepdims=True)
    images, texts = z.astype(jnp.bfloat16).astype(np.float64)
    return images, texts


def _in_float64(kind: str, images: np.ndarray, texts: np.ndarray) -> list[np.ndarray]:
    """Returns the loss, and its gradients for the images, the texts and the temperature."""
    cosines = images @ texts.T
    matches = np.eye(len(images))
    if kind == "sigmoid":
        signs = 2 * matches - 1
        odds = np.exp(-signs * (_TEMPERATURE * cosines + _BIAS))
        loss = np.log1p(odds).sum()
        by_logit = -signs * odds / (1 + odds)
    else:
        weights = np.exp(_TEMPERATURE * cosines)
        rows = weights / weights.sum(axis=1, keepdims=True)
        columns = weights / weights.sum(axis=0, keepdims=True)
        loss = -np.log(rows.diagonal() * columns.diagonal()).sum() / 2
        by_logit = (rows + columns) / 2 - matches
    by_cosine = _TEMPERATURE * by_logit
    sums = loss, by_cosine @ texts, by_cosine.T @ images, (by_logit * cosines).sum()
    return [total / len(images) for total in sums]


def _with_gradients(kind: str, mesh: Mesh, collective: str, tile: int | None = None) -> Any:
    """Returns the jitted counterpart of `_in_float64`, with the compiler's options of a step."""
    options: dict[str, Any] = dict(axis_name="data", collective=collective, tile=tile)

    def loss(images: jax.Array, texts: jax.Array, temperature: jax.Array) -> Any:
        if kind == "sigmoid":
            return sigmoid_loss(images, texts, temperature, _BIAS, **options)
        return softmax_loss(images, texts, temperature, **options)

    specs = P("data"), P("data"), P()
    both = jax.value_and_grad(loss, (0, 1, 2))
    mapped = jax.shard_map(both, mesh=mesh, in_specs=specs, out_specs=(P(), specs))
    chosen = compiling.options(compiling.chip(), prefetch_layers=False)
    return jax.jit(mapped, compiler_options=chosen)


def _temporaries(mesh: Mesh, collective: str, examples: int) -> dict[str, int]:
    """Returns the compiled bytes of each loss on one device, which has this many `examples`."""
    shape = examples * mesh.shape["data"], _WIDTH
    z = jax.ShapeDtypeStruct(shape, jnp.float32, sharding=NamedSharding(mesh, P("data")))
    sizes = {}
    for kind in _KINDS:
        lowered = _with_gradients(kind, mesh, collective).lower(z, z, np.float32(_TEMPERATURE))
        footprint = Footprint.of(lowered.compile(), compiling.chip().platform)
        assert footprint.temporaries is not None
        sizes[kind] = footprint.temporaries
    return sizes
