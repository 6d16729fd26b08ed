"""`--format peft` gives the run's model on top of its base, or says why it cannot."""

import json
import shutil

import jax
import numpy as np
import pytest
from etils import epath
from PIL import Image
from support import random_tree, tiny_ijepa
from test_folders_oracle import VISION, models, shaken  # noqa: F401  `models` is a fixture.
from weights_support import make_step, random_run, save_run, write_images

import jaxmem
from jaxmem import trees
from jaxmem.config import load_config
from jaxmem.errors import UserError
from jaxmem.runtime.hub import Repo, write_json
from jaxmem.step.builder import Step
from jaxmem.step.state import TrainState
from jaxmem.weights.exporting import export
from jaxmem.workdir.checkpointer import Checkpoints

TEXTS = ["a cat", "two"]
LORA = {"lora.rank": 2, "lora.alpha": 3}


def trained(step, seed=0):
    """Returns the pretrained variables, with other values in all layers that the run trains."""
    start = step.initializer.pretrained()
    random = trees.flatten(random_tree(step.state.variables.params, seed + 1))
    params = trees.flatten(start.params)
    for name, x in random.items():
        if params[name] is None:
            params[name] = x if name.endswith("lora_a") else np.zeros_like(x)
        if name in step.optimizer.trained:
            params[name] = np.where(step.optimizer._trains[name], x, params[name])
    return start._replace(params=trees.unflatten(params))


def lora_run(folder, spec, keys):
    step = Step(load_config(spec, LORA | {"evals": {}} | keys), jax.devices()[:1])
    return save_run(folder, step.config, trained(step))


def assert_same_directions(found, wanted, least=0.99999):
    found = np.asarray(found)
    cosines = (found * wanted).sum(1) / np.linalg.norm(found, axis=1)
    assert cosines.min() > least


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """A tiny SigLIP in the layout of `transformers`."""
    root = tmp_path_factory.mktemp("base")
    export(random_run(root / "run")[0], "hf", str(root / "hf"))
    return root / "hf"


def small_run(folder, base, keys=None):
    step = make_step(LORA | {"model_init": str(base)} | (keys or {}))
    return save_run(folder, step.config, trained(step))


def test_the_adapter_holds_only_what_changed_and_reads_back(base, tmp_path):
    keys = {"lora.targets": "txt/.*encoderblock_0/.*/query", "lora.whole": "t"}
    run = small_run(tmp_path / "run", base, keys)
    export(run, "peft", str(tmp_path / "adapter"))
    export(run, "hf", str(tmp_path / "whole"))
    adapter = Repo(str(tmp_path / "adapter"))
    layer = "base_model.model.text_model.encoder.layers.0.self_attn.q_proj"
    names = {f"{layer}.lora_A.weight", f"{layer}.lora_B.weight", "base_model.model.logit_scale"}
    assert adapter.tensors("adapter_model").keys() == names
    assert not adapter.find("model.safetensors")
    found = adapter.tensors()
    for name, x in Repo(str(tmp_path / "whole")).tensors().items():
        np.testing.assert_allclose(found[name], x, atol=1e-6, err_msg=name)
    with pytest.raises(UserError, match=r"has the model model\.safetensors"):
        export(run, "peft", str(base))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"lora.rank": 0}, "did not set lora.rank"),
        ({"model.image.res": 32, "input.pp": None}, "cannot change the resolution"),
        ({"lora.whole": "img|MlpBlock_0|Embed_0"}, "most of its weights differ"),
    ],
)
def test_what_no_adapter_can_hold_is_refused(base, tmp_path, keys, message):
    if "input.pp" in keys:
        keys = keys | {"input.pp": make_step().config.input.pp.replace("(16,", "(32,")}
    run = small_run(tmp_path / "run", base, keys)
    with pytest.raises(UserError, match=message):
        export(run, "peft", str(tmp_path / "adapter"))
    assert not (tmp_path / "adapter").exists()


def test_a_base_that_peft_cannot_use_is_refused(base, tmp_path):
    copy = shutil.copytree(base, tmp_path / "base")
    run = small_run(tmp_path / "run", copy)
    out = str(tmp_path / "adapter")
    config = json.loads((copy / "config.json").read_text())
    config["text_config"]["hidden_act"] = "quick_gelu"
    write_json(copy / "config.json", config)
    with pytest.raises(UserError, match=r"model\.text\.activation"):
        export(run, "peft", out)
    (copy / "config.json").rename(copy / "open_clip_config.json")
    with pytest.raises(UserError, match="layout of open_clip"):
        export(run, "peft", out)
    shutil.rmtree(copy)
    with pytest.raises(UserError, match="base model cannot be read"):
        export(run, "peft", out)
    with pytest.raises(UserError, match="started from the workdir"):
        export(small_run(tmp_path / "second", base.parent / "run"), "peft", out)


def test_a_trainer_without_the_hook_is_refused(tmp_path):
    variables = random_run(tmp_path / "other")[1]
    run = save_run(tmp_path / "run", tiny_ijepa(LORA), variables)
    for form, hook in ("peft", "hf_links"), ("open_clip", "export_open_clip"):
        with pytest.raises(UserError, match=f"ijepa defines no {hook}.* --format hf or npz"):
            export(run, form, str(tmp_path / "out"))


def test_the_step_and_the_average_are_those_asked_for(base, tmp_path):
    step = make_step(LORA | {"model_init": str(base), "lora.targets": "txt", "ema_decay": 0.9})
    run = save_run(tmp_path / "run", step.config, trained(step))
    means = trees.flatten(trained(step, seed=2).params)
    means = {name: means[name] for name in step.optimizer.trained}
    checkpoints = Checkpoints(epath.Path(run))
    checkpoints.save(4, TrainState(trained(step, seed=1), {}, means))
    checkpoints.wait()
    name = "text_model.head.weight"
    seen = set()
    for options in dict(which="3"), dict(), dict(ema=True):
        for form in "peft", "hf":
            export(run, form, str(tmp_path / form), **options)
        found, wanted = (Repo(str(tmp_path / form)).tensors()[name] for form in ("peft", "hf"))
        np.testing.assert_allclose(found, wanted, atol=1e-6)
        seen.add(wanted.tobytes())
    assert len(seen) == 3


@pytest.mark.oracle
@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "args", "keys"),
    [
        ("siglip", "", {}),
        ("siglip", "", {"lora.targets": "encoderblock_1|MAPHead_0/.*/value", "lora.alpha": 0}),
        ("siglip", "", {"lora.targets": "out", "loss.kind": "softmax"}),
        ("siglip", "", {"lora.whole": "t|b|bias|scale|probe|txt/head|pos_embedding"}),
        ("siglip", "", {"lora.whole": "MAPHead_0/.*/query|encoderblock_0/.*/key"}),
        ("siglip", ",max_len=12", {}),
        ("clip", "", {"lora.whole": "t|cls|img/embedding"}),
        ("clip", ",max_len=12", {"frozen_dtype": "bfloat16"}),
    ],
)
def test_peft_gives_the_runs_embeddings(models, name, args, keys, tmp_path):  # noqa: F811
    import peft
    import torch
    import transformers as hf

    spec = f"configs/siglip_finetune.py:model={models / name}{args}"
    run = lora_run(tmp_path / "run", spec, keys)
    out = str(tmp_path / "adapter")
    export(run, "peft", out)
    images = write_images(tmp_path)
    ours = jaxmem.load(run)
    wanted = ours.embed_images(images), ours.embed_texts(TEXTS)
    least = 0.9999 if "frozen_dtype" in keys else 0.99999

    tokenizer = hf.AutoTokenizer.from_pretrained(out)
    ids = tokenizer(TEXTS, padding="max_length", return_tensors="pt").input_ids
    pixels = hf.AutoImageProcessor.from_pretrained(out)([Image.open(x) for x in images])
    pixels = torch.tensor(np.stack(pixels.pixel_values))
    model = peft.PeftModel.from_pretrained(hf.AutoModel.from_pretrained(models / name), out)
    with torch.no_grad():
        for merge in False, True:
            model = model.merge_and_unload() if merge else model
            result = model(input_ids=ids, pixel_values=pixels)
            assert_same_directions(result.image_embeds, wanted[0], least)
            assert_same_directions(result.text_embeds, wanted[1], least)
    assert model.logit_scale.item() == ours.variables.params["t"][0]
    if "b" in ours.variables.params:
        assert model.logit_bias.item() == ours.variables.params["b"][0]

    back = jaxmem.load(out)
    assert_same_directions(back.embed_images(images), wanted[0], least)
    assert_same_directions(back.embed_texts(TEXTS), wanted[1], least)


@pytest.mark.oracle
@pytest.mark.full
def test_a_blended_adapter_gives_the_blended_model(models, tmp_path):  # noqa: F811
    import peft
    import transformers as hf

    spec = f"configs/siglip_finetune.py:model={models / 'siglip'}"
    run = lora_run(tmp_path / "run", spec, {"lora.whole": "t|b|txt/head", "loss.kind": "sigmoid"})
    export(run, "hf", str(tmp_path / "whole"))
    export(run, "peft", str(tmp_path / "half"), blend=0.5)
    base = hf.AutoModel.from_pretrained(models / "siglip")
    start = {name: x.clone() for name, x in base.state_dict().items()}
    end = hf.AutoModel.from_pretrained(tmp_path / "whole").state_dict()
    half = peft.PeftModel.from_pretrained(base, str(tmp_path / "half")).merge_and_unload()
    for name, x in half.state_dict().items():
        np.testing.assert_allclose(x, (start[name] + end[name]) / 2, atol=1e-5, err_msg=name)


@pytest.mark.oracle
@pytest.mark.full
@pytest.mark.parametrize("name", ["ViTForImageClassification", "ViTModel", "Dinov2Model", "siglip"])
def test_peft_gives_a_classifiers_logits(models, name, tmp_path):  # noqa: F811
    import peft
    import torch
    import transformers as hf

    folder = models / name
    if name != "siglip":
        kind = getattr(hf, name)
        shaken(kind(kind.config_class(**VISION))).save_pretrained(folder)
        processor = dict(image_processor_type="ViTImageProcessor", size=16)
        write_json(folder / "preprocessor_config.json", processor)
    keys = {"num_classes": 3, "lora.whole": "head|LayerNorm_0|out/bias"}
    run = lora_run(tmp_path / "run", f"configs/vit_finetune.py:model={folder}", keys)
    out = str(tmp_path / "adapter")
    export(run, "peft", out)
    export(run, "hf", str(tmp_path / "whole"))

    auto = hf.AutoModelForImageClassification
    config = hf.AutoConfig.from_pretrained(out)
    model = auto.from_pretrained(folder, config=config, ignore_mismatched_sizes=True)
    model = peft.PeftModel.from_pretrained(model, out)
    pixels = torch.randn(2, 3, 16, 16, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        wanted = auto.from_pretrained(tmp_path / "whole")(pixel_values=pixels).logits
        np.testing.assert_allclose(model(pixel_values=pixels).logits, wanted, atol=1e-4)

    images = write_images(tmp_path)
    ours, back = jaxmem.load(run), jaxmem.load(out)
    assert_same_directions(back.embed_images(images), ours.embed_images(images))
    heads = (x.variables.params["head"]["kernel"] for x in (ours, back))
    np.testing.assert_array_equal(*heads)
