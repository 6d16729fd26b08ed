"""Tokens that were added to a Hugging Face tokenizer, found in a text as `transformers` does."""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from jaxmem.errors import UserError
from jaxmem.runtime.hub import Repo


class AddedToken(NamedTuple):
    """An entry of `added_tokens_decoder`."""

    content: str
    single_word: bool = False
    lstrip: bool = False
    rstrip: bool = False
    normalized: bool = True
    special: bool = False


Added = Mapping[int, AddedToken]
"""By id."""


def read(repo: Repo, config: Mapping[str, Any]) -> Added:
    """Returns those of tokenizer_config.json, or else those of the older added_tokens.json."""
    listed = config.get("added_tokens_decoder")
    older = _older_list(repo) if listed is None else {}
    try:
        entries = listed.items() if listed else [(i, {"content": x}) for x, i in older.items()]
        return dict(sorted((int(i), _from_entry(entry)) for i, entry in entries))
    except (AttributeError, TypeError, ValueError) as error:
        raise UserError(
            f"Cannot read the added tokens of {repo.source}: {error}. Save the tokenizer again "
            "with save_pretrained."
        ) from None


def _older_list(repo: Repo) -> dict[str, Any]:
    return repo.json("added_tokens.json") if repo.find_optional("added_tokens.json") else {}


def _from_entry(entry: Mapping[str, Any]) -> AddedToken:
    fields = {"normalized": not entry.get("special"), **entry}
    return AddedToken(**{name: fields[name] for name in AddedToken._fields if name in fields})


def pattern(tokens: Iterable[AddedToken]) -> re.Pattern[str]:
    """Returns a pattern whose one group matches any of these tokens, the longest first."""
    texts = sorted((token.content for token in tokens), key=len, reverse=True)
    return re.compile(f"({'|'.join(map(re.escape, texts)) or '(?!)'})")


def splitter(added: Added) -> Callable[[str], list[str | int]]:
    """Returns the function that cuts a text into these tokens' ids and the texts between them."""
    finder, ids = pattern(added.values()), {token.content: i for i, token in added.items()}

    def split(text: str) -> list[str | int]:
        parts = finder.split(text)
        for at in range(1, len(parts), 2):
            left, token, right = parts[at - 1], added[ids[parts[at]]], parts[at + 1]
            parts[at - 1] = left.rstrip() if token.lstrip else left
            parts[at + 1] = right.lstrip() if token.rstrip else right
            if token.single_word and left[-1:].strip(" "):
                parts[at - 1 : at + 1] = parts[at - 1] + token.content, ""
            elif token.single_word and right[:1].strip(" "):
                parts[at : at + 2] = "", token.content + parts[at + 1]
        return [ids.get(part, part) for part in parts if part]

    return split


def lowering(tokens: Iterable[AddedToken]) -> Callable[[str], str]:
    """Returns the function that lower-cases a text, but for these tokens."""
    if not (cased := [token for token in tokens if token.content != token.content.lower()]):
        return str.lower
    finder = pattern(cased)
    return lambda text: "".join(x if i % 2 else x.lower() for i, x in enumerate(finder.split(text)))
