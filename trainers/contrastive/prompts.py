"""From class names and templates to an embedding for each class."""

import dataclasses
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jax.sharding import Mesh

from jaxmem.data import Source, parse_pp
from jaxmem.errors import UserError
from jaxmem.evaluators import Model

from . import class_names
from .text_options import TextOptions
from .texts import Texts

_SLOT = re.compile(r"\{c?\}")


@dataclasses.dataclass(frozen=True, kw_only=True)
class PromptOptions(TextOptions):
    """Options of an evaluator that compares images with the names of classes.

    Either may also be the path of a text file with one on each line.

    Attributes:
        templates: Prompts, with {} or {c} for the class name. Their embeddings are averaged. By
            default they are the data set's own, or else the name alone.
        class_names: The names for the prompts, in place of the data set's own: a list, or a
            mapping from the data's names or labels, which may be given as pairs.
    """

    templates: Sequence[str] | str | None = None
    class_names: Any = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        if not _is_path(self.class_names):
            class_names.read(self.class_names)
        if self.templates is not None and not _is_path(self.templates):
            _check_templates(self.templates, "templates")

    def prompt(self, template: str, class_name: str) -> str:
        """Returns the template, filled with that name."""
        return class_name.join(_SLOT.split(template))


class Prompts:
    """Each template, filled with the name of each class.

    Attributes:
        classes: The number of classes.
    """

    def __init__(
        self,
        name: str,
        options: PromptOptions,
        source: Source,
        config: Mapping[str, Any],
        mesh: Mesh,
    ) -> None:
        names = _class_names(options, source)
        templates = _templates(options, source)
        text_key, tokenize = options.text_pipeline(config)
        texts = [options.prompt(template, x) for x in names for template in templates]
        tokenized = [tokenize.each_text({text_key: text}, "labels")[0] for text in texts]
        self._texts = Texts(name, tokenized, options.pass_size(config, mesh), mesh)
        self.classes = len(names)

    def embed(self, model: Model) -> np.ndarray:
        """Returns the normalised mean of the embeddings of each class's prompts."""
        ztxt = self._texts.embed(model)
        means = ztxt.reshape(self.classes, -1, ztxt.shape[-1]).mean(axis=1)
        return means / np.maximum(np.linalg.norm(means, axis=1, keepdims=True), 1e-12)


def _class_names(options: PromptOptions, source: Source) -> list[str]:
    own = list(source.class_names)
    if parse_pp(options.pp).origin("label") not in (None, "label"):
        own = []  # They name another entry than the one that pp makes the label from.
    given = options.class_names
    if _is_path(given):
        given = options.read_lines("class_names")
    names = class_names.by_label(given, own)
    if not names:
        raise UserError('The data does not name the values of "label". Set class_names.')
    return names


def _templates(options: PromptOptions, source: Source) -> Sequence[str]:
    if options.templates is None:
        templates = source.templates or ["{}"]
        _check_templates(templates, "the data's own templates")
    elif _is_path(options.templates):
        templates = options.read_lines("templates")
        _check_templates(templates, str(options.templates))
    else:
        templates = options.templates
    return templates


def _is_path(value: object) -> bool:
    if isinstance(value, str):
        return bool(value) and not _SLOT.search(value)
    return isinstance(value, os.PathLike)


def _check_templates(templates: object, where: str) -> None:
    if not isinstance(templates, list | tuple) or not all(isinstance(x, str) for x in templates):
        raise UserError(
            f"templates is a list of strings, or the path of a text file, not {templates!r:.60}."
        )
    unfit = [template for template in templates if not _SLOT.search(template)]
    if not templates:
        raise UserError("templates is empty. Give at least one, or leave it unset.")
    if unfit:
        raise UserError(
            'Each template needs {} or {c} for the class name, as in "a photo of a {}". '
            f"Mend {unfit[0]!r:.80} in {where}."
        )
