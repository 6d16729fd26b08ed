"""Says what share of a run's captions is too long for its tokenizer's `max_len`."""

import contextlib
import inspect
import logging
from collections.abc import Sequence

import numpy as np

from jaxmem.data.loader.stream import Stream
from jaxmem.data.pp import Pipeline
from jaxmem.data.source import BadRecord, Example

_log = logging.getLogger(__name__)
SAMPLE = 200
"""The most examples that are read for it."""
_TOKENS = "labels"
_WORRYING_SHARE = 0.1


def report_cuts(stream: Stream, positions: Sequence[int]) -> None:
    """Logs the share among the examples at these positions, if the run tokenizes any text."""
    pipelines = _as_it_is_and_longer(stream.pipeline.only(_TOKENS))
    if not pipelines:
        return
    max_len, own, longer = pipelines
    cuts: list[bool] = []
    for position in positions:
        [example] = stream.source.read([stream.record_at(position)])
        if isinstance(example, BadRecord):
            continue
        with contextlib.suppress(Exception):  # An op has failed, which the loader reports.
            cuts += _are_cut(example, own, longer)
    if not cuts:
        return
    share = np.mean(cuts)
    text = f"{share:.0%} of the captions are cut to {max_len} tokens"
    text += f" ({sum(cuts):,} of a sample of {len(cuts):,})."
    if share < _WORRYING_SHARE:
        _log.info("%s", text)
    else:
        _log.warning("%s The model never sees their ends. A larger max_len keeps more.", text)


def _as_it_is_and_longer(pipeline: Pipeline) -> tuple[int, Pipeline, Pipeline] | None:
    """If the last op has a `max_len`, returns that, the pipeline, and one for a token more."""
    if not pipeline.origin(_TOKENS):
        return None
    *earlier, last = pipeline.calls
    names = list(inspect.signature(last.definition.factory).parameters)
    options = dict(zip(names, last.args, strict=False)) | last.kwargs
    max_len = options.get("max_len")
    if not isinstance(max_len, int):
        return None
    longer = last._replace(args=[], kwargs=options | {"max_len": max_len + 1})
    return max_len, pipeline, Pipeline([*earlier, longer])


def _are_cut(example: Example, own: Pipeline, longer: Pipeline) -> list[bool]:
    """A caption is whole if room for another token only adds padding."""
    [(_, empty), *_] = longer.each_text(example | {str(own.origin(_TOKENS)): ""}, _TOKENS)
    texts = zip(own.each_text(example, _TOKENS), longer.each_text(example, _TOKENS), strict=True)
    return [not np.array_equal(more, [*tokens, empty[-1]]) for (_, tokens), (_, more) in texts]
