"""What to change when training waits for its data."""

import contextlib
import math
from collections.abc import Sequence

from jaxmem.data.pixels import image_formats
from jaxmem.data.source import BadRecord, Source

_CORES_FOR_TRAINING = 2
_OVERSIZED = 4
"""Images with this many times the pixels that training uses are worth storing smaller."""


def advice(
    source: Source, sample: Sequence[int], sides: Sequence[int], workers: int, cores: int
) -> str:
    """Returns the remedies that fit a run.

    Args:
        source: Its data.
        sample: A few records, whose images stand for all.
        sides: The height and width that it trains on, if it trains on images.
        workers: This host's worker processes.
        cores: This host's cores.
    """
    remedies = []
    spare = cores - _CORES_FOR_TRAINING
    if source.remote:
        remedies.append(
            "The data is remote: copy it to a local disk, or keep it as shards in a bucket of this "
            "host's region."
        )
    if spare > max(workers, 1):
        remedies.append(f"Raise input.workers from {workers} to {spare}, for {cores} cores.")
    elif source.remote:
        remedies.append(f"More input.workers than {workers} keep more requests under way.")
    elif workers > cores:
        remedies.append(f"Lower input.workers from {workers}: this host has only {cores} cores.")
    else:
        remedies.append(f"The {cores} cores here have no room for more workers: use more cores.")
    width, height = _median_size(source, sample)
    if sides and width * height >= _OVERSIZED * math.prod(sides):
        used_height, used_width = sides
        remedies.append(
            f"The images are about {width:,} × {height:,}, and training uses {used_width} × "
            f"{used_height}: store them smaller."
        )
    elif not source.remote:
        remedies.append("If that is not enough, look for a slow disk or a slow op in input.pp.")
    return " ".join(remedies)


def _median_size(source: Source, sample: Sequence[int]) -> tuple[int, int]:
    sizes = []
    for example in source.read(sample):
        data = None if isinstance(example, BadRecord) else example.get("image")
        if isinstance(data, bytes):
            with contextlib.suppress(BadRecord), image_formats.opened(data) as image:
                sizes.append(image.size)
    return sorted(sizes, key=math.prod)[len(sizes) // 2] if sizes else (0, 0)
