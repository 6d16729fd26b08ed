"""Each check fails when the fault that it looks for is put in, and by the figure that should."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxmem.check import attention, collectives, plans, resume, steps
from jaxmem.check.accuracy import error
from jaxmem.check.outcome import Bench, Outcome
from jaxmem.planner.row import Row
from jaxmem.step import loss_scale
from jaxmem.step.chunks import Chunks
from jaxmem.workdir.checkpointer import Checkpoints


def bench(folder, count=2):
    return Bench(jax.devices()[:count], folder)


def broken(outcome):
    assert outcome.status == "failed"
    assert not outcome.error
    return [figure.what for figure in outcome.figures if not figure.holds]


def test_the_error_sees_every_shard_and_any_nan():
    expected = np.array([1.0, 2.0, 4.0, -8.0])
    sharding = NamedSharding(Mesh(np.array(jax.devices()[:2]), ("x",)), P("x"))
    found = jax.device_put(np.array([1.0, 2.0, 4.0, -6.0]), sharding)
    assert error([found], [expected]) == 0.25
    assert np.isnan(error([1.0, np.nan, 1.0], [1.0, 1.0, 1.0]))
    assert error([100.0, 0.5], [100.0, 0.0], floor=0.01) == 0.5


@pytest.mark.parametrize("dropped", ["valid", "causal"])
def test_attention_that_ignores_a_mask(monkeypatch, tmp_path, dropped):
    real = attention.attention.attend

    def attend(*inputs, implementation, **masks):
        if implementation != "xla":
            del masks[dropped]
        return real(*inputs, implementation=implementation, **masks)

    monkeypatch.setattr(attention.attention, "attend", attend)
    (case,) = [x for x in attention._CASES if (x.causal if dropped == "causal" else x.padded)]
    monkeypatch.setattr(attention, "_CASES", [case])
    assert len(broken(attention.check(bench(tmp_path)))) == 1


def _flash_attention(inputs, rounded):
    """Returns the result and gradients of FlashAttention. It calls `rounded` to store 16 bits."""
    q, k, v, d_out = inputs.swapaxes(2, 3)
    scale = q.shape[-1] ** -0.5
    weights = np.exp(scale * q @ k.swapaxes(2, 3))
    weights /= weights.sum(axis=-1, keepdims=True)
    out = rounded(rounded(weights) @ v)
    d_weights = d_out @ v.swapaxes(2, 3) - (d_out * out).sum(axis=-1, keepdims=True)
    d_scores = rounded(scale * weights * d_weights)
    gradients = d_scores @ k, d_scores.swapaxes(2, 3) @ q, rounded(weights).swapaxes(2, 3) @ d_out
    return out, *map(rounded, gradients)


def test_the_rounding_of_a_sound_fused_kernel_passes_at_extreme_logits():
    def in_bfloat16(x):
        return x.astype(jnp.bfloat16).astype(np.float64)

    case = next(x for x in attention._CASES if x.extreme)
    inputs = in_bfloat16(attention._inputs(case))
    logits = np.einsum("bqhd,bkhd->bhqk", *inputs[:2]) / np.sqrt(case.width)
    assert -logits.max() > np.log(np.finfo(np.float32).max)
    found = _flash_attention(inputs, in_bfloat16)
    assert error(found, _flash_attention(inputs, np.asarray)) < attention.TOLERANCE / 5


@pytest.mark.parametrize(
    ("peak", "compilers_peak", "status"),
    [
        (0.99, None, "passed"),
        (1.01, 5, "failed"),
        (1.01, "same", "skipped"),
        (0.5, "same", "passed"),
    ],
)
def test_a_peak_is_judged_by_the_margin(peak, compilers_peak, status):
    plan = Row("h100", 1, peak_bytes=2**30)
    measured = round(peak * 2**30 / (1 - plan.margin))
    outcome = Outcome()
    plans._add_peak(
        outcome, plan, measured, measured if compilers_peak == "same" else compilers_peak
    )
    assert outcome.status == status


@pytest.mark.parametrize(("seconds", "status"), [(0.25, "passed"), (0.35, "failed")])
def test_an_accelerator_that_is_far_slower_than_predicted(tmp_path, seconds, status):
    class Gpu:
        platform = "gpu"
        device_kind = "Test card"

    outcome = Outcome()
    plans._add_time(outcome, Row("h100", 1, step_seconds=0.1), seconds, Bench([Gpu()], tmp_path))
    assert outcome.status == status


@pytest.mark.full
@pytest.mark.parametrize("collective", ["ppermute", "psum", "all_gather"])
def test_a_collective_that_garbles(monkeypatch, tmp_path, collective):
    real = getattr(jax.lax, collective)

    def garbled(tree, *arguments, **options):
        sent = real(tree, *arguments, **options)
        return jax.tree.map(lambda x: x / 2 if jnp.ndim(x) == 2 else x, sent)

    monkeypatch.setattr(jax.lax, collective, garbled)
    figures = broken(collectives.check(bench(tmp_path), collective))
    assert ["float64" in what for what in figures] == [True] * 4


@pytest.mark.full
def test_a_loss_whose_memory_grows(monkeypatch, tmp_path):
    textbook = functools.partial(collectives.sigmoid_loss, backward="autodiff")
    monkeypatch.setattr(collectives, "sigmoid_loss", textbook)
    batch, devices = broken(collectives.check(bench(tmp_path, 4), "ppermute"))
    assert "4 times the batch" in batch
    assert "on 4 devices over that on 2" in devices


@pytest.mark.full
def test_sharded_gradients_that_land_in_the_wrong_place(monkeypatch, tmp_path):
    real = jax.lax.all_gather
    monkeypatch.setattr(jax.lax, "all_gather", lambda *x, **keys: jnp.flip(real(*x, **keys)))
    assert len(broken(steps.microbatch(bench(tmp_path)))) == 3


@pytest.mark.full
def test_a_host_that_loses_the_optimizers_state(monkeypatch, tmp_path):
    real = Chunks.fetch

    def fetch(self, moments):
        fetched = real(self, moments)
        return jax.tree.map(lambda x: x * 0, fetched) if self.offloaded else fetched

    monkeypatch.setattr(Chunks, "fetch", fetch)
    assert "moments with everything offloaded, error" in broken(steps.offload(bench(tmp_path)))


@pytest.mark.full
def test_float16_gradients_that_round_to_zero(monkeypatch, tmp_path):
    monkeypatch.setattr(loss_scale, "FIRST", 2.0**-20)
    assert "moments in float16, error" in broken(steps.float16(bench(tmp_path)))


@pytest.mark.full
@pytest.mark.parametrize("offload", ["none", "optimizer"])
def test_a_checkpoint_without_the_optimizers_state(monkeypatch, tmp_path, offload):
    real = Checkpoints.save

    def save(self, step, state, data):
        zeros = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), state.optimizer)
        places = jax.tree.map(lambda x: x.sharding, state.optimizer)
        real(self, step, state._replace(optimizer=jax.device_put(zeros, places)), data)

    monkeypatch.setattr(Checkpoints, "save", save)
    assert "last weights after resuming, error" in broken(resume.check(bench(tmp_path), offload))


@pytest.mark.full
def test_a_step_that_takes_more_than_its_plan(monkeypatch, tmp_path):
    real = plans.compile_if_it_fits

    def with_hidden_memory(step, force):
        compiled = real(step, force)

        def run(*arguments):
            hidden = np.ones(compiled.plan.peak_bytes, np.uint8)
            result = jax.block_until_ready(compiled.run(*arguments))
            del hidden
            return result

        return compiled._replace(run=run)

    monkeypatch.setattr(plans, "compile_if_it_fits", with_hidden_memory)
    (what,) = broken(plans.check(bench(tmp_path, 1), "classify"))
    assert what.startswith("peak")
