"""Released BERT, XLM-RoBERTa and ViT as towers, against `transformers`."""

# Imported now, because it finds its cache on import, and conftest.py later moves XDG_CACHE_HOME.
import huggingface_hub.constants  # noqa: F401
import jax
import numpy as np
import pytest

from jaxmem.config.load import override
from jaxmem.data import parse_pp
from jaxmem.step.settings import build_trainer
from jaxmem.trainer import Context

pytestmark = [pytest.mark.oracle, pytest.mark.full]
BERT, XLM_ROBERTA = "google-bert/bert-base-uncased", "FacebookAI/xlm-roberta-base"
TEXTS = [
    "A man's dog, unbelievably wet!",
    "Ein Café in München",
    "一只猫在沙发上",
    "",
    "a caption that goes on and on, " * 5,
]


def embed(model, part, source, batch):
    """Returns the unit vectors of one tower without a head."""
    model |= dict(out_dim=(None, None))
    trainer = build_trainer(override(dict(trainer="contrastive", model=model), {}))
    shapes = jax.eval_shape(trainer.init, jax.random.key(0))
    variables = trainer.load_pretrained(shapes, {part: source})
    name = "img" if part == "image" else "txt"
    inputs = jax.device_put((variables._replace(params={name: variables.params[name]}), batch))
    return np.asarray(trainer.predict[part](*inputs, Context()))


def assert_same_directions(ours, theirs):
    theirs = theirs.detach().numpy()
    theirs = theirs / np.linalg.norm(theirs, axis=1, keepdims=True)
    np.testing.assert_allclose(ours, theirs, atol=1e-5)


@pytest.mark.parametrize(
    ("source", "pp", "keys"),
    [
        (BERT, f"bert_tokenize({BERT!r}, 16)", dict(vocab_size=30_522)),
        (BERT, f"tokenize(16, {BERT!r})", dict(vocab_size=30_522, pool_type="mean")),
        (
            XLM_ROBERTA,
            f"tokenize(16, {XLM_ROBERTA!r}, lower=False)",
            dict(vocab_size=250_002, epsilon=1e-5),
        ),
    ],
)
def test_texts_are_embedded_as_in_transformers(source, pp, keys):
    import transformers

    rng = np.random.default_rng(0)
    tokens = np.stack([parse_pp(pp).host({"caption": text}, rng)["labels"] for text in TEXTS])
    ours = embed(dict(text=dict(form="bert", **keys)), "text", source, {"labels": tokens})

    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    has_end = pp.startswith("tokenize")  # big_vision's op puts no [SEP] after a text.
    inputs = tokenizer(
        TEXTS if has_end else [f"[CLS] {text}" for text in TEXTS],
        add_special_tokens=has_end,
        padding="max_length",
        truncation=True,
        max_length=16,
        return_tensors="pt",
    )
    states = transformers.AutoModel.from_pretrained(source)(**inputs).last_hidden_state
    sums = (states * inputs.attention_mask[..., None]).sum(1)
    assert_same_directions(ours, sums if "pool_type" in keys else states[:, 0])


def test_images_are_embedded_as_in_transformers():
    import torch
    import transformers

    source = "google/vit-base-patch16-224"
    pixels = np.random.default_rng(0).uniform(-1, 1, (1, 224, 224, 3)).astype("f4")
    image = dict(pool_type="tok", activation="gelu", epsilon=1e-12)
    ours = embed(dict(image=image), "image", source, {"image": pixels})
    theirs = transformers.ViTModel.from_pretrained(source)(torch.tensor(pixels).permute(0, 3, 1, 2))
    assert_same_directions(ours, theirs.last_hidden_state[:, 0])
