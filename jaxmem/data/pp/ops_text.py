"""`pp` ops on text, with big_vision's names and arguments."""

import functools
from typing import Any

import numpy as np

from jaxmem.config import limits
from jaxmem.data import cleaning, wordpiece
from jaxmem.data.pp.registry import Transform, register, require_size
from jaxmem.data.tokenizers import load_tokenizer
from jaxmem.errors import UserError, unknown

_EOS_MODES = ("sticky", "yes", "none")


@register("lower", inkey="caption")
def lower() -> Transform:
    """Lower-cases a text, or each of several."""

    def transform(value: Any, rng: np.random.Generator) -> str | list[str]:
        texts = [text.lower() for text in texts_of(value)]
        return texts[0] if isinstance(value, str | bytes) else texts

    return transform


@register("blank", inkey="caption")
def blank(probability: float = 0.1) -> Transform:
    """Empties this share of the captions, which is how a model learns classifier-free guidance."""
    if not 0 <= probability <= 1:
        raise ValueError(f"probability is from 0 to 1, not {probability!r}.")
    return lambda value, rng: "" if rng.random() < probability else value


@register("tokenize", inkey="caption", outkey="labels")
def tokenize(
    max_len: int,
    model: str = "c4_en",
    eos: str = "sticky",
    pad_value: int | None = None,
    lower: bool = True,
    sample_if_multi: bool = True,
    clean: str = "",
) -> Transform:
    """Turns a text into `max_len` int32 ids.

    Args:
        max_len: Longer texts are cut, and shorter ones padded.
        model: A tokenizer's name, Hugging Face id, folder or file. It is loaded at first use.
        eos: "sticky" ends every text with the end token, "yes" only those with room for it, and
            "none" no text.
        pad_value: The padding id, if not the tokenizer's own.
        lower: Whether to lower-case the text first.
        sample_if_multi: Of several texts, whether to take a random one or the first.
        clean: How open_clip would clean the text first: "whitespace", "lower" or "canonicalize".
    """
    require_size("max_len", max_len, limits.WIDTH)
    if not isinstance(model, str):
        raise ValueError(f"model is a name in quotes, not {model!r}.")
    if eos not in _EOS_MODES:
        raise unknown("eos", eos, _EOS_MODES)
    if clean and clean not in cleaning.MODES:
        raise unknown("clean", clean, cleaning.MODES)
    if not isinstance(pad_value, int | None):
        raise ValueError(f"pad_value is a token id, not {pad_value!r}.")

    @functools.lru_cache(maxsize=4096)
    def encode(text: str) -> np.ndarray:
        tokenizer = load_tokenizer(model)
        if clean:
            text = cleaning.cleaned(text, clean)
        if lower:
            text = tokenizer.lower_case(text)
        ids = tokenizer.encode(text)
        if eos == "sticky":
            ids = ids[: max_len - 1]
        if eos != "none":
            ids = [*ids, tokenizer.eos_id]
        pad_id = tokenizer.pad_id if pad_value is None else pad_value
        padded = ids + [pad_id] * max_len
        return np.array(padded[:max_len], np.int32)

    def transform(value: Any, rng: np.random.Generator) -> np.ndarray:
        texts = texts_of(value)
        index = rng.integers(len(texts)) if sample_if_multi and len(texts) > 1 else 0
        return encode(texts[index]).copy()

    return transform


@register("bert_tokenize", inkey="caption", outkey="labels")
def bert_tokenize(vocab_path: str, max_len: int, sample_if_multi: bool = True) -> Transform:
    """Turns a text into `max_len` int32 ids: `[CLS]`, its lower-cased pieces, and then zeros.

    Args:
        vocab_path: BERT's vocab.txt, or a Hugging Face id or folder with one.
        max_len: Longer texts are cut.
        sample_if_multi: Of several texts, whether to take a random one or the first.
    """
    require_size("max_len", max_len, limits.WIDTH)
    if not isinstance(vocab_path, str):
        raise ValueError(f"vocab_path is a path in quotes, not {vocab_path!r}.")

    def transform(value: Any, rng: np.random.Generator) -> np.ndarray:
        texts = texts_of(value) if _items(value) else [""]
        index = rng.integers(len(texts)) if sample_if_multi and len(texts) > 1 else 0
        padded = wordpiece.load_encoder(vocab_path)(texts[index]) + [0] * max_len
        return np.array(padded[:max_len], np.int32)

    return transform


def holds_text(value: Any) -> bool:
    """Whether an entry is one text or several, as str or UTF-8."""
    items = _items(value)
    return bool(items) and all(isinstance(item, str | bytes) for item in items)


def texts_of(value: Any) -> list[str]:
    """Returns the texts in an entry that holds one or several."""
    if isinstance(value, str):
        return [value]
    if not holds_text(value):
        raise UserError(f"A pp op needs text, but got {value!r:.60}. Check its inkey.")
    return [x.decode(errors="replace") if isinstance(x, bytes) else x for x in _items(value)]


def _items(value: Any) -> list[Any]:
    return np.ravel(value).tolist() if isinstance(value, list | tuple | np.ndarray) else [value]
