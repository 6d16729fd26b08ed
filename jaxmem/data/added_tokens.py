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
    """Returns the added tokens of tokenizer_config.json, or of the older added_tokens.json."""
    entries = config.get("added_tokens_decoder")
    try:
        if entries is None and repo.find_optional("added_tokens.json"):
            ids = repo.json("added_tokens.json")
            entries = {number: {"content": content} for content, number in ids.items()}
        added = {int(number): _from_entry(entry) for number, entry in (entries or {}).items()}
    except (AttributeError, TypeError, ValueError) as error:
        raise UserError(
            f"Cannot read the added tokens of {repo.source}: {error}. Save the tokenizer again "
            "with save_pretrained."
        ) from None
    return dict(sorted(added.items()))


def splitter(added: Added) -> Callable[[str], list[str | int]]:
    """Returns the function that cuts a text into these tokens' ids and the texts between them."""
    pattern = _pattern(added.values())
    ids = {token.content: number for number, token in added.items()}

    def split(text: str) -> list[str | int]:
        parts = pattern.split(text)  # The tokens are at the odd places.
        for at in range(1, len(parts), 2):
            before, content, after = parts[at - 1 : at + 2]
            token = added[ids[content]]
            if token.lstrip:
                parts[at - 1] = before.rstrip()
            if token.rstrip:
                parts[at + 1] = after.lstrip()
            if token.single_word and before and not before.endswith(" "):
                parts[at - 1] += content
                parts[at] = ""
            elif token.single_word and after and not after.startswith(" "):
                parts[at + 1] = content + parts[at + 1]
                parts[at] = ""
        return [ids.get(part, part) for part in parts if part]

    return split


def lowering(tokens: Iterable[AddedToken]) -> Callable[[str], str]:
    """Returns the function that lower-cases a text, but for these tokens."""
    cased = [token for token in tokens if token.content != token.content.lower()]
    if not cased:
        return str.lower
    pattern = _pattern(cased)

    def lower_case(text: str) -> str:
        parts = pattern.split(text)
        parts[::2] = [between.lower() for between in parts[::2]]
        return "".join(parts)

    return lower_case


def _from_entry(entry: Mapping[str, Any]) -> AddedToken:
    fields = {"normalized": not entry.get("special"), **entry}
    return AddedToken(**{name: fields[name] for name in AddedToken._fields if name in fields})


def _pattern(tokens: Iterable[AddedToken]) -> re.Pattern[str]:
    """Returns a pattern whose one group matches any of these tokens, the longest first."""
    contents = sorted((token.content for token in tokens), key=len, reverse=True)
    choices = "|".join(map(re.escape, contents)) or "(?!)"  # With no tokens, nothing matches.
    return re.compile(f"({choices})")
