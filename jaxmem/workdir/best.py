"""Which checkpoint `keep_best` means. It follows from the log, so a kill leaves no doubt."""

import contextlib
import json
import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

from etils import epath

from jaxmem.workdir.storage_faults import names_in, reported

_STATED_SIGNS = {"min": -1, "max": 1}
_SIGNS = {
    **dict.fromkeys(("loss", "error", "err", "mse", "mae", "rmse", "nll", "xent"), -1),
    **dict.fromkeys(("perplexity", "ppl", "fid", "wer", "cer", "brier"), -1),
    **dict.fromkeys(("accuracy", "acc", "prec", "precision", "recall", "iou", "miou"), 1),
    **dict.fromkeys(("f1", "auc", "map", "dice", "psnr", "ssim"), 1),
}
_SHIPPED = {
    r"(.*/)?loss/(denoising|output|feature)|(.*/)?negative_logit|(.*/)?mask/overflows": -1,
    r".*\dshot-seed-\d+|(.*/)?positive_logit|(.*/)?feature_spread|(.*/)?score": 1,
}
"""The names that do not end in one of those words."""


def sign_of(metric: str) -> int:
    """Returns 1 if the name says that higher is better, -1 if lower is, and else 0."""
    for pattern, sign in _SHIPPED.items():
        if re.fullmatch(pattern, metric):
            return sign
    last_part = metric.rpartition("/")[2].lower()
    stem = re.sub(r"(@\d+|_top\d+|_score|_rate)$", "", last_part)
    *qualifiers, last_word = re.split(r"[\W_]", stem)
    if qualifiers and qualifiers[-1] in ("neg", "negative", "minus"):
        return 0
    return _SIGNS.get(last_word, 0)


class Best:
    """The values of one metric, by step. Those that are not finite are left out.

    Args:
        keep_best: The metric's name, perhaps after "min:" or "max:".

    Attributes:
        sign: 1 if higher is better, and -1 if lower is.
        is_guess: Whether nothing says which. A new run is then refused. For a stored one higher is
            better, as it was in earlier releases.
    """

    def __init__(self, keep_best: str) -> None:
        prefix, colon, name = keep_best.partition(":")
        if colon and prefix in _STATED_SIGNS:
            sign = _STATED_SIGNS[prefix]
        else:
            name = keep_best
            sign = sign_of(name)
        self.name = name
        self.sign = sign or 1
        self.is_guess = sign == 0
        self.values: dict[int, float] = {}

    def note(self, line: Mapping[str, Any]) -> None:
        """Takes a line of metrics.jsonl."""
        value = line.get(self.name)
        if value is not None and math.isfinite(value):
            self.values[line["step"]] = value

    def read(self, folder: epath.Path) -> None:
        """Takes all lines of the folder's metrics.jsonl."""
        path = folder / "metrics.jsonl"
        if path.name not in names_in(folder):
            return
        with reported(f"read {path}"):
            for line in path.read_text().splitlines():
                with contextlib.suppress(json.JSONDecodeError):  # Cut short by a kill.
                    self.note(json.loads(line))

    def is_start_better(self, step: int) -> bool:
        """Whether the weights had a better value before training than at `step`."""
        if not (0 in self.values and step in self.values):
            return False
        return self.sign * self.values[0] > self.sign * self.values[step]

    def among(self, steps: Iterable[int]) -> int:
        """Returns the earliest of these steps that has the best value, or 0 if none has any."""
        scored = sorted(step for step in steps if step in self.values)
        return max(scored, key=lambda step: self.sign * self.values[step], default=0)
