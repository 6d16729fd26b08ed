"""Tokenizers by name. In the built-in ones, 0 pads and the end token is the highest id."""

import functools
from collections.abc import Callable
from typing import NamedTuple

from jaxmem.errors import UserError, unknown

DIGIT_WORDS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")


class Tokenizer(NamedTuple):
    """`encode` gives a text's ids, with no end token or padding."""

    encode: Callable[[str], list[int]]
    eos_id: int
    pad_id: int = 0


def _encode_digits(text: str) -> list[int]:
    try:
        return [DIGIT_WORDS.index(word) + 1 for word in text.split()]
    except ValueError:
        raise UserError(
            f'The "digits" tokenizer knows only the words zero to nine, and cannot read {text!r}. '
            'Use model="bytes" for other text.'
        ) from None


def _encode_bytes(text: str) -> list[int]:
    return [byte + 1 for byte in text.encode(errors="replace")]


_BUILT_IN = {
    "digits": Tokenizer(_encode_digits, eos_id=15),
    "bytes": Tokenizer(_encode_bytes, eos_id=259),
}


@functools.cache
def load_tokenizer(model: str) -> Tokenizer:
    """Returns the tokenizer of that name, loading it once for each process."""
    if model not in _BUILT_IN:
        raise unknown("tokenizer", model, _BUILT_IN)
    return _BUILT_IN[model]
