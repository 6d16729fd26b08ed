"""A grid of thumbnails with their captions."""

import math
import textwrap
from collections.abc import Sequence

import matplotlib
from PIL import Image, ImageDraw, ImageFont

CELLS = 48
_COLUMNS = 8
_SIDE = 160
_GAP = 12
_LINE_HEIGHT = 15
_LINES = 3


def thumbnail(image: Image.Image) -> Image.Image:
    """Scales an image to fit a cell, keeping its aspect."""
    scale = _SIDE / max(image.size)
    size = max(1, round(image.width * scale)), max(1, round(image.height * scale))
    return image.resize(size, Image.Resampling.BICUBIC, reducing_gap=3)


def draw(samples: Sequence[tuple[Image.Image, str]]) -> Image.Image:
    """Lays out (thumbnail, caption) pairs on grey, so that white images show their edges."""
    columns = min(_COLUMNS, len(samples))
    rows = math.ceil(len(samples) / columns)
    width = _SIDE + _GAP
    height = _SIDE + _LINES * _LINE_HEIGHT + _GAP
    sheet = Image.new("RGB", (columns * width + _GAP, rows * height + _GAP), (232, 232, 232))
    # DejaVu Sans has many more scripts than Pillow's own font.
    font = ImageFont.truetype(f"{matplotlib.get_data_path()}/fonts/ttf/DejaVuSans.ttf", 12)
    pen = ImageDraw.Draw(sheet)
    for place, (image, caption) in enumerate(samples):
        row, column = divmod(place, columns)
        left = _GAP + column * width
        top = _GAP + row * height
        sheet.paste(image, (left + (_SIDE - image.width) // 2, top + (_SIDE - image.height) // 2))
        for number, line in enumerate(_wrap(caption, font)):
            pen.text((left, top + _SIDE + 3 + number * _LINE_HEIGHT), line, "black", font)
    return sheet


def _wrap(caption: str, font: ImageFont.FreeTypeFont) -> list[str]:
    """Returns the lines of a caption that fit its cell, ending with `…` if some do not."""
    text = " ".join("".join(c if c.isprintable() else " " for c in caption[:400]).split())
    letters = int(_SIDE * len(text) / max(font.getlength(text), 1))
    lines = textwrap.wrap(text, max(letters, 1))
    if len(lines) > _LINES:
        lines = lines[:_LINES]
        lines[-1] = lines[-1][:-1] + "…"
    return lines
