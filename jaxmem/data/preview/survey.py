"""What `jaxmem.preview` finds in a source."""

import collections
import dataclasses
import json
import random
import sys
from collections.abc import Sequence
from typing import Any, TextIO

import numpy as np
import tqdm
from PIL import Image

from jaxmem.data.loader.batching import describe
from jaxmem.data.loader.screening import scan
from jaxmem.data.negatives import HardNegatives
from jaxmem.data.pixels import images
from jaxmem.data.preview import contact_sheet
from jaxmem.data.source import BadRecord, Example, Source, attempt

_NAMED_PER_REASON = 20


@dataclasses.dataclass
class Findings:
    """Counts over a whole source, in memory that does not grow with it."""

    records: int
    usable: int = 0
    captioned: int = 0
    with_negatives: int = 0
    classes: int = 0
    extremes: tuple[tuple[int, int], ...] = ()
    reasons: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    named: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    samples: list[tuple[Image.Image, str]] = dataclasses.field(default_factory=list)

    def __str__(self) -> str:
        lines = [
            f"{self.records:,} records: {self.usable:,} usable, {self.reasons.total():,} skipped",
            f"With a caption: {self.captioned:,}",
        ]
        if self.with_negatives:
            lines.append(f"With hard negatives: {self.with_negatives:,}")
        if self.classes:
            lines.append(f"Classes: {self.classes:,}")
        if self.extremes:
            lines.append("Sizes: " + " to ".join(f"{w:,} × {h:,}" for w, h in self.extremes))
        for reason, count in self.reasons.most_common():
            lines += [f"Skipped {count:,}: {reason}", *(f"  {x}" for x in self.named[reason])]
            if count > _NAMED_PER_REASON:
                lines.append(f"  and {count - _NAMED_PER_REASON:,} more")
        return "\n".join(lines)


def survey(
    source: Source, listing: TextIO | None, sample: bool, negatives: HardNegatives | None = None
) -> Findings:
    """Decodes every record, and returns the counts and the faults.

    Args:
        source: The raw examples.
        listing: Takes a line of JSON for each usable example, in source order.
        sample: Whether to keep thumbnails of a uniform sample of them, for a contact sheet.
        negatives: Reads their hard negatives, if those are to be shown.
    """
    class_names = source.class_names
    found = Findings(len(source), classes=len(class_names))
    chosen: list[tuple[int, str]] = []
    draws = random.Random(0)

    def look(example: Example, image: Image.Image | None) -> dict[str, Any]:
        if image is None:
            raise images.BadImageError("no image")
        mask = example.get("mask")
        if isinstance(mask, bytes):
            images.check_mask_size(images.decode_labels(mask, image), (image.height, image.width))
        caption = _text(example.get("caption"))
        facts = {"caption": caption, "width": image.width, "height": image.height}
        wrong = attempt(negatives.of, example) if negatives else []
        if wrong and not isinstance(wrong, BadRecord):  # Only a run that uses them skips for them.
            facts["negatives"] = wrong
        if listing:
            facts["mean_rgb"] = _mean_rgb(image)
        return facts | _class(example, class_names)

    quiet = not sys.stderr.isatty() or bool(listing and listing.isatty())
    results = scan(source, range(len(source)), look)
    for index, facts in tqdm.tqdm(results, total=len(source), leave=False, disable=quiet):
        if isinstance(facts, BadRecord):
            found.reasons[facts.reason] += 1
            if found.reasons[facts.reason] <= _NAMED_PER_REASON:
                found.named.setdefault(facts.reason, []).append(describe(source, index, facts))
            continue
        if listing:
            print(json.dumps(facts), file=listing)
        found.usable += 1
        if facts["caption"]:
            found.captioned += 1
        sizes = sorted([*found.extremes, (facts["width"], facts["height"])], key=np.prod)
        found.extremes = sizes[0], sizes[-1]
        text = str(facts["caption"] or facts.get("class", ""))
        if "negatives" in facts:
            found.with_negatives += 1
            text = " ≠ ".join([text, *facts["negatives"]])
        if len(chosen) < contact_sheet.CELLS:
            chosen.append((index, text))
        else:  # Reservoir sampling: every usable record has the same chance to be on the sheet.
            slot = draws.randrange(found.usable)
            if slot < contact_sheet.CELLS:
                chosen[slot] = (index, text)

    if sample:
        for index, text in sorted(chosen):
            image = images.decode_to_pillow(source[index]["image"])
            found.samples.append((contact_sheet.thumbnail(image), text))
    return found


def _text(caption: Any) -> Any:
    """Returns a text, a list of them, or None."""
    if isinstance(caption, list | tuple | np.ndarray):
        return [_text(item) for item in caption]
    return caption.decode(errors="replace") if isinstance(caption, bytes) else caption


def _class(example: Example, names: Sequence[str]) -> dict[str, Any]:
    """Returns the entry "class" with the name of an example's label, if it has a label."""
    label = example.get("label")
    if not isinstance(label, int | np.integer):
        return {}
    return {"class": names[int(label)] if 0 <= label < len(names) else int(label)}


def _mean_rgb(image: Image.Image) -> list[float]:
    counts = np.reshape(image.histogram(), (3, 256))
    return (counts @ np.arange(256) / counts.sum(1)).round(2).tolist()
