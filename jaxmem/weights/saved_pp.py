"""The preprocessing that belongs with a run's weights: that of training, with nothing random."""

import inspect
import logging
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from jaxmem.data import pp
from jaxmem.data.pp.registry import Definition
from jaxmem.errors import UserError

_CROPS = ("inception_crop", "decode_jpeg_and_inception_crop", "random_crop")
_DROPPED = (
    "blank",
    "flip_lr",
    "randaug",
    "choice",
    "copy",
    "keep",
    "drop",
    "setdefault",
    "flatten",
    "onehot",
)
_TOKENIZERS = ("tokenize", "bert_tokenize")
_RESIZES = ("resize", "resize_small", "resize_long", "resize_to_fit", "resize_to_patches")
_FRAMING = ("decode", "central_crop", *_RESIZES, *_CROPS)
"""Ops that choose which pixels a model sees, but not what their values mean."""
_DETERMINISTIC = (
    "central_crop",
    "decode",
    "grayscale",
    "lower",
    "reshape",
    "squeeze_last_dim",
    *_TOKENIZERS,
    *_RESIZES,
)


class Call(NamedTuple):
    """One op of a `pp` string, on its default keys."""

    definition: Definition
    args: list[Any]
    kwargs: dict[str, Any]

    @property
    def name(self) -> str:
        return self.definition.name

    @property
    def options(self) -> dict[str, Any]:
        """Every argument by name, the defaults included."""
        bound = inspect.signature(self.definition.factory).bind(*self.args, **self.kwargs)
        bound.apply_defaults()
        return dict(bound.arguments)

    @property
    def size(self) -> Any:
        """The first argument, which is the size of an op that resizes, crops or tokenizes."""
        return next(iter(self.options.values()))

    def __str__(self) -> str:
        words = [*map(repr, self.args), *(f"{k}={x!r}" for k, x in self.kwargs.items())]
        return f"{self.name}({','.join(words)})"


def calls(spec: str, key: str) -> list[Call]:
    """Returns the ops that make the entry `key` of an example."""
    keys = ("key", "inkey", "outkey")
    return [
        Call(definition, args, {k: x for k, x in kwargs.items() if k not in keys})
        for definition, args, kwargs in pp.parse(spec).only(key).calls
        if definition.name not in _DROPPED
    ]


def inference_pp(config: Mapping[str, Any]) -> str:
    """Returns a `pp` string from "image" and "caption": `input.pp` without its augmentation.

    Where that leaves it open, as a random crop does, the evaluators decide, whatever their names.
    Without them, a resize takes the place of a random crop.
    """
    image = _chosen(config, "image", ["pp"])
    text = _chosen(config, "labels", ["pp_txt", "pp"])
    return "|".join(spec for spec in (image, text) if spec)


def _chosen(config: Mapping[str, Any], key: str, options: list[str]) -> str:
    """Returns the ops that make `key`. `options` name an evaluator's keys that may hold them."""
    faults = []
    try:
        trained = _making([config["input"]["pp"]], key)
    except UserError as error:  # Also an op that only the run's config file registers.
        trained = []
        faults.append(error)
    if _is_settled(trained, key):
        return _joined(trained)

    votes: list[tuple[str, bool]] = []
    for entry in filter(None, config["evals"].values()):
        try:
            evaluated = _making([entry[name] for name in options if entry.get(name)], key)
        except UserError as error:
            faults.append(error)
            continue
        if evaluated and _agrees(evaluated, trained):
            votes.append((_joined(evaluated), _reads_training_source(entry, config)))
    if votes:
        return _winner(votes, _joined(trained))
    if faults:  # Another string is no substitute for one that cannot be read.
        logging.getLogger(__name__).warning(
            "The weights will not say how to make %r. %s If your trainer registers it, give "
            "--trainer PATH.",
            key,
            faults[0],
        )
        return ""
    return _joined(trained)


def _making(specs: list[str], key: str) -> list[Call]:
    """Returns the ops for `key` in the first string that makes it."""
    other = "labels" if key == "image" else "image"
    for spec in specs:
        pipeline = pp.parse(spec)
        if pipeline.origin(key):
            if pipeline.only(key).origin(other):
                raise UserError(f"An op on whole examples ties it to {other!r}.")
            return calls(spec, key)
    return []


def _is_settled(trained: list[Call], key: str) -> bool:
    """Whether these ops take any input, and are known to draw nothing at random."""
    names = {call.name for call in trained if not call.definition.scales}
    sizing = _RESIZES if key == "image" else _TOKENIZERS
    return names.issubset(_DETERMINISTIC) and not names.isdisjoint(sizing)


def _agrees(evaluated: list[Call], trained: list[Call]) -> bool:
    """Whether an evaluator scales as training does, and adds no op, as a test in grey would."""
    if not trained:
        return True
    if any(call.name in _CROPS for call in evaluated):
        return False
    if _budgets(evaluated) != _budgets(trained):
        return False
    added = {call.name for call in evaluated} - {call.name for call in trained}
    return added.issubset(_FRAMING) and _scaling(evaluated) == _scaling(trained)


def _budgets(ops: list[Call]) -> list[int]:
    return [call.size for call in ops if call.name == "resize_to_patches"]


def _scaling(ops: list[Call]) -> list[tuple[str, dict[str, Any]]]:
    return [(call.name, call.options) for call in ops if call.definition.scales]


def _reads_training_source(entry: Mapping[str, Any], config: Mapping[str, Any]) -> bool:
    """Whether an evaluator's data is any split of the source that the run trains on."""
    own, training = entry.get("data") or {}, config["input"].get("data") or {}
    return all(own[key] == training.get(key) for key in ("name", "path") if own.get(key))


def _winner(votes: list[tuple[str, bool]], trained: str) -> str:
    """Returns the string that most evaluators of the training source use, or else most of all.

    A tie goes to training's own string, and then to the one with the fewest ops.
    """

    def rank(spec: str) -> tuple[int, int, bool, int, str]:
        at_home = votes.count((spec, True))
        abroad = votes.count((spec, False))
        return at_home, abroad, spec == trained, -spec.count("|"), spec

    return max((spec for spec, _ in votes), key=rank)


def _joined(ops: list[Call]) -> str:
    return "|".join(filter(None, map(_without_randomness, ops)))


def _without_randomness(call: Call) -> str:
    """Returns the op as text, or for a random crop the ops that take its place."""
    if call.name not in _CROPS:
        return str(call)
    size = call.size
    if call.name == "random_crop":
        return f"central_crop({size})"
    ops = []
    if call.options.get("in_range"):
        ops.append(f"decode(in_range={call.options['in_range']!r})")
    elif call.name.startswith("decode"):
        ops.append("decode")
    if size:
        ops.append(f"resize({size},{call.options['method']!r},{call.options['antialias']})")
    return "|".join(ops)


def with_budget(spec: str, max_patches: int, patch_size: int, res: int | Sequence[int]) -> str:
    """Returns the image ops of `spec` for a budget of patches, or if that is 0 for the size `res`.

    One resize, by the same method, takes the place of all that resize or crop.
    """
    ops = calls(spec, "image")
    resizes = [call for call in ops if call.name in _RESIZES]
    if not max_patches and all(call.name != "resize_to_patches" for call in resizes):
        return "|".join(map(str, ops))
    options = resizes[-1].options if resizes else {}
    how = f"{options.get('method', 'bilinear')!r},{options.get('antialias', True)}"
    resize = f"resize({res},{how})"
    if max_patches:
        resize = f"resize_to_patches({max_patches},{patch_size},{how})"
    kept = [call for call in ops if call.name not in (*_RESIZES, "central_crop")]
    before = [str(call) for call in kept if not call.definition.scales]
    scaling = [str(call) for call in kept if call.definition.scales]
    return "|".join([*before, resize, *scaling])


def split_pp(spec: str, res: int = 0, max_len: int = 0) -> tuple[str, str]:
    """Returns the image ops and the text ops of `spec`, for other sizes where those are not 0."""

    def sized(call: Call) -> str:
        sizes = dict.fromkeys(("resize", "resize_small", "resize_to_fit", "central_crop"), res)
        sizes |= dict.fromkeys(_TOKENIZERS, max_len)
        if not sizes.get(call.name):
            return str(call)
        size_key = "max_len" if call.name in _TOKENIZERS else next(iter(call.options))
        options = call.options | {size_key: sizes[call.name]}
        return str(Call(call.definition, [], options))

    image, text = ("|".join(map(sized, calls(spec, key))) for key in ("image", "labels"))
    return image, text
