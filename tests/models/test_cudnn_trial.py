"""The trial of the fused kernel. JAX's unfused form takes the kernel's place, whole or damaged."""

import logging

import jax
import jax.numpy as jnp
import pytest
from support import tiny_config

from jaxmem.errors import UserError
from jaxmem.loop import kernels, offline, training
from jaxmem.models.cudnn_trial import TOLERANCE, AttentionTrial
from jaxmem.runtime import compiling, hosts
from jaxmem.step.builder import Step

UNFUSED = jax.nn.dot_product_attention
HALF = {"dtype": "bfloat16", "model.image.num_heads": 1, "model.text.num_heads": 1}


def sound(*inputs, implementation, **options):
    return UNFUSED(*inputs, **options)


def ignores_lengths(*inputs, implementation, is_causal, **lengths):
    return UNFUSED(*inputs, is_causal=is_causal)


def has_nan_in_dq(q, k, v, **options):
    return sound(q + jnp.sqrt(0 * q), k, v, **options)


def refuses(*inputs, **options):
    raise RuntimeError("cuDNN is not detected.\nMore lines follow.")


@pytest.fixture
def kernel(monkeypatch):
    """Makes the CPU pass for an A100, and returns a function that sets its kernel."""
    monkeypatch.setattr(compiling, "_cudnn_has_failed", False)
    monkeypatch.setattr(logging.getLogger("jaxmem"), "propagate", True)
    chip_of = compiling.Chip.of
    monkeypatch.setattr(compiling.Chip, "of", lambda x: chip_of(x)._replace(capability=(8, 0)))
    yield lambda function: monkeypatch.setattr(jax.nn, "dot_product_attention", function)
    kernels._fault.cache_clear()


@pytest.mark.parametrize(
    "trial",
    [
        AttentionTrial(77, 77, 64, "bfloat16", causal=True, padded=True),
        AttentionTrial(9, 128, 8, "bfloat16"),
    ],
)
def test_a_sound_kernel_passes_with_room_to_spare(kernel, trial):
    kernel(sound)
    assert 0 < max(trial.errors().values()) < TOLERANCE / 4


@pytest.mark.parametrize(
    ("damaged", "words"),
    [
        (ignores_lengths, "its result is off by"),
        (has_nan_in_dq, "its gradient of the queries is not finite"),
        (refuses, "it raised RuntimeError: cuDNN is not detected"),
    ],
)
def test_each_kind_of_fault_is_named(kernel, damaged, words):
    kernel(damaged)
    assert words in AttentionTrial(9, 9, 8, "bfloat16", padded=True).fault()


def test_a_trial_is_short_and_keeps_what_is_awkward():
    q, k = (jnp.zeros((1, tokens, 1, 72), "float16") for tokens in (729, 1024))
    assert AttentionTrial.like(q, q, True, False) == (345, 345, 72, "float16", True, True)
    assert AttentionTrial.like(k, k, False, False) == (256, 256, 72, "float16", False, False)


def test_the_models_own_calls_are_tried_and_another_hosts_fault_counts(kernel, monkeypatch, caplog):
    tried = []
    monkeypatch.setattr(AttentionTrial, "fault", lambda trial: tried.append(trial))
    config = tiny_config(HALF | {"model.form": "clip"})
    kernels.try_fused_attention(config, jax.devices())
    assert {(x.width, x.causal) for x in tried} == {(8, False), (8, True)}
    assert config.model.text.max_len in [x.keys for x in tried]
    assert compiling.chip().trusts_cudnn

    monkeypatch.setattr(hosts, "everyone", lambda own: [[own], [1]])
    kernels.try_fused_attention(config, jax.devices())
    assert not compiling.chip().trusts_cudnn
    assert "process 1" in caplog.text


def test_a_step_does_without_a_failed_kernel_after_one_warning(kernel, caplog):
    kernel(refuses)
    config = tiny_config(HALF)
    for _ in range(2):
        kernels.try_fused_attention(config, jax.devices())
    (warning,) = caplog.messages
    assert "cuDNN is not detected. Going on without it" in warning
    Step(config, jax.devices()[:1]).single.trace()  # The kernel would raise.


def test_train_and_eval_refuse_a_failed_kernel_that_was_asked_for(kernel, tmp_path):
    kernel(refuses)
    config = tiny_config(HALF | {"memory.attention": "cudnn"})
    with pytest.raises(UserError, match=r"failed its trial.*Set memory\.attention to auto"):
        training.train(config, jax.devices()[:1], str(tmp_path / "run"))
    with pytest.raises(UserError, match="failed its trial"):
        offline._step(config, jax.devices()[:1])
