"""A small random Stable Diffusion in the real layout, against diffusers. JAX runs op by op here."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jaxmem.trainers.distill.diffusion import Diffusion
from support import assert_trees_close, only_in_full, relative_error
from weights_support import save_run, write_clip_tokenizer

from jaxmem import model_keys
from jaxmem.config import load_config
from jaxmem.errors import UserError
from jaxmem.step.builder import Step
from jaxmem.trainer import Context
from jaxmem.weights.exporting import export

pytestmark = pytest.mark.oracle
KEYS = jax.random.split(jax.random.key(0), 2)
IMAGE = jnp.float32(np.random.default_rng(0).uniform(-1, 1, (2, 16, 16, 3)))
PROMPTS = ["A cat!", "two"]


def to_torch(x):
    import torch

    return torch.tensor(np.asarray(x)).permute(0, 3, 1, 2)


def their_unet(stages=3, attended=2, **changes):
    import diffusers

    kinds = ["CrossAttn"] * attended + [""] * (stages - attended)
    return diffusers.UNet2DConditionModel(
        sample_size=8,
        block_out_channels=(8, 16, 16)[:stages],
        down_block_types=[f"{kind}DownBlock2D" for kind in kinds],
        up_block_types=[f"{kind}UpBlock2D" for kind in kinds[::-1]],
        attention_head_dim=2,
        cross_attention_dim=12,
        norm_num_groups=4,
        **changes,
    ).requires_grad_(False)


@pytest.fixture(scope="module")
def pipeline(tmp_path_factory):
    import diffusers
    import safetensors.torch
    import torch
    import transformers

    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp("pipeline")
    (folder / "tokenizer").mkdir()
    vocabulary = write_clip_tokenizer(folder / "tokenizer")
    sizes = dict(hidden_size=12, intermediate_size=20, num_hidden_layers=2, num_attention_heads=2)
    text = transformers.CLIPTextConfig(
        **sizes, vocab_size=len(vocabulary), max_position_embeddings=7
    )
    networks = dict(
        unet=their_unet(),
        text_encoder=transformers.CLIPTextModel(text),
        vae=diffusers.AutoencoderKL(
            block_out_channels=(4, 8),
            down_block_types=["DownEncoderBlock2D"] * 2,
            up_block_types=["UpDecoderBlock2D"] * 2,
            norm_num_groups=2,
            scaling_factor=0.5,
        ),
    )
    for network in networks.values():
        for weight in network.requires_grad_(False).eval().parameters():
            weight += 0.05 * torch.randn_like(weight)
    theirs = diffusers.StableDiffusionPipeline(
        **networks,
        tokenizer=transformers.CLIPTokenizer.from_pretrained(
            folder / "tokenizer", model_max_length=7
        ),
        scheduler=diffusers.PNDMScheduler(
            beta_start=0.00085,
            beta_end=0.012,
            beta_schedule="scaled_linear",
            skip_prk_steps=True,
            steps_offset=1,
        ),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )
    theirs.save_pretrained(folder)
    # As in the released file.
    old = {"to_q": "query", "to_k": "key", "to_v": "value", "to_out.0": "proj_attn"}
    tensors = {
        re.sub("|".join(old), lambda m: old[m[0]], k): x for k, x in theirs.vae.state_dict().items()
    }
    safetensors.torch.save_file(tensors, folder / "vae" / "diffusion_pytorch_model.safetensors")
    return theirs, folder


@functools.cache
def ours(folder, student):
    overrides = {"dtype": "float32", "memory.remat": "none", "memory.attention": "xla"}
    config = load_config(f"configs/distill_sd14.py:teacher={folder},student={student}", overrides)
    step = Step(config, jax.devices()[:1])
    return step, step.initializer.pretrained(), Diffusion(config.model, model_keys.compute(config))


def tokens(step, texts):
    pipeline = step.pipeline.only("labels")
    return jnp.stack([pipeline.host({"caption": text}, None)["labels"] for text in texts])


def their_student(teacher, size):
    """Copies the weights as the paper describes."""
    middle = {} if size == "base" else dict(mid_block_type=None)
    student = their_unet(2 if size == "tiny" else 3, layers_per_block=1, **middle)

    def source(name):
        name = re.sub(r"(up_blocks\.\d\.\w+)\.1\.", r"\1.2.", name)
        return re.sub(r"(?<=up_blocks\.)\d", lambda m: str(int(m[0]) + (size == "tiny")), name)

    student.load_state_dict({k: teacher.state_dict()[source(k)] for k in student.state_dict()})
    return student


def with_features(unet, names, *inputs):
    found = {}

    def keep(name, _, __, output):
        found[name] = output[0] if isinstance(output, tuple) else output

    hooks = [unet.get_submodule(x).register_forward_hook(functools.partial(keep, x)) for x in names]
    output = unet(*inputs).sample
    for hook in hooks:
        hook.remove()
    return output, [found[name] for name in names]


def test_the_vae_matches(pipeline):
    theirs, (_, variables, model) = pipeline[0], ours(pipeline[1], "base")
    posterior = theirs.vae.encode(to_torch(IMAGE)).latent_dist
    latent = model.encode(variables.frozen, IMAGE, KEYS)
    expected = 0.5 * (posterior.mean + posterior.std * to_torch(model.noise(KEYS)))
    assert relative_error(to_torch(latent), expected) < 1e-4
    decoded = jax.jit(model.decoder.apply)({"params": variables.frozen["vae"]["decoder"]}, latent)
    assert relative_error(to_torch(decoded), theirs.vae.decode(to_torch(latent)).sample) < 1e-4


@pytest.mark.parametrize("size", ["base", only_in_full("small"), only_in_full("tiny")])
def test_the_unets_their_losses_and_the_export_match(pipeline, size, tmp_path):
    import diffusers
    import torch

    theirs, (step, variables, model) = pipeline[0], ours(pipeline[1], size)
    labels, frozen = tokens(step, PROMPTS), variables.frozen
    text = theirs.encode_prompt(PROMPTS, "cpu", 1, False)[0]
    assert relative_error(model.embed(frozen, labels, None), text) < 1e-4

    noisy, timestep, noise = model.corrupt(frozen, IMAGE, KEYS)
    inputs = to_torch(noisy), torch.tensor(np.asarray(timestep)), text
    names = taught = [f"{side}_blocks.{i}" for side in ("down", "up") for i in range(3)]
    if size == "tiny":
        names = [
            "down_blocks.0",
            "down_blocks.1.attentions.0.proj_out",
            "up_blocks.0",
            "up_blocks.1",
        ]
        taught = [
            "down_blocks.0",
            "down_blocks.1.attentions.1.proj_out",
            "up_blocks.1",
            "up_blocks.2",
        ]
    guess, features = with_features(their_student(theirs.unet, size), names, *inputs)
    target, wanted = with_features(theirs.unet, taught, *inputs)
    for unet, params, expected in (
        (model.student, variables.params, guess),
        (model.teacher, frozen["teacher"], target),
    ):
        found, _ = unet.apply({"params": params}, noisy, timestep, jnp.asarray(text))
        assert relative_error(to_torch(found), expected) < 1e-4

    mse = torch.nn.functional.mse_loss
    expected = dict(denoising=mse(guess, to_torch(noise)), output=mse(guess, target))
    expected["feature"] = sum(map(mse, features, wanted))
    batch = dict(image=IMAGE, labels=labels)
    terms = step.trainer.forward(variables, batch, Context(KEYS))
    loss = step.trainer.loss(variables, terms, batch, Context(KEYS))
    for name, value in expected.items():
        assert relative_error(np.divide(*loss.metrics[f"loss/{name}"]), value) < 1e-4
    assert relative_error(np.divide(*loss.value), sum(expected.values())) < 1e-4

    only_ema = variables._replace(params=jax.tree.map(np.zeros_like, variables.params))
    export(save_run(tmp_path / "run", step.config, only_ema), "hf", str(tmp_path / "out"))
    again = diffusers.UNet2DConditionModel.from_pretrained(tmp_path / "out", subfolder="unet")
    assert relative_error(again(*inputs).sample.detach(), guess) < 1e-6


@pytest.mark.full
def test_samples_are_those_of_the_exported_pipeline(pipeline, tmp_path):
    import diffusers

    theirs, (step, variables, model) = pipeline[0], ours(pipeline[1], "tiny")
    export(save_run(tmp_path / "run", step.config, variables), "hf", str(tmp_path / "out"))
    student = diffusers.DiffusionPipeline.from_pretrained(tmp_path / "out")
    teacher = diffusers.StableDiffusionPipeline(
        **theirs.components
        | {
            "scheduler": diffusers.DDIMScheduler.from_config(
                theirs.scheduler.config, set_alpha_to_one=False
            )
        }
    )
    batch = dict(labels=tokens(step, PROMPTS), empty=tokens(step, ["", ""]), seed=np.uint32([3, 4]))
    batch |= dict(guidance=np.float32([2, 2]), steps=jnp.int32([4, 4]))
    with jax.disable_jit():
        pictures = step.trainer.predict["samples"](variables, batch, Context())
    noise = to_torch(model.noise(jax.vmap(jax.random.key)(batch["seed"])))
    for row, drawer in enumerate((teacher, student)):
        options = dict(num_inference_steps=4, guidance_scale=2, latents=noise, output_type="np")
        expected = 255 * drawer(PROMPTS, **options).images
        assert expected.std() > 10
        assert np.abs(pictures[:, row] - expected).max() < 0.6


def test_a_pipeline_of_other_sizes_says_what_to_set(pipeline):
    step = ours(pipeline[1], "base")[0]
    config = load_config(
        f"configs/distill_sd14.py:teacher={pipeline[1]}", {"model.unet.num_heads": 4}
    )
    assert step.config.model.unet.num_heads == 2
    with pytest.raises(UserError, match=r"model\.unet\.num_heads=2"):
        Step(config, jax.devices()[:1]).initializer.pretrained()


def save_student(pipeline, size, folder):
    """Saves a pipeline whose U-Net is a student that has moved away from the teacher."""
    import diffusers
    import torch

    unet = their_student(pipeline[0].unet, size)
    for weight in unet.parameters():
        weight += 0.05 * torch.randn_like(weight)
    components = pipeline[0].components | dict(unet=unet, requires_safety_checker=False)
    diffusers.StableDiffusionPipeline(**components).save_pretrained(folder)
    return unet


def assert_is(theirs, unet, params):
    import torch

    rng = np.random.default_rng(0)
    latent, text = (jnp.float32(rng.normal(size=x)) for x in ((2, 8, 8, 4), (2, 7, 12)))
    found, _ = unet.apply({"params": params}, latent, jnp.int32([5, 700]), text)
    expected = theirs(to_torch(latent), torch.tensor([5, 700]), torch.tensor(np.asarray(text)))
    assert relative_error(to_torch(found), expected.sample) < 1e-4


@pytest.mark.full
@pytest.mark.parametrize("size", ["base", "small", "tiny"])
def test_a_released_student_goes_on_training_and_its_export_loads_back(pipeline, size, tmp_path):
    theirs = save_student(pipeline, size, tmp_path / "student")
    step, variables, model = ours(pipeline[1], tmp_path / "student")
    assert_is(theirs, model.student, variables.params)
    assert_trees_close(variables.frozen, ours(pipeline[1], size)[1].frozen, 0)

    export(save_run(tmp_path / "run", step.config, variables), "hf", str(tmp_path / "out"))
    for source in "student", "out":
        _, alone, again = ours(tmp_path / source, "none")
        assert again.student.size == size
        assert_trees_close(alone.params, variables.params, 0)


@pytest.mark.full
def test_a_released_student_teaches_a_smaller_one(pipeline, tmp_path):
    theirs = save_student(pipeline, "base", tmp_path)
    step, variables, model = ours(tmp_path, "tiny")
    assert_is(theirs, model.teacher, variables.frozen["teacher"])
    tiny, weights = their_unet(2, layers_per_block=1, mid_block_type=None), theirs.state_dict()
    later = functools.partial(re.sub, r"(?<=up_blocks\.)\d", lambda m: str(int(m[0]) + 1))
    tiny.load_state_dict({name: weights[later(name)] for name in tiny.state_dict()})
    assert_is(tiny, model.student, variables.params)
    batch = dict(image=IMAGE, labels=tokens(step, PROMPTS))
    assert step.trainer.forward(variables, batch, Context(KEYS))["feature"].min() > 0

    config = load_config(
        f"configs/distill_sd14.py:teacher={pipeline[1]}", {"model_init": str(tmp_path)}
    )
    with pytest.raises(UserError, match=r"(?s)teacher=PIPELINE.*model\.teacher=base"):
        Step(config, jax.devices()[:1]).initializer.pretrained()
