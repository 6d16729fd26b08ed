"""Fifty steps of the recipe in docs/porting.md, against fifty of open_clip's own `main`."""

import itertools
import json

import numpy as np
import open_clip_env
import pytest
from support import flags, read_metrics

from jaxmem import train
from jaxmem.data import encode_png, open_source, register_source
from jaxmem.weights import describe

pytestmark = [pytest.mark.oracle, pytest.mark.full]

COLOURS = ["red", "green", "blue", "pink", "grey", "brown", "white", "gold"]
THINGS = ["boat", "chair", "cup", "dog", "kettle", "kite", "lamp", "tree"]
THEIR_FLAGS = [
    *("--batch-size=32", "--epochs=10", "--warmup=10", "--lr=5e-4", "--wd=0.2"),
    *("--beta1=0.9", "--beta2=0.98", "--eps=1e-6", "--grad-clip-norm=1", "--precision=fp32"),
    *("--aug-cfg", "scale=(1.0,1.0)"),  # The random crop then takes the whole image.
]
RECIPE = {
    "input.batch_size": 32,
    "memory.microbatch": 4,
    "total_epochs": 10,
    "schedule": dict(decay_type="cosine", warmup_steps=10, warmup_offset=1),
    "lr": 5e-4,
    "wd": 0.2,
    "wd_mode": "adamw",
    "wd_mults": [(".*/(kernel|embedding|pos_embedding|cls_pos_embedding|probe)", 1.0)],
    "optax": dict(b1=0.9, b2=0.98, eps=1e-6),
    "grad_clip_norm": 1.0,
    "dtype": "float32",
    "model.temperature_max": 100.0,
    "loss.duplicates": "negative",
    "input.data.holdout": 0,
}
SCORES = {
    "z/0shot/things_accuracy": "imagenet-zeroshot-val-top1",
    **{f"z/retr/heldout_img2txt_recall@{k}": f"image_to_text_R@{k}" for k in (1, 5, 10)},
    **{f"z/retr/heldout_txt2img_recall@{k}": f"text_to_image_R@{k}" for k in (1, 5, 10)},
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Noisy patterns in colours, and open_clip's runs on them. No two test captions are alike."""
    folder = tmp_path_factory.mktemp("open_clip")
    rng = np.random.default_rng(0)
    colours = dict(zip(COLOURS, rng.uniform(0, 120, (8, 3)), strict=True))
    patterns = dict(zip(THINGS, rng.uniform(0, 100, (8, 8, 8, 1)), strict=True))
    kinds = list(itertools.product(COLOURS, THINGS))
    for split, chosen in ("train", rng.choice(kinds, 160)), ("val", kinds):
        rows = ["filepath,title"]
        for number, (colour, thing) in enumerate(chosen):
            noise = rng.uniform(0, 35, (32, 32, 3))
            pixels = colours[colour] + np.tile(patterns[thing], (4, 4, 1)) + noise
            path = folder / split / thing / f"{number}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(encode_png(pixels.astype(np.uint8)))
            rows.append(f"{path},a {colour} {thing}")
        (folder / f"{split}.csv").write_text("\n".join(rows) + "\n")
    (folder / "templates.txt").write_text("".join(f"a {colour} {{}}\n" for colour in COLOURS))
    open_clip_env.run("train_small_models.py", folder, *THEIR_FLAGS)
    return folder


class InTheirOrder(list):
    """Examples that training takes in the order in which open_clip drew them."""

    def __init__(self, examples, rows):
        super().__init__(examples)
        self.rows = rows

    def record_at(self, seed, position):
        return self.rows[position % len(self.rows)]


def their_notes(folder, model):
    return json.loads((folder / "logs" / model / "notes.json").read_text())


def our_metrics(folder, model, workdir, changes):
    """Trains on four devices, and returns a function from a metric's name to all its values."""
    table = open_source(dict(path=str(folder / "train.csv")))
    examples = InTheirOrder(table.read(range(len(table))), their_notes(folder, model)["rows"])
    register_source("in_their_order")(lambda _: examples)
    things = dict(
        type="zeroshot",
        data=dict(path=str(folder / "val")),
        pp=describe(str(folder / model))["input"]["pp"],
        templates=str(folder / "templates.txt"),
        log_epochs=2,
    )
    setting = {
        "loss.kind": "sigmoid" if model == "siglip" else "softmax",
        "input.data.name": "in_their_order",
        "input.workers": 0,
        "log_training_steps": 1,
        "evals.heldout.data": dict(path=str(folder / "val.csv")),
        "evals.things": things,
    }
    config = f"--config=configs/siglip_finetune.py:model={folder / model}"
    overrides = flags(RECIPE | setting | changes)
    assert train.main([config, *overrides, "--fake_devices=4", f"--workdir={workdir}"]) == 0
    lines = [line for line in read_metrics(workdir) if line["step"]]
    return lambda name: np.array([line[name] for line in lines if name in line])


@pytest.mark.parametrize("model", ["clip", "siglip"])
def test_losses_and_scores_are_open_clips(folder, tmp_path, model):
    notes = their_notes(folder, model)
    assert len(notes["losses"]) == 50
    assert np.mean(np.array(notes["norms"]) > 1) > 0.5, "Clipping must act."
    ours = our_metrics(folder, model, tmp_path, {})
    gap = np.abs(ours("training_loss") - notes["losses"]).max()
    print(f"{model}: from {notes['losses'][0]:.3f} to {notes['losses'][-1]:.3f}, within {gap:.1e}")
    assert gap < 1e-4
    np.testing.assert_allclose(ours("l2_grads"), notes["norms"], rtol=1e-3)
    if model == "clip":
        np.testing.assert_allclose(ours("temperature")[:2], [110, 100], rtol=1e-6)

    results = (folder / "logs" / model / "checkpoints" / "results.jsonl").read_text()
    epochs = [json.loads(line) for line in results.splitlines()]
    for name, their_name in SCORES.items():
        theirs = [epoch[their_name] for epoch in epochs if their_name in epoch]
        assert len(set(theirs)) > 1, "A score that never changes would prove little."
        assert ours(name)[-1] == pytest.approx(theirs[-1], abs=1e-4), name
        # On the way, rounding may swap two of the 64 candidates whose cosines nearly tie.
        np.testing.assert_allclose(ours(name), theirs, atol=1.01 / 64, rtol=0, err_msg=name)


@pytest.mark.parametrize(
    ("model", "change"),
    [
        ("clip", {"wd_mults": [(".*/kernel", 1.0)]}),
        ("clip", {"model.temperature_max": 0.0}),
        ("siglip", {"schedule.warmup_offset": 0}),
        ("siglip", {"grad_clip_norm": 0.0}),
    ],
)
def test_another_recipe_does_not_match(folder, tmp_path, model, change):
    ours = our_metrics(folder, model, tmp_path, change)
    gap = np.abs(ours("training_loss") - their_notes(folder, model)["losses"]).max()
    print(f"{model} with {change}: {gap:.1e}")
    assert gap > 1e-4
