"""big_vision's preprocessing string, such as `decode|resize(224)|value_range(-1, 1)`.

The string is data: its arguments are Python literals, and nothing in it is evaluated.
"""

import ast
import inspect
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxmem.data.pp import ops_general, ops_image, ops_patches, ops_text  # noqa: F401
from jaxmem.data.pp.registry import Definition, Op, lookup
from jaxmem.data.source import Example
from jaxmem.errors import UserError

_FILTERS = ("keep", "drop")
"""Ops on whole examples that neither read nor write a value."""
_SUPPLIERS = ("flatten", "setdefault")
"""Ops on whole examples that may add entries, but need no other op's result."""
_PICKERS = ("choice", "tokenize")
"""Ops that take one text of several."""
_OP_TEXT = re.compile(r"""(?:'(?:\\.|[^\\'])*'|"(?:\\.|[^\\"])*"|[^|])+""")
"""The text between two `|` that are outside quotes."""
_Extend = Callable[..., Example]


class _Call(NamedTuple):
    definition: Definition
    args: list[Any]
    kwargs: dict[str, Any]


class Pipeline:
    """A parsed `pp` string, split between the host and the device.

    Scaling that nothing else follows waits for the device, so that images travel as uint8.

    Attributes:
        calls: Its ops, as they were written.
        extend: Makes further entries, from the raw example and the preprocessed one. If it has a
            parameter `rng`, that gets the example's generator, after the ops have drawn from it.
        float_keys: The entries that leave the host already scaled, as float32.
    """

    def __init__(self, calls: Sequence[_Call], extend: _Extend | None = None) -> None:
        self.calls, self.extend = tuple(calls), extend
        self._extend_draws = extend is not None and "rng" in inspect.signature(extend).parameters
        self._ops = [definition.build(args, kwargs) for definition, args, kwargs in calls]
        _check_patches_come_last(self._ops)
        self._host_ops, self._device_ops = _split(self._ops)
        self.float_keys = _float_keys(self._host_ops)

    def __reduce__(self) -> tuple[Any, ...]:
        return Pipeline, (self.calls, self.extend)

    def host(self, example: Example, rng: np.random.Generator) -> Example:
        """Preprocesses one raw example, which is left unchanged."""
        raw = example
        for op in self._host_ops:
            example = op(example, rng)
        if not self.extend:
            return example
        chance = {"rng": rng} if self._extend_draws else {}
        return example | self.extend(raw, example, **chance)

    def device(self, batch: Example) -> Example:
        """Returns a batch with the scaling that waited for the device. It is traced by JAX."""
        batch = dict(batch)
        for op in self._device_ops:
            if op.inkey in batch:
                batch[op.outkey] = op.transform(batch[op.inkey])
        return batch

    def only(self, key: str) -> "Pipeline":
        """Returns just the ops that `key` depends on.

        A user's op on whole examples may read and write anything, so it stays, with all before it.
        """
        needed: list[_Call] = []
        needs_all = False
        for call, op in zip(self.calls[::-1], self._ops[::-1], strict=True):
            if not op.inkey and op.name not in (*_FILTERS, *_SUPPLIERS):
                needs_all = True
            if needs_all or op.outkey == key or op.name in _SUPPLIERS:
                needed.insert(0, call)
                key = op.inkey or key
        return Pipeline(needed)

    def origin(self, key: str) -> str | None:
        """Returns the raw entry that `key` is made from, or None if no op writes `key`."""
        makers = self._makers(key)
        return self._ops[makers[0]].inkey if makers else None

    def patches(self, key: str) -> tuple[int, int] | None:
        """Returns the budget and the patch size, if `key` is made a list of patches."""
        for place in self._makers(key):
            definition, args, kwargs = self.calls[place]
            if definition.name == ops_patches.NAME:
                return ops_patches.sizes(*args, **kwargs)
        return None

    def each_text(self, example: Example, key: str) -> list[tuple[str, np.ndarray]]:
        """Returns every text of a raw example with the `key` that it gives, where `host` picks one.

        Some op must write `key`. If it reads no text, the one result has the text "".
        """
        makers = self._makers(key)
        pickers = [place for place in makers if self._ops[place].name in _PICKERS]
        fork = pickers[0] if pickers else makers[0]  # From this op on, each text goes alone.
        text_key = self._ops[fork].inkey
        rng = np.random.default_rng(0)

        def finish(unfinished: Example) -> np.ndarray:
            for op in self._ops[fork:]:
                unfinished = op(unfinished, rng)
            return np.asarray(unfinished[key])

        for op in self._ops[:fork]:
            example = op(example, rng)
        if not ops_text.holds_text(example.get(text_key)):
            return [("", finish(example))]
        texts = ops_text.texts_of(example[text_key])
        return [(text, finish(example | {text_key: text})) for text in texts]

    def _makers(self, key: str) -> list[int]:
        """Returns the places of the ops through which `key` comes from a raw entry."""
        places: list[int] = []
        for place, op in reversed(list(enumerate(self._ops))):
            if op.outkey == key:
                places.insert(0, place)
                key = op.inkey
        return places


def parse(spec: str, extend: _Extend | None = None) -> Pipeline:
    """Returns the pipeline of a `pp` string, with its arguments checked. It loads no files."""
    if not isinstance(spec, str):
        raise UserError(f'pp must be a string such as "decode|resize(224)", not {spec!r}.')
    texts = map(str.strip, _OP_TEXT.findall(spec))
    return Pipeline([_parse_call(text) for text in texts if text], extend)


def _parse_call(text: str) -> _Call:
    try:
        match ast.parse(text, mode="eval").body:
            case ast.Name(name):
                args, kwargs = [], {}
            case ast.Call(ast.Name(name), positional, keywords):
                args = [ast.literal_eval(node) for node in positional]
                kwargs = {k.arg or "**": ast.literal_eval(k.value) for k in keywords}
            case _:
                raise ValueError(text)
    except (MemoryError, RecursionError, SyntaxError, TypeError, ValueError):
        raise UserError(
            f"Cannot read {text!r} in the pp string. Write name or name(arguments), where the "
            "arguments are numbers, quoted strings or lists, and put | between ops."
        ) from None
    return _Call(lookup(name), args, kwargs)


def _check_patches_come_last(ops: Sequence[Op]) -> None:
    """Refuses an op that would take a list of patches for a picture, and scramble it."""
    listed: set[str] = set()
    for op in ops:
        if op.inkey in listed and not op.scales and op.name != "copy":
            raise UserError(
                f"The pp op {op.name} needs a picture. Put it before {ops_patches.NAME}."
            )
        if op.name == ops_patches.NAME or op.inkey in listed:
            listed.add(op.outkey)
        else:
            listed.discard(op.outkey)


def _split(ops: Sequence[Op]) -> tuple[list[Op], list[Op]]:
    """Returns the host's ops and the device's: scaling that no later host op can notice."""
    host: list[Op] = []
    device: list[Op] = []
    for op in reversed(ops):
        noticed = any(_may_touch(later, op.outkey) for later in host)
        if op.scales and op.inkey == op.outkey and not noticed:
            device.insert(0, op)
        else:
            host.insert(0, op)
    return host, device


def _may_touch(op: Op, key: str) -> bool:
    """Whether an op may read or write the value of an entry."""
    if op.inkey:
        return key in (op.inkey, op.outkey)
    return op.name not in _FILTERS


def _float_keys(host_ops: Sequence[Op]) -> frozenset[str]:
    """Returns the entries that these ops scale, or make from a scaled one."""
    keys: set[str] = set()
    for op in host_ops:
        if op.scales or op.inkey in keys:
            keys.add(op.outkey)
        else:
            keys.discard(op.outkey)
    return frozenset(keys)
