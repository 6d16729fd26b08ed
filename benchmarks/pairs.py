"""Writes tables of real image-text pairs from Debian's packages, split into training and test.

| Pairs        | Package                                   | Caption                          |
|--------------|-------------------------------------------|----------------------------------|
| stamps       | tuxpaint-stamps-default                   | Tux Paint's description          |
| emoji        | fonts-noto-color-emoji, unicode-cldr-core | The emoji's name in Unicode CLDR |
| tagged_emoji | The same                                  | Its name and its keywords there  |

Pairs that are nearly the same form a family, and a family is on one side of the split.
"""

import csv
import random
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

from PIL import Image, ImageDraw, ImageFont

STAMPS = Path("/usr/share/tuxpaint/stamps")
FONT = "/usr/share/fonts/truetype/noto/NotoColorEmoji.ttf"
CLDR = Path("/usr/share/unicode/cldr/common")
MODIFIERS = re.compile("[\U0001f3fb-\U0001f3ff\ufe0f]|\u200d[\u2640\u2642]")
PEOPLE = re.compile("[\U0001f468\U0001f469]")


class Pair(NamedTuple):
    image: Image.Image
    caption: str
    family: str


def stamps() -> Iterator[Pair]:
    """Yields each stamp on a white square. Those with one caption are a family."""
    for path in sorted(STAMPS.rglob("*.png")):
        description = path.with_suffix(".txt")
        if not description.exists():
            continue
        caption = description.read_text(encoding="utf-8").splitlines()[0].strip()
        stamp = Image.open(path).convert("RGBA")
        stamp.thumbnail((224, 224))
        side = max(stamp.size)
        image = Image.new("RGB", (side, side), "white")
        image.paste(stamp, ((side - stamp.width) // 2, (side - stamp.height) // 2), stamp)
        yield Pair(image, caption, family=re.sub(r"\W", "", caption.lower()))


def emoji() -> Iterator[Pair]:
    """Yields each emoji that the font draws as one glyph. Skin tones and genders are a family."""
    font = ImageFont.truetype(FONT, 109)
    for symbol, name in _annotations("tts").items():
        left, top, right, bottom = font.getbbox(symbol)
        is_one_glyph = 0 < right - left <= 140 and bottom > top
        if not is_one_glyph:
            continue
        image = Image.new("RGB", (136, 128), "white")
        ImageDraw.Draw(image).text((0, 0), symbol, font=font, embedded_color=True)
        family = PEOPLE.sub("\U0001f9d1", MODIFIERS.sub("", symbol))
        yield Pair(image, name, family)


def tagged_emoji() -> Iterator[Pair]:
    """Yields one emoji of each family, with a caption such as "taxi, vehicle".

    Held-out names are mostly new words. The keywords give a model from scratch some that it knows.
    """
    names = _annotations("tts")
    keywords = {names[symbol]: x.split(" | ") for symbol, x in _annotations(None).items()}
    first_of: dict[str, Pair] = {}
    for pair in emoji():
        first_of.setdefault(pair.family, pair)
    for pair in first_of.values():
        phrases = dict.fromkeys([pair.caption, *keywords[pair.caption]])
        yield pair._replace(caption=", ".join(phrases))


def _annotations(kind: str | None) -> dict[str, str]:
    """Returns each symbol's English name if `kind` is "tts", and its keywords if it is None."""
    return {
        entry.attrib["cp"]: str(entry.text)
        for folder in ("annotations", "annotationsDerived")
        for entry in ElementTree.parse(CLDR / folder / "en.xml").iter("annotation")
        if entry.get("type") == kind
    }


def split(pairs: Iterator[Pair], held_out: int) -> tuple[list[Pair], list[Pair]]:
    """Returns shuffled training pairs, and `held_out` test pairs whose captions all differ."""
    by_name = defaultdict(list)
    for pair in pairs:
        by_name[pair.family].append(pair)
    families = [by_name[name] for name in sorted(by_name)]
    rng = random.Random(0)
    rng.shuffle(families)
    test: dict[str, Pair] = {}
    while len(test) < held_out:
        for pair in families.pop():
            test.setdefault(re.sub(r"\W", "", pair.caption.lower()) or pair.caption, pair)
    train = [pair for family in families for pair in family]
    rng.shuffle(train)
    return train, list(test.values())[:held_out]


def write(table: Path, pairs: list[Pair]) -> None:
    """Writes the table, and its images into a folder of the same name."""
    folder = table.with_suffix("")
    folder.mkdir(parents=True, exist_ok=True)
    with table.open("w", newline="", encoding="utf-8") as file:
        rows = csv.writer(file)
        rows.writerow(["image", "caption"])
        for index, pair in enumerate(pairs):
            pair.image.save(folder / f"{index}.png")
            rows.writerow([f"{folder.name}/{index}.png", pair.caption])
