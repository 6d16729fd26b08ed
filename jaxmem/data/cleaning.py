"""The ways in which open_clip cleans a text before it is tokenized, under its names for them."""

import html
import string

MODES = ("whitespace", "lower", "canonicalize")
_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)


def cleaned(text: str, mode: str) -> str:
    """Returns a text with its encoding mended, HTML's escapes undone, and single spaces.

    The mode "lower" also lower-cases it. "canonicalize" does so too, and removes punctuation.
    """
    text = _mended(text)
    if mode == "canonicalize":
        text = text.replace("_", " ").translate(_NO_PUNCTUATION)
    if mode != "whitespace":
        text = text.lower()
    return " ".join(text.split())


def _mended(text: str) -> str:
    if text.isascii() and text.isprintable() and "&" not in text:
        return text  # Most captions are such, and ftfy would only spend time on them.
    import ftfy

    return html.unescape(html.unescape(ftfy.fix_text(text)))
