"""BERT's uncased tokenizer, from nothing but its vocab.txt, as big_vision builds it."""

import functools
import os
import re
import unicodedata
from collections.abc import Callable

from jaxmem.data.storage import files
from jaxmem.errors import UserError
from jaxmem.runtime.hub import Repo

_FILE = "vocab.txt"
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")


@functools.cache
def load_encoder(vocab_path: str) -> Callable[[str], list[int]]:
    """Returns the function from a text to `[CLS]` and the ids of its pieces, with no `[SEP]`.

    `vocab_path` is a file with a piece on each line, or a Hugging Face id or folder that has one.
    """
    import tokenizers

    lines = _read(vocab_path).decode("utf-8-sig", errors="replace").split("\n")
    ids = {line.removesuffix("\r"): number for number, line in enumerate(lines)}
    if not ids.keys() >= {"[CLS]", "[UNK]"}:
        raise UserError(f"{vocab_path} lacks the line [CLS] or [UNK]. Give BERT's {_FILE}.")
    model = tokenizers.Tokenizer(tokenizers.models.WordPiece(ids, unk_token="[UNK]"))
    model.normalizer = tokenizers.normalizers.BertNormalizer(lowercase=True)
    model.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    return lambda text: [ids["[CLS]"], *model.encode(_folded(text)).ids]


def _folded(text: str) -> str:
    """Folds case and compatible forms as `tensorflow_text` does, where `tokenizers` would not."""
    compatible = unicodedata.normalize("NFKC", text)
    return _CONTROL.sub(" ", compatible.casefold())


def _read(vocab_path: str) -> bytes:
    path = files.absolute(vocab_path)
    data = None if os.path.isdir(path) else files.read_if_present(path)
    if data is not None:
        return data
    source = vocab_path.removesuffix(f"/{_FILE}")
    if files.is_remote(path) or source.endswith(".txt"):
        raise UserError(f"There is no file {vocab_path}. Give bert_tokenize BERT's {_FILE}.")
    found = Repo(source).find(_FILE)
    if not found:
        raise UserError(
            f"{source} has no {_FILE} for bert_tokenize. For a model with another tokenizer, as "
            f'RoBERTa has, use tokenize(MAX_LEN, "{source}", lower=False) in its place.'
        )
    return found.read_bytes()
