"""The options that the evaluators with a text side share."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from jaxmem.data import Pipeline, parse_pp
from jaxmem.errors import UserError
from jaxmem.evaluators import Options


@dataclasses.dataclass(frozen=True, kw_only=True)
class TextOptions(Options):
    """Options of an evaluator that embeds texts.

    Attributes:
        pp_txt: Turns a text into "labels". By default, the ops that do so in `pp`, or else in
            `config.input.pp`.
    """

    pp_txt: str = ""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.pp_txt and not parse_pp(self.pp_txt).origin("labels"):
            raise UserError('pp_txt must make "labels", as tokenize(...) does.')

    def text_pipeline(self, config: Mapping[str, Any]) -> tuple[str, Pipeline]:
        """Returns the raw entry that holds the text, and the pipeline that tokenizes it."""
        for spec in (self.pp_txt, self.pp, config.get("input", {}).get("pp", "")):
            pipeline = parse_pp(spec)
            origin = pipeline.origin("labels")
            if origin:
                return origin, pipeline.only("labels")
        raise UserError('Nothing makes "labels" from a text. Set pp_txt to "tokenize(...)".')
