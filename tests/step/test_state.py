"""What a step does with a user's variables: narrow dtypes, and changes of state."""

import jax
import numpy as np
import pytest
from support import TOY, controls, random_batch, read_metrics

from jaxmem.config import load_config
from jaxmem.errors import RunFailed
from jaxmem.loop import training
from jaxmem.step.builder import Step

VARIANT = """
import dataclasses, jax, jax.numpy as jnp, toy_trainer
from jaxmem.trainer import Mean, Sum

KEYS = toy_trainer.KEYS

def build(config):
    toy = toy_trainer.build(config)

    def init(key):
        variables = toy.init(key)
        params = jax.tree.map(lambda x: x.astype({dtype!r}), variables.params)
        state = dict(seen=jnp.int32(2**24 + 1), steps=jnp.int32(12345), least=jnp.float32("inf"))
        state |= dict(weighted=jnp.zeros(()), by_class=jnp.full((16, 64), -1.0))
        return variables._replace(params=params, state=state)

    def loss(variables, logits, batch, ctx):
        x, w = batch["image"].mean((1, 2, 3)), batch["labels"][:, 1]
        member = jax.nn.one_hot(batch["labels"][:, 0], 16)
        state = dict(
            seen=Sum(len(x)),
            steps=variables.state["steps"] + 1,
            weighted=Mean(x @ w, w.sum()),
            by_class=Mean(jnp.outer(x @ member, jnp.ones(64)), member.sum(0)[:, None]),
        )
        return toy.loss(variables, logits, batch, ctx)._replace(state=state)

    return dataclasses.replace(toy, init=init, loss=loss)
"""


def variant(folder, dtype="float32", **overrides):
    (file := folder / "variant.py").write_text(VARIANT.format(dtype=dtype))
    return load_config(TOY, {"trainer": str(file)} | overrides)


@pytest.mark.parametrize(
    ("devices", "memory"), [(1, {}), (3, dict(microbatch=2)), (4, dict(sharding="fsdp"))]
)
def test_state_does_not_depend_on_how_the_batch_is_split(tmp_path, devices, memory):
    config = variant(tmp_path, memory=memory, input=dict(batch_size=12))
    step = Step(config, jax.devices()[:devices])
    batch = random_batch(step)
    new, _ = (
        step.single.trace()
        .lower()
        .compile()(step.initializer.state(), step.batches.put(batch), controls(step))
    )
    state = jax.device_get(new.variables.state)

    x, (classes, w) = batch["image"].mean((1, 2, 3)) / 127.5 - 1, batch["labels"].T[:2]
    assert (state["seen"], state["steps"]) == (2**24 + 13, 12346)
    assert state["weighted"] == pytest.approx(x @ w / w.sum(), abs=1e-6)
    by_class = [x[classes == i].mean() if i in classes else -1 for i in range(16)]
    np.testing.assert_allclose(state["by_class"][:, -1], by_class, atol=1e-6)


@pytest.mark.slow
def test_parameters_in_bfloat16_train_and_resume_like_those_in_float32(tmp_path):
    def losses(dtype):
        (folder := tmp_path / dtype).mkdir()
        for steps in 3, 6:
            config = variant(folder, dtype, total_steps=steps, schedule={}, grad_clip_norm=1.0)
            training.train(config, jax.devices()[:2], str(folder / "run"))
        return [line["training_loss"] for line in read_metrics(folder / "run")]

    assert losses("bfloat16") == pytest.approx(losses("float32"), rel=0.02)


@pytest.mark.parametrize("change", [{"lr": 1e39}, {"optax.eps": 0.0, "optax.b2": 0.0}])
def test_weights_that_are_not_finite_are_never_saved(tmp_path, change):
    """Without epsilon, the first pixel that no example of the batch has lit gives 0 / 0."""
    pp = 'decode|value_range(0,1)|tokenize(4,"digits")|keep("image","labels")'
    keys = {"ckpt_steps": 1, "ckpt_keep_last": 1, "schedule": {}, "input.pp": pp}
    training.train(load_config(TOY, keys | {"total_steps": 1}), jax.devices()[:1], str(tmp_path))
    with pytest.raises(RunFailed, match=r"params/head/\w+ is not finite after step 2"):
        training.train(
            load_config(TOY, keys | change), jax.devices()[:1], str(tmp_path), change_config=True
        )
    assert [x.name for x in (tmp_path / "checkpoints").iterdir()] == ["1"]
