"""Turns command-line text into values, and checks values against their keys."""

import ast
import copy
import math
import numbers
from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from jaxmem.config.keys import Choice, Number, without_lever
from jaxmem.errors import UserError, unknown

_WORDS = {"true": True, "false": False, "none": None}


def plain(value: Any) -> Any:
    """Returns a deep copy made of plain dicts, lists and tuples."""
    if isinstance(value, ConfigDict | Mapping):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [plain(item) for item in value]
    if isinstance(value, tuple):
        return tuple(plain(item) for item in value)
    return copy.copy(value)


def split_commas(text: str) -> list[str]:
    """Splits at the commas that stand outside brackets."""
    parts = [""]
    depth = 0
    for char in text:
        if char in "([{":
            depth += 1
        elif char in ")]}":
            depth -= 1
        if char == "," and depth == 0:
            parts.append("")
        else:
            parts[-1] += char
    return parts


class _DictCalls(ast.NodeTransformer):
    """Rewrites `dict(a=1)`, as config files spell it, to the literal `{"a": 1}`."""

    def visit_Call(self, node: ast.Call) -> ast.AST:
        is_dict = isinstance(node.func, ast.Name) and node.func.id == "dict"
        if not is_dict or node.args:
            return node
        keys: list[ast.expr | None] = [
            ast.Constant(k.arg) if k.arg else None for k in node.keywords
        ]
        return ast.Dict(keys, [self.visit(k.value) for k in node.keywords])

    def visit_Dict(self, node: ast.Dict) -> ast.AST:
        """Gives pairs where a ConfigDict cannot hold the keys: with dots, or of mixed types."""
        items = ast.literal_eval(self.generic_visit(node))
        if len(set(map(type, items))) > 1 or any("." in str(key) for key in items):
            items = list(items.items())
        return ast.Constant(items)


def from_text(text: str, spec: Any) -> Any:
    """Reads a Python literal or `dict(...)`, unless the key holds text or `text` is neither."""
    if isinstance(without_lever(spec), str | Choice):
        return text
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    try:
        return ast.literal_eval(_DictCalls().visit(ast.parse(text.strip(), mode="eval")))
    except (ValueError, SyntaxError, TypeError):
        return text


def checked(key: str, value: Any, spec: Any) -> Any:
    """Returns `value` in the type that `spec` asks for, or says what would do."""
    spec = without_lever(spec)
    if isinstance(spec, Choice):
        if value not in spec.values:
            raise unknown(f"value of {key}", value, spec.values)
    elif isinstance(spec, Number):
        if value is None and not spec.default:
            return spec.default
        value = checked(key, value, 0 if spec.default is None else spec.default)
        if not spec.low <= value < spec.high:
            below = f" and below {spec.high:,}" if math.isfinite(spec.high) else ""
            unset = " None gives its default." if spec.default is None else ""
            raise UserError(f"{key} must be at least {spec.low}{below}, not {value}.{unset}")
    elif isinstance(spec, bool):
        _expect(value in (True, False), key, "True or False", value)
        return bool(value)
    elif isinstance(spec, int | float):
        real = isinstance(value, numbers.Real) and not isinstance(value, bool)
        _expect(real and math.isfinite(value), key, "a number", value)
        _expect(isinstance(spec, float) or value == int(value), key, "a whole number", value)
        return type(spec)(value)
    elif isinstance(spec, str):
        _expect(isinstance(value, str) or value is None, key, "text", value)
        return value or ""
    elif isinstance(spec, tuple):
        _expect(isinstance(value, tuple | list) or value is None, key, "a list", value)
        return tuple(value or ())
    elif isinstance(spec, Mapping):
        _expect(isinstance(value, Mapping) or value is None, key, "a dict", value)
        return dict(value or {})
    return value


def _expect(holds: bool, key: str, kind: str, value: Any) -> None:
    if not holds:
        raise UserError(f"{key} must be {kind}, not {value!r}.")


def parse_arg(arg: str | None, **defaults: Any) -> ConfigDict:
    """Reads the text after the colon in `--config file.py:res=128,runlocal`.

    A bare name means True, and a lone value goes to the first argument.
    """
    values = dict(defaults)
    items = [item.strip() for item in split_commas(arg or "") if item.strip()]
    for item in items:
        name, equals, text = item.partition("=")
        if not equals and name in defaults:
            text = "True"
        elif not equals and len(items) == 1 and defaults:
            name = next(iter(defaults))
            text = item
        if name not in defaults:
            raise unknown("config argument", name, defaults)
        values[name] = checked(name, from_text(text, defaults[name]), defaults[name])
    return ConfigDict(values).lock()
