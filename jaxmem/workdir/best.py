"""Which checkpoint `keep_best` means. It follows from the log, so a kill leaves no doubt."""

import contextlib
import json
import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

from etils import epath

from jaxmem.workdir.storage_faults import names_in, reported

_SIGNS = {
    **dict.fromkeys(("loss", "error", "err", "mse", "mae", "rmse", "nll", "xent"), -1),
    **dict.fromkeys(("perplexity", "ppl", "fid", "wer", "cer", "brier"), -1),
    **dict.fromkeys(("accuracy", "acc", "prec", "precision", "recall", "iou", "miou"), 1),
    **dict.fromkeys(("f1", "auc", "map", "dice", "psnr", "ssim"), 1),
}
_SHIPPED = {
    r"(.*/)?loss/(task|output|feature)|(.*/)?negative_logit|(.*/)?mask/overflows": -1,
    r".*\dshot-seed-\d+|(.*/)?positive_logit|(.*/)?feature_spread|(.*/)?score": 1,
}
"""The names that do not end in one of those words."""


def sign_of(metric: str) -> int:
    """Returns 1 if the name says that higher is better, -1 if lower is, and else 0."""
    for pattern, sign in _SHIPPED.items():
        if re.fullmatch(pattern, metric):
            return sign
    last_part = metric.rpartition("/")[2].lower()
    words = re.split(r"[\W_]", re.sub(r"(@\d+|_top\d+|_score|_rate)$", "", last_part))
    if words[-2:-1] in (["neg"], ["negative"], ["minus"]):
        return 0
    return _SIGNS.get(words[-1], 0)


class Best:
    """The values of one metric, by step. Those that are not finite are left out.

    Args:
        keep_best: The metric's name, perhaps after "min:" or "max:".

    Attributes:
        sign: 1 if higher is better, and -1 if lower is.
        is_guess: Whether nothing says which. A new run is then refused. For a stored one higher is
            better, as it was in the first release.
    """

    def __init__(self, keep_best: str) -> None:
        stated = {"min:": -1, "max:": 1}.get(keep_best[:4])
        self.name = keep_best[4:] if stated else keep_best
        sign = stated or sign_of(self.name)
        self.sign, self.is_guess = sign or 1, not sign
        self.values: dict[int, float] = {}

    def note(self, line: Mapping[str, Any]) -> None:
        """Takes a line of metrics.jsonl."""
        if (value := line.get(self.name)) is not None and math.isfinite(value):
            self.values[line["step"]] = value

    def read(self, folder: epath.Path) -> None:
        """Takes all lines of the folder's metrics.jsonl."""
        with reported(f"read {(path := folder / 'metrics.jsonl')}"):
            for line in path.read_text().splitlines() if path.name in names_in(folder) else ():
                with contextlib.suppress(json.JSONDecodeError):  # Cut short by a kill.
                    self.note(json.loads(line))

    def among(self, steps: Iterable[int]) -> int:
        """Returns the earliest of these steps that has the best value, or 0 if none has any."""
        scored = sorted(step for step in steps if step in self.values)
        return max(scored, key=lambda step: self.sign * self.values[step], default=0)
