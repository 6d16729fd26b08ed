"""NaFlex: images at their own aspect ratios, within a budget of patches."""

import functools
import json

import jax
import numpy as np
import pytest
from jaxmem.trainers.contrastive import npz
from PIL import Image
from support import (
    assert_trees_close,
    controls,
    flags,
    only_in_full,
    random_batch,
    random_state,
    random_variables,
    read_metrics,
    tiny_config,
)
from weights_support import SQUARE, TEXTS, make_step, random_run, save_run, write_images

import jaxmem
import jaxmem.train
from jaxmem.config import load_config
from jaxmem.data import parse_pp
from jaxmem.errors import UserError
from jaxmem.models import patches
from jaxmem.runtime.hub import Repo, write_json
from jaxmem.step.builder import Step
from jaxmem.trainer import Context
from jaxmem.weights import inference_pp
from jaxmem.weights.exporting import export

TEXT_PP = 'tokenize(8,"bytes")|keep("image","labels")'
SHAPES = [(1, 1), (2, 3), (1, 900), (3000, 2), (7, 500), (64, 64), (333, 500), (481, 207)]


def naflex(budget=12, **more):
    """Returns overrides for a tiny model with a table of 4 × 4 positions."""
    pp = f"decode|resize_to_patches({budget},4)|value_range(-1,1)|{TEXT_PP}"
    keys = {"model.image.patch_size": 4, "model.image.max_patches": budget, "input.pp": pp}
    return SQUARE | keys | more


def noise(height, width, seed=0):
    return np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8)


def listed(image, budget, more=""):
    pipeline = parse_pp(f"resize_to_patches({budget},4){more}")
    return pipeline.device(pipeline.host({"image": image}, np.random.default_rng(0)))["image"]


def started(folder, arguments, keys=None):
    """Returns a workdir of `siglip_finetune.py` with the weights that it starts from."""
    config = load_config(f"configs/siglip_finetune.py:{arguments}", keys or {})
    return save_run(folder, config, Step(config, jax.devices()[:1]).initializer.pretrained())


@pytest.mark.parametrize("scaling", ["", "|value_range(1,-1)", "|clip_value_range"])
def test_the_grid_survives_any_scaling(scaling):
    grids = {(30, 40): (3, 4), (40, 20): (4, 2), (1, 900): (1, 12), (900, 1): (12, 1)}
    batch = np.stack([listed(noise(*sides), 12, scaling) for sides in grids])
    assert batch.dtype == (np.float32 if scaling else np.uint8)
    lengths, columns = jax.jit(patches.read_grids)(batch.astype(np.float32))
    assert lengths.tolist() == [rows * across for rows, across in grids.values()]
    assert columns.tolist() == [across for _, across in grids.values()]


def test_a_sliver_that_fits_at_no_scale_stays_within_the_budget():
    assert listed(np.zeros((1, 5_000_000, 3), np.uint8), 1).shape == (1, 18, 3)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"model.image.max_patches": 0}, "stands for a fixed resolution.*Set it to 12"),
        ({"model.image.max_patches": -1}, "max_patches must be at least 0"),
        ({"model.image.max_patches": 9}, r"needs resize_to_patches\(9,4\)"),
        ({"model.image.patch_size": 8}, r"needs resize_to_patches\(12,8\)"),
        ({"input.pp": SQUARE["input.pp"]}, r"needs resize_to_patches\(12,4\)"),
        ({"input.pp": "decode|resize_to_patches(0,4)"}, "max_patches is a positive integer"),
        ({"input.pp": "decode|resize_to_patches(12,4)|flip_lr"}, "flip_lr needs a picture"),
        ({"model.image.patch_size": (4, 2)}, "needs square patches"),
        ({"model.image.patch_dropout": 0.5}, "patch_dropout does not work"),
    ],
)
def test_mistakes_are_named(keys, message):
    with pytest.raises(UserError, match=message):
        make_step(naflex(**keys))


def test_the_weights_keep_trainings_budget_when_an_evaluator_has_another():
    trained = "decode|inception_crop()|resize_to_patches(12,4)"
    evals = dict(larger=dict(pp="decode|resize_to_patches(48,4)"))
    found = inference_pp(dict(input=dict(pp=trained), evals=evals))
    assert found == "decode()|resize_to_patches(12,4)"


def test_big_visions_naflex_file_is_refused_by_name(tmp_path):
    np.savez(tmp_path / "x.npz", **{"params/img/embedding/kernel": np.zeros((48, 8), np.float32)})
    with pytest.raises(UserError, match="big_vision's NaFlex"):
        npz.describe(str(tmp_path / "x.npz"))


@pytest.mark.parametrize(
    "image",
    [
        dict(pool_type="map"),
        only_in_full(dict(pool_type="gap", registers=2)),
        only_in_full(dict(pool_type="tok", registers=1)),
    ],
    ids=str,
)
def test_padding_changes_nothing_and_the_tables_own_grid_is_the_fixed_model(image):
    flexible = make_step(naflex(20) | {"model.image": image})
    fixed = make_step({"model.image": image | dict(patch_size=4)})
    variables = jax.device_put(random_variables(fixed))

    def embed(step, pixels):
        predict = jax.jit(lambda x: step.trainer.predict["image"](variables, x, Context()))
        return predict({"image": pixels[None] / 255})

    padded = listed(noise(16, 16), 20)
    padded[16:, :-2] = noise(4, 16, seed=1)
    np.testing.assert_allclose(embed(flexible, padded), embed(fixed, noise(16, 16)), atol=1e-6)
    with pytest.raises(UserError, match=r"takes patches.*in every pp string"):
        embed(flexible, noise(16, 16))


@functools.cache
def update(devices, lora, **memory):
    """Returns the change that a step of SGD makes to the weights, on images of many shapes."""
    keys = {"memory": memory, "optax_name": "identity", "optax": {}, "lr": 1.0, "lora.rank": lora}
    step = Step(tiny_config(naflex(**keys)), jax.devices()[:devices])
    images = [listed(noise(*sides, seed), 12) for seed, sides in enumerate(SHAPES * 2)]
    batch = random_batch(step) | {"image": np.stack(images)}
    run = step.runner({name: x.traced.lower().compile() for name, x in step.programs().items()})
    turns = list(step.batches.pieces)[: step.batches.pieces.passes]
    pieces = [{name: x[rows] for name, x in batch.items()} for rows in turns]
    state, _ = run(step.chunks.split(random_state(step)), step.batches.send(pieces), controls(step))
    after = jax.device_get(step.chunks.joined(state).variables.params)
    return jax.tree.map(np.subtract, after, random_variables(step).params)


@pytest.mark.full
@pytest.mark.parametrize(
    ("devices", "lora", "memory"),
    [
        (4, 0, dict(microbatch=2, remat="full", attention="blockwise", sharding="fsdp")),
        (2, 0, dict(microbatch=4, offload="inputs+activations+optimizer")),
        (2, 2, dict(microbatch=1, remat="dots", sharding="optimizer")),
    ],
    ids=str,
)
def test_levers_and_devices_leave_the_update_as_it_is(devices, lora, memory):
    plain = update(1, lora)
    assert lora or np.abs(plain["img"]["pos_embedding"]).min() > 0
    assert_trees_close(update(devices, lora, **memory), plain, 1e-4)


@pytest.mark.full
def test_a_fixed_model_becomes_naflex_and_every_export_reads_back_or_is_refused(tmp_path):
    fixed, _ = random_run(tmp_path / "fixed", {"model.image.patch_size": 4})
    square = Image.fromarray(noise(50, 50))
    images = [square, *write_images(tmp_path)]
    run = started(tmp_path / "run", f"model={fixed},max_patches=16")
    wanted = jaxmem.load(run).embed_images(images)
    before = jaxmem.load(fixed).embed_images(images)
    np.testing.assert_allclose(wanted[0], before[0], atol=1e-6)
    assert np.abs(wanted[1:] - before[1:]).max() > 1e-3

    for form, name in ("hf", "out"), ("npz", "out.npz"):
        export(run, form, str(tmp_path / name))
        found = jaxmem.load(tmp_path / name).embed_images(images)
        np.testing.assert_allclose(found, wanted, atol=1e-6)
    with pytest.raises(UserError, match="For NaFlex, use --format hf"):
        export(run, "open_clip", str(tmp_path / "refused"))

    back = started(tmp_path / "back", f"model={tmp_path / 'out'},max_patches=0")
    np.testing.assert_allclose(jaxmem.load(back).embed_images(images), before, atol=1e-6)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A small random `Siglip2Model` that `transformers` saved, with a tokenizer of bytes."""
    import torch
    import transformers

    root = tmp_path_factory.mktemp("naflex")
    folder = root / "model"
    export(random_run(root / "run", naflex())[0], "hf", str(folder))
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    for key in ("max_num_patches", "patch_size", "max_length"):
        del settings[key]
    write_json(folder / "tokenizer_config.json", settings)
    tower = dict(hidden_size=24, intermediate_size=40, num_hidden_layers=2, num_attention_heads=3)
    text = dict(vocab_size=260, max_position_embeddings=64, bos_token_id=0, eos_token_id=1)
    config = transformers.Siglip2Config(vision_config=tower, text_config=tower | text)
    torch.manual_seed(0)
    model = transformers.Siglip2Model(config)
    for x in model.parameters():  # Biases and norms too, which start as constants.
        x.data += 0.1 * torch.randn_like(x)
    model.vision_model.embeddings.position_embedding.weight.data *= 20  # So that they matter.
    model.save_pretrained(folder)
    transformers.Siglip2ImageProcessor().save_pretrained(folder)
    return folder


def assert_matches_transformers(source, theirs, adapter=None):
    import torch
    import transformers

    images = [Image.fromarray(noise(*sides)) for sides in SHAPES]
    model, info = transformers.AutoModel.from_pretrained(theirs, output_loading_info=True)
    assert not any(info.values())
    assert type(model) is transformers.Siglip2Model
    if adapter:
        import peft

        model = peft.PeftModel.from_pretrained(model, adapter)
    processor = transformers.AutoProcessor.from_pretrained(adapter or theirs)
    with torch.no_grad():
        out = model(**processor(images=images, text=TEXTS, return_tensors="pt"))
    ours = jaxmem.load(source)
    found = np.concatenate([ours.embed_images(images), ours.embed_texts(TEXTS)])
    cosines = np.sum(
        found.astype(float) * torch.cat([out.image_embeds, out.text_embeds]).numpy(), 1
    )
    print(f"largest 1 - cosine: {np.abs(1 - cosines).max():.1e}")
    assert cosines.min() > 0.9999


@pytest.mark.oracle
def test_embeddings_match_transformers_from_raw_images(saved):
    assert_matches_transformers(saved, saved)


@pytest.mark.oracle
@pytest.mark.full
@pytest.mark.parametrize(
    "arguments", ["max_patches=1", "max_patches=77,max_len=96", "max_patches=1024"]
)
def test_an_export_carries_its_budget_to_transformers(saved, tmp_path, arguments):
    run = started(tmp_path / "run", f"model={saved},{arguments}")
    export(run, "hf", str(tmp_path / "out"))
    assert_matches_transformers(run, tmp_path / "out")


@pytest.mark.oracle
@pytest.mark.full
@pytest.mark.parametrize(("family", "size"), [("siglip", 32_000), ("siglip2", 256_000)])
def test_an_export_keeps_a_released_tokenizer(tmp_path, family, size):
    tokenize = f'tokenize(64,"google/{family}-base-patch16-224")'
    pp = f'decode|resize_to_patches(12,4,"bicubic")|value_range(-1,1)|{tokenize}'
    keys = {"input.pp": pp, "model.text.max_len": 64, "model.text.vocab_size": size}
    run, _ = random_run(tmp_path / "run", naflex(**keys))
    export(run, "hf", str(tmp_path / "out"))
    assert_matches_transformers(run, tmp_path / "out")
    assert ("auto_map" in Repo(str(tmp_path / "out")).json("tokenizer_config.json")) == (
        size == 32_000
    )


@pytest.mark.oracle
@pytest.mark.full
def test_grids_are_those_of_transformers():
    from transformers.models.siglip2.image_processing_pil_siglip2 import (
        get_image_size_for_max_num_patches,
    )

    rng = np.random.default_rng(0)
    for height, width, budget in np.exp(rng.uniform(0, 7, (500, 3))).astype(int).tolist():
        sides = get_image_size_for_max_num_patches(height, width, 4, budget)
        marks = listed(np.zeros((height, width, 3), np.uint8), budget)[:, -2:, 0]
        assert np.count_nonzero(marks[:, 0]) == sides[0] * sides[1] // 16
        assert np.count_nonzero(marks[:, 1] == 0) == sides[1] // 4


@pytest.mark.oracle
@pytest.mark.full
def test_a_lora_run_trains_evaluates_and_exports_an_adapter(saved, tmp_path):
    for number, sides in enumerate(SHAPES * 2):
        folder = tmp_path / "data" / ("cat", "dog")[number % 2]
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(noise(*sides, number)).save(folder / f"{number}.png")
    data = dict(path=str(tmp_path / "data"))
    shared = dict(data=data, log_steps=2)
    pp = "decode|resize_to_patches(30)|value_range(-1,1)"  # Another budget than training's.
    evals = dict(
        retrieval=dict(type="retrieval", pp=pp, **shared),
        zeroshot=dict(type="zeroshot", pp=pp, **shared),
        probe=dict(type="probe", pp=pp, fit_data=data, **shared),
        loss=dict(type="loss", **shared),
    )
    keys = {"input.data": data, "input.batch_size": 8, "total_steps": 2, "lr": 0.01}
    keys |= {"lora.rank": 2, "evals": evals}
    run = tmp_path / "run"
    config = f"configs/siglip_finetune.py:model={saved},max_patches=20"
    assert not jaxmem.train.main(["--config", config, "--workdir", str(run), *flags(keys)])
    logged = json.dumps(read_metrics(run))
    assert all(name in logged for name in evals)
    assert "NaN" not in logged
    export(str(run), "peft", str(tmp_path / "adapter"))
    assert not Repo(str(tmp_path / "adapter")).find_optional("config.json")
    assert_matches_transformers(run, saved, adapter=tmp_path / "adapter")
