"""`ema_decay`, against an average of the saved weights."""

from pathlib import Path

import jax
import numpy as np
import pytest
from etils import epath
from support import TOY, tiny_distill

from jaxmem import export
from jaxmem.config import load_config
from jaxmem.errors import UserError
from jaxmem.loop import offline, training
from jaxmem.planner.breakdown import resident_parts
from jaxmem.step import ema
from jaxmem.step.builder import Step
from jaxmem.workdir.checkpoint import read_variables

KEYS = {"ema_decay": 0.75, "total_steps": 3, "ckpt_steps": 1, "ckpt_keep_last": 9}


def train(folder, keys, **options):
    return training.train(load_config(TOY, KEYS | keys), jax.devices()[:4], str(folder), **options)


def kernel(folder, step, averaged=False):
    return read_variables(epath.Path(folder), step, averaged)[1].params["head"]["kernel"]


@pytest.mark.parametrize(
    "keys",
    [
        {"spmd": "pmap"},
        {"memory.sharding": "optimizer"},
        {"memory.sharding": "fsdp", "memory.microbatch": 2},
    ],
)
def test_the_average_follows_the_weights_from_their_start(tmp_path, keys):
    train(tmp_path, keys)
    start = Step(load_config(TOY), jax.devices()[:1]).initializer.variables()
    wanted = np.float64(start.params["head"]["kernel"])
    for step in 1, 2, 3:
        wanted = 0.75 * wanted + 0.25 * kernel(tmp_path, step)
    np.testing.assert_allclose(kernel(tmp_path, 3, True), wanted, atol=1e-7)


@pytest.mark.parametrize("keeper", ["engine", "trainer"])
def test_eval_gives_the_logged_values_of_a_lora_run(tmp_path, keeper):
    """This trainer averages only the bias, so the kernel's adapters must stay on."""
    file = tmp_path / "own.py"
    text = Path(TOY).read_text()
    if keeper == "trainer":
        text = text.replace('state={"pixel_mean": jnp.zeros(())}', "state=start")
        text = text.replace('\n            state={"pixel_mean": batch["image"].mean()},', "")
        text += 'start = {"ema": {"head": {"bias": jnp.zeros(16)}}}\n'
    file.write_text(text)
    plain = dict(type="loss", data=dict(split="test[:8]"))
    keys = KEYS | {"evals": dict(last=plain, mean=plain | {"ema": True}), "lora.rank": 2}
    config = load_config(str(file), keys | {"ema_decay": 0.5 if keeper == "engine" else 0})
    logged = training.train(config, jax.devices()[:1], str(tmp_path / "run")).metrics
    again = offline.evaluate(config, jax.devices()[:1], str(tmp_path / "run"))
    assert again["mean/loss"] == pytest.approx(logged["mean/loss"], rel=1e-6)
    assert (logged["mean/loss"] == logged["last/loss"]) == (keeper == "trainer")


def test_evaluators_and_export_take_the_average(tmp_path):
    plain = dict(type="loss", data=dict(split="test[:8]"))
    keys = {"evals": dict(last=plain, mean=plain | {"ema": True})}
    logged, out = train(run := tmp_path / "run", keys).metrics, tmp_path / "mean.npz"
    assert logged["mean/loss"] != pytest.approx(logged["last/loss"], rel=1e-3)
    again = offline.evaluate(load_config(TOY, KEYS | keys), jax.devices()[:2], str(run))
    assert again.pop("step") == 3
    assert again == pytest.approx({name: logged[name] for name in again}, rel=1e-5)
    assert "mean/loss" in again
    export.main([f"--workdir={run}", "--format=npz", f"--out={out}", f"--trainer={TOY}", "--ema"])
    (name,) = (name for name in np.load(out) if name.endswith("head/kernel"))
    np.testing.assert_array_equal(np.load(out)[name], kernel(run, 3, True))
    with pytest.raises(UserError, match=r"evals\.mean\.ema needs an average"):
        train(tmp_path / "other", keys | {"ema_decay": 0})


def test_a_resume_may_start_and_drop_the_average(tmp_path):
    train(tmp_path, {"ema_decay": 0, "total_steps": 2})
    with pytest.raises(UserError, match=r"ema_decay: was 0\.0, is 0\.75"):
        train(tmp_path, {})
    train(tmp_path, {"memory.sharding": "optimizer"}, change_config=True)
    wanted = 0.75 * kernel(tmp_path, 2) + 0.25 * kernel(tmp_path, 3)
    np.testing.assert_allclose(kernel(tmp_path, 3, True), wanted, atol=1e-7)
    train(tmp_path, {"ema_decay": 0, "total_steps": 4}, change_config=True)
    with pytest.raises(UserError, match="holds no average"):
        kernel(tmp_path, 4, True)


def test_a_skipped_step_leaves_the_average():
    step = Step(load_config(TOY, KEYS), jax.devices()[:1])
    state = step.initializer.state()
    state = state._replace(
        variables=state.variables._replace(frozen={"gain": np.float32("nan")}),
        ema=jax.tree.map(lambda x: x * 0 + 7, state.ema),
    )
    batch = {name: np.ones(x.shape, x.dtype) for name, x in step.batches.whole.items()}
    controls = step.controls(0, 3, np.ones(step.optimizer.rate_count, np.float32))
    after, _ = jax.jit(step.single.step)(state, batch, controls)
    assert (after.ema["head/kernel"] == 7).all()


@pytest.mark.parametrize(("sharding", "shards"), [("replicate", 1), ("optimizer", 4), ("fsdp", 4)])
def test_the_plan_counts_only_what_is_trained(sharding, shards):
    keys = {"memory.sharding": sharding, "schedule": [(".*/bias", None), (".*", {})]}
    without, with_it = (
        resident_parts(Step(load_config(TOY, keys | {"ema_decay": x}), jax.devices()[:4]))
        for x in (0, 0.9)
    )
    assert with_it["ema_and_frozen"] - without["ema_and_frozen"] == 576 * 16 * 4 // shards


def test_the_decay_is_rescaled_with_the_batch():
    config = load_config(TOY, KEYS | {"reference_batch_size": 8})
    assert Step(config, jax.devices()[:1]).config.ema_decay == 0.75**2


def test_a_trainer_that_declares_the_key_keeps_the_only_average():
    step = Step(tiny_distill(), jax.devices()[:1])
    assert (step.config.ema_decay, step.state.ema) == (0.9999, {})
    assert [*ema.of(step.state.variables, {})] == step.optimizer.trained
