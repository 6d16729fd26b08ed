"""Steps that save memory against the plain step, from the same weights and on the same batch."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmem.check import small_model
from jaxmem.check.accuracy import error
from jaxmem.check.outcome import Bench, Figure, Outcome
from jaxmem.loop.memory import compile_if_it_fits
from jaxmem.runtime import devices
from jaxmem.step.builder import Step
from jaxmem.trainer import Variables

_STEPS = 2  # The second one reads what the first has stored.
_EXACT = 1e-4
_HALF_BATCH = small_model.DEVICE_BATCH // 2


def microbatch(bench: Bench) -> Outcome:
    """Checks micro-batches, remat and sharded weights together."""
    memory = dict(microbatch=_HALF_BATCH, remat="full", sharding="fsdp")
    outcome = _against_plain(bench, {"memory": memory}, "with microbatch, remat and fsdp", _EXACT)
    if len(bench.devices) == 1:
        outcome.notes.append("With one device, nothing is sharded.")
    return outcome


def offload(bench: Bench) -> Outcome:
    """Checks all that the host can hold, together."""
    memory = dict(microbatch=_HALF_BATCH, offload="inputs+activations+optimizer")
    return _against_plain(bench, {"memory": memory}, "with everything offloaded", _EXACT)


def float16(bench: Bench) -> Outcome:
    """Checks float16, with its loss scaling and any fused attention, against float32."""
    return _against_plain(bench, {"dtype": "float16"}, "in float16", 5e-2)


def _against_plain(bench: Bench, settings: Mapping[str, Any], how: str, bound: float) -> Outcome:
    devices.cache_compiles(bench.devices)  # These checks share the plain step.
    expected = _train(bench, {})
    found = _train(bench, settings)
    figures = []
    for part in expected:
        difference = error(found[part], expected[part], floor=small_model.FLOOR)
        figures.append(Figure(f"{part} {how}, error", difference, bound))
    return Outcome(figures)


def _train(bench: Bench, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Returns what a few steps leave. Adam's moments show each gradient, but not its scale."""
    config = small_model.config_with(bench, settings)
    # TensorFloat-32 would round differently for each way to split the batch.
    with jax.default_matmul_precision("highest" if config.dtype == "float32" else "default"):
        step = Step(config, bench.devices)
        run = compile_if_it_fits(step, force=True).run
    state = step.initializer.state(_weights(step))
    rates = np.ones(step.optimizer.rate_count, np.float32)
    scalars = []
    for index in range(_STEPS):
        state, metrics = run(state, _batch(step, index), step.controls(index, _STEPS, rates))
        scalars += [metrics["training_loss"], metrics["l2_grads"]]
    optimizer = jax.tree.leaves(step.chunks.joined(state).optimizer)
    return {
        "loss and gradient norm": scalars,
        "moments": [x for x in optimizer if jnp.issubdtype(x.dtype, jnp.floating)],
        "weights": state.variables.params,
    }


def _weights(step: Step) -> Variables:
    """Returns random weights, which saves compiling the model's own `init`."""
    rng = np.random.default_rng(0)

    def draw(path: Any, like: jax.ShapeDtypeStruct) -> np.ndarray:
        mean = 1 if path[-1].key == "scale" else 0
        return rng.normal(mean, 0.05, like.shape).astype(like.dtype)

    return jax.tree.map_with_path(draw, step.state.variables)


def _batch(step: Step, index: int) -> Any:
    """Returns random examples, which are the same however the step cuts its batch."""
    rng = np.random.default_rng(index)
    shapes = step.batches.whole
    whole = {
        "image": rng.integers(256, size=shapes["image"].shape),
        "labels": rng.integers(small_model.VOCABULARY, size=shapes["labels"].shape),
    }
    pieces = []
    for number in range(step.batches.pieces.passes):
        rows = step.batches.pieces[number]
        pieces.append({name: x[rows].astype(shapes[name].dtype) for name, x in whole.items()})
    return step.batches.send(pieces)
