"""`teacher`, from its stored weights to the student's gradients and exports."""

import io
import shutil

import jax
import numpy as np
import pytest
from loss_reference import dense, dense_distillation
from PIL import Image
from planning import by_settings, plan, spread
from support import (
    assert_trees_close,
    controls,
    only_in_full,
    random_variables,
    read_metrics,
    tiny_classify,
    tiny_config,
    train_steps,
)

import jaxmem
from jaxmem import export, train, trees
from jaxmem.config import plain
from jaxmem.data import encode_png
from jaxmem.errors import UserError
from jaxmem.planner.traced.arithmetic import flops
from jaxmem.step.builder import Step
from jaxmem.step.settings import with_data
from jaxmem.trainer import Context
from jaxmem.weights import npz, saved

TEACHER = {
    "model.image": dict(width=12, depth=2, res=(12, 36), patch_size=(6, 6), num_heads=2),
    "model.text": dict(width=12, depth=2, vocab_size=260, max_len=12, num_heads=2),
    "input.pp": 'decode|resize((12,36))|value_range(0,1)|tokenize(12,"bytes")',
}
"""Another width, resolution, scale of pixels and tokenizer than the student's."""


def stored(config, path):
    step = Step(config, jax.devices()[:1])
    npz.write(path, random_variables(step, seed=5), saved.describe_run(plain(config)))
    return str(path)


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    return stored(tiny_config(TEACHER), tmp_path_factory.mktemp("teacher") / "teacher.npz")


def make_step(teacher, overrides=None, devices=1):
    config = with_data(tiny_config({"teacher": teacher} | (overrides or {})))
    return Step(config, jax.devices()[:devices])


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "softened"), [("sigmoid", 0.0), only_in_full("softmax", 3.0)])
def test_the_step_matches_dense_losses_on_the_teachers_own_embeddings(teacher, kind, softened):
    loss = dict(kind=kind, distill=0.5, teacher_temperature=softened)
    step = make_step(teacher, {"loss": loss, "memory.microbatch": 2}, 4)
    rng = np.random.default_rng(0)
    files = [encode_png(rng.integers(256, size=(8, 24))) for _ in range(16)]
    words = ["one", "two six", "three", "four one", "five", "six two"]
    raw = [dict(image=file, caption=list(rng.choice(words, 3))) for file in files]
    examples = [step.pipeline.host(example, rng) for example in raw]
    batch = {name: np.stack([x[name] for x in examples]) for name in step.batches.whole}
    variables = random_variables(step)._replace(frozen=step.initializer.pretrained().frozen)
    actual = jax.jit(step.single.gradients)(variables, step.batches.put(batch), controls(step))

    tokenized = {w: step.pipeline.only("labels").host({"caption": w}, rng) for w in words}
    by_tokens = {tuple(x["labels"]): word for word, x in tokenized.items()}
    model = jaxmem.load(teacher)
    taught = (
        model.embed_images(Image.open(io.BytesIO(file)) for file in files),
        model.embed_texts(by_tokens[tuple(tokens)] for tokens in batch["labels"]),
        softened or np.exp(model.variables.params["t"][0]),
    )

    @jax.jit
    def towers(params):
        inputs = step.pipeline.device(jax.tree.map(jax.numpy.asarray, batch))
        given = variables._replace(params=params), inputs, Context()
        return step.trainer.predict["image"](*given), step.trainer.predict["text"](*given)

    z, pull_back = jax.vjp(towers, variables.params)
    t, b = np.exp(variables.params["t"][0]), variables.params.get("b", [0])[0]
    own, (*own_gradients, db), _ = dense(kind, *z, t, b)
    learned, gradients = dense_distillation(*z, t, *taught)
    dx, dy, dt = (np.float32(x + 0.5 * y) for x, y in zip(own_gradients, gradients, strict=True))
    expected = pull_back((dx, dy))[0] | {"t": np.array([t * dt])}
    expected |= {"b": np.array([db])} if kind == "sigmoid" else {}
    assert_trees_close(actual.params, trees.flatten(expected), 1e-4)
    assert actual.metrics["training_loss"] == pytest.approx(own + 0.5 * learned, rel=1e-4)
    assert actual.metrics["loss/distillation"] == pytest.approx(learned, rel=1e-4)


@pytest.mark.full
@pytest.mark.parametrize("offload", ["none", "inputs"])
def test_it_runs_once_for_each_example_with_microbatches(teacher, offload):
    def added(memory):
        steps = (make_step(source, {"memory": memory}) for source in (teacher, None))
        taught, alone = (
            sum(x.calls * flops(x.traced) for x in s.programs().values()) for s in steps
        )
        return taught - alone

    assert added(dict(microbatch=4, offload=offload)) == added({}) > 0


@pytest.mark.full
@pytest.mark.parametrize(
    ("model", "levers"),
    [
        ({}, {"memory.microbatch": 2, "memory.offload": "inputs+optimizer"}),
        ({"loss.negatives": 1}, {"loss.collective": "psum", "spmd": "pmap"}),
        ({"lora.rank": 2}, {"memory": dict(sharding="fsdp", remat="full", microbatch=2)}),
    ],
)
def test_levers_and_devices_change_nothing(teacher, model, levers):
    plain_state, plain_metrics = train_steps(make_step(teacher, model))
    state, metrics = train_steps(make_step(teacher, model | levers, devices=4))
    assert metrics["training_loss"] == pytest.approx(plain_metrics["training_loss"], rel=1e-5)
    assert_trees_close(state.optimizer, plain_state.optimizer, 1e-4)


def test_teachers_that_cannot_serve_are_refused(teacher, tmp_path):
    with pytest.raises(UserError, match="has no text tower"):
        make_step(stored(tiny_classify(), tmp_path / "classifier.npz"))
    with pytest.raises(UserError, match=r"loss\.distill=0"):
        make_step(teacher, {"loss.distill": 0})
    with pytest.raises(UserError, match=r"teacher must be an image-text model.*gone\.npz"):
        make_step(str(tmp_path / "gone.npz"))
    with pytest.raises(UserError, match="Unknown config key 'teacher'"):
        tiny_classify({"teacher": teacher})


@pytest.mark.full
def test_a_student_resumes_loads_and_exports_once_its_teacher_is_gone(teacher, tmp_path):
    copy, run = shutil.copy(teacher, tmp_path), str(tmp_path / "run")
    start = stored(tiny_config(), tmp_path / "start.npz")
    keys = {"teacher": copy, "model_init": start, "total_steps": 2, "fake_devices": 0}
    jaxmem.run(tiny_config(keys), run)
    with pytest.raises(UserError, match="keeps its teacher"):
        jaxmem.run(tiny_config(keys | {"teacher": teacher}), run, change_config=True)
    (tmp_path / "teacher.npz").unlink()
    train.main([f"--workdir={run}", "--config.total_steps=3"])
    assert read_metrics(run)[-1]["step"] == 3
    assert read_metrics(run)[-1]["loss/distillation"] > 0

    out = str(tmp_path / "student.npz")
    export.main([f"--workdir={run}", f"--out={out}", "--format=npz", "--blend=0.5"])
    assert not npz.read(out).frozen
    for source in run, out:
        model = jaxmem.load(source)
        assert not model.variables.frozen
        assert model.embed_texts(["one"]).shape == (1, 8)


@pytest.mark.full
@pytest.mark.compiler
@pytest.mark.usefixtures("default_generator")
def test_the_loss_stays_flat_on_h100():
    flags = "--only=loss", "--vary=loss.collective=ppermute,psum", "--per_device_batch=4096"
    rows = plan("configs/siglip_distill.py", *flags, "--target=h100:8,256")
    assert len(rows) == 4
    for sizes in by_settings(rows, "loss_bytes").values():
        assert spread(sizes) <= 0.02
