"""All that can be checked of the fused kernel without a GPU. JAX's own checks run in its trace."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.cudnn import fused_attention_stablehlo as cudnn
from support import relative_error, tiny_ijepa

from jaxmem.models.attention import attend, chosen
from jaxmem.planner.traced.arithmetic import flops
from jaxmem.runtime.compiling import STAND_IN, Chip, tracing_for
from jaxmem.step.builder import Step
from jaxmem.step.scoring import Scorer

V100, A100, H100, B200 = (Chip("gpu", x) for x in [(7, 0), (8, 0), (9, 0), (10, 0)])
CASES = [
    (196, 196, False, False),
    (197, 197, False, False),
    (729, 729, False, True),
    (77, 77, True, False),
    (64, 77, False, False),
    (9, 5, True, False),
]


def shape(tokens, width=64, dtype="bfloat16"):
    return jax.ShapeDtypeStruct((2, tokens, 3, width), dtype)


def with_gradients(implementation, causal, lengths, q, k, v):
    f = functools.partial(attend, valid=lengths, causal=causal, implementation=implementation)
    out, pull_back = jax.vjp(f, q, k, v)
    return out, *pull_back(q)


@pytest.fixture
def traced(monkeypatch):
    monkeypatch.setattr(cudnn, "check_cudnn_version", lambda: 91500)

    def trace(chip, q, k, causal=False, lengths=None):
        def at_least(text):
            return chip.capability >= tuple(map(int, text.split(".")))

        monkeypatch.setattr(cudnn, "check_compute_capability", at_least)
        with tracing_for(chip):
            f = functools.partial(with_gradients, "auto", causal)
            return jax.jit(f).trace(lengths, q, k, k)

    return trace


@pytest.mark.parametrize(
    ("chip", "q", "valid", "form"),
    [
        (A100, shape(196), None, "cudnn"),
        (A100, shape(196), jnp.ones(2, int), "cudnn"),
        (A100, shape(196), jnp.ones((2, 196), bool), "xla"),
        (A100, shape(196, dtype="float32"), None, "xla"),
        (A100, shape(196, 12), None, "xla"),
        (A100, shape(1), None, "xla"),
        (A100, shape(4096, 160), None, "blockwise"),
        (H100, shape(4096, 160), None, "cudnn"),
        (B200, shape(256, 160), None, "xla"),
        (V100, shape(196), None, "xla"),
        (Chip("tpu"), shape(196), None, "xla"),
        (Chip("cpu"), shape(4096), None, "blockwise"),
    ],
)
def test_what_auto_chooses(chip, q, valid, form):
    with tracing_for(chip):
        assert chosen("auto", q, q.shape[1], valid) == form


@pytest.mark.parametrize(("ending", "form"), [("", "xla"), ("=true", "xla"), ("=false", "cudnn")])
def test_auto_avoids_the_kernel_if_runs_must_repeat(ending, form, monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", f"--xla_gpu_deterministic_ops{ending}")
    with tracing_for(H100):
        assert chosen("auto", shape(196), 196, None) == form


@pytest.mark.parametrize("chip", [A100, H100])
def test_jax_refuses_no_width_that_auto_gives_it(chip, traced):
    widths = 4, 8, 40, 72, 100, 128, 136, 256, 512
    traces = {x: str(traced(chip, shape(6, x), shape(6, x)).jaxpr) for x in widths}
    fused = [x for x, text in traces.items() if "dot_product_attention_bwd" in text]
    assert fused == [8, 40, 72, 128, *[136, 256] * (chip == H100)]


@pytest.mark.parametrize(("queries", "keys", "causal", "padded"), CASES)
def test_the_stand_in_has_the_kernels_buffers_and_flops(queries, keys, causal, padded, traced):
    def buffers(trace, name):
        calls = [x for x in trace.jaxpr.eqns if name in f"{x.primitive} {x.params}"]
        sides = [side for x in calls for side in (x.invars, x.outvars)]
        return [[x.aval.str_short() for x in side if x.aval.ndim > 1] for side in sides]

    inputs = shape(queries), shape(keys), causal, jnp.ones(2, jnp.int32) if padded else None
    real, planned = traced(H100, *inputs), traced(H100._replace(present=False), *inputs)
    assert len(buffers(real, "dot_product_attention")) == 4
    assert buffers(planned, STAND_IN) == buffers(real, "dot_product_attention")
    even = (queries + queries % 2) * (keys + keys % 2)
    assert flops(real) == flops(planned) == 7 * 2 * (2 * 3 * 64) * even


@pytest.mark.parametrize(("queries", "keys", "causal", "padded"), CASES[1:])
def test_padding_to_an_even_length_changes_nothing(queries, keys, causal, padded, monkeypatch):
    """JAX's own unfused form takes the kernel's place, with the same arguments."""
    calls, original = [], jax.nn.dot_product_attention

    def unfused(*inputs, implementation, **options):
        calls.append(implementation)
        return original(*(x.astype("float32") for x in inputs), **options).astype("bfloat16")

    monkeypatch.setattr(jax.nn, "dot_product_attention", unfused)
    rng = np.random.default_rng(0)
    q, k, v = (jnp.bfloat16(rng.normal(size=(2, n, 1, 8)) / 4) for n in (queries, keys, keys))
    lengths, v = jnp.array([3, keys]) if padded else None, v + 1  # A key of zeros would dilute it.
    run = jax.jit(with_gradients, static_argnums=(0, 1))
    with tracing_for(H100):
        actual = run("auto", causal, lengths, q, k, v)
    expected = run("xla", causal, lengths, *map(jnp.float32, (q, k, v)))
    assert calls == ["cudnn"]
    for got, wanted in zip(actual, expected, strict=True):
        assert relative_error(got, wanted) < 8e-3


@pytest.mark.parametrize(("keys", "causal"), [(64, False), (64, True), (576, False), (256, False)])
def test_lengths_are_given_unless_the_last_block_of_keys_is_full(keys, causal, traced):
    program = str(traced(H100, shape(keys), shape(keys), causal).jaxpr)
    assert ("PADDING" in program) == (keys != 256)


@pytest.mark.parametrize("present", [True, False])
@pytest.mark.parametrize("lengths", [None, (3, 5)], ids=["odd", "padded"])
def test_it_can_be_vmapped(present, lengths, traced):
    lengths = lengths and jnp.array(lengths, "uint8")

    def each(q):
        return with_gradients("auto", False, lengths, q, q, q)

    one = traced(H100, shape(5), shape(5), False, lengths)
    with tracing_for(H100._replace(present=present)):
        four = jax.jit(jax.vmap(each)).trace(jax.ShapeDtypeStruct((4, 2, 5, 3, 64), "bfloat16"))
    assert (STAND_IN in str(four.jaxpr)) != present
    assert flops(four) == 4 * flops(one)


def test_the_loss_evaluator_does_without_the_kernel():
    step = Step(tiny_ijepa({"dtype": "bfloat16"}), jax.devices()[:1])
    step.tracer.chip = H100._replace(present=False)
    with tracing_for(step.tracer.chip):
        (scores,) = Scorer(step).programs(
            step.state.variables, step.batches.whole, 8, step.pipeline.device
        )
    assert STAND_IN in str(step.single.trace().jaxpr)
    assert STAND_IN not in str(scores.traced.jaxpr)
