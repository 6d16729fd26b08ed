"""The types of evaluator, and the step from a config entry to an evaluator."""

import contextlib
import dataclasses
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from jax.sharding import Mesh

from jaxmem.config import durations
from jaxmem.errors import UserError, unknown
from jaxmem.evaluators.base import Evaluator, Options
from jaxmem.evaluators.passes import LossPass, Pass, usual_passes
from jaxmem.runtime import plugins
from jaxmem.runtime.registry import Registry
from jaxmem.trainer import Trainer

_Build = Callable[[str, Any, Mapping[str, Any], Mesh], Evaluator]
_Passes = Callable[[Any, Mapping[str, Any], Mesh, Trainer], Sequence[Pass | LossPass]]
_B = TypeVar("_B", bound=_Build)


class _Type(NamedTuple):
    build: _Build
    options: type[Any]
    needs: Sequence[str]
    passes: _Passes | None


_WHEN = durations.spellings(*durations.EVAL_DURATIONS)
_TYPES = Registry[_Type]()


def register(
    name: str,
    *,
    options: type[Any] = Options,
    needs: Sequence[str] = (),
    passes: _Passes | None = None,
) -> Callable[[_B], _B]:
    """Returns a decorator that makes a function the evaluator of that `evals.NAME.type`.

    The function takes the entry's name, its options, the config and the mesh. It opens its data,
    and returns an `Evaluator`: a function from a `Model` to metrics. All hosts call both together.

    Args:
        name: The type.
        options: A dataclass, whose fields are the keys that the entry takes.
        needs: The names in `Trainer.predict` that it calls. A plan counts one pass of each, on
            examples like those of training.
        passes: For an evaluator that calls them on anything else. From the options, the config, the
            mesh and the `Trainer`, it returns a `Pass` for each call to plan. It opens no data.
    """

    def decorator(build: _B) -> _B:
        _TYPES.add(name, _Type(build, options, needs, passes), build)
        return build

    return decorator


def check_evaluator(
    name: str, options: Mapping[str, Any], predictions: Container[str] | None = None
) -> None:
    """Raises UserError if `config.evals[name]` has a mistake, or needs other `predictions`."""
    with _blaming(name):
        kind, _ = _read(options)
        if predictions is not None:
            _check_needs(kind, predictions)


def build_evaluator(
    name: str, options: Mapping[str, Any], config: Mapping[str, Any], mesh: Mesh
) -> Evaluator:
    """Opens the data of `config.evals[name]`. All hosts build and call an evaluator together."""
    with _blaming(name):
        kind, checked = _read(options)
        return kind.build(name, checked, config, mesh)


def passes_of(
    entry: Mapping[str, Any], config: Mapping[str, Any], mesh: Mesh, trainer: Trainer
) -> tuple[Sequence[Pass | LossPass], str]:
    """Returns the calls to plan for an entry of `config.evals`, with a caveat for a guess."""
    entry = dict(entry)
    for key in "data", "fit_data":
        data = entry.get(key)
        if isinstance(data, dict) and not (data.get("name") or data.get("path")):
            entry[key] = {"name": "unopened"}  # It is the run's, which a plan need not be told.
    kind, options = _read(entry)
    _check_needs(kind, trainer.predict)
    if kind.passes:
        return kind.passes(options, config, mesh, trainer), ""
    if kind.needs:
        return usual_passes(kind.needs, options, config, mesh, trainer), ""
    if not trainer.predict:
        raise UserError("the trainer has no predict function for it to call")
    caveat = (
        "does not say which of the trainer's predict functions it needs, so one pass of each is "
        "planned. Whatever else it computes is not planned."
    )
    return usual_passes(list(trainer.predict), options, config, mesh, trainer), caveat


def _check_needs(kind: _Type, predictions: Container[str]) -> None:
    for needed in kind.needs:
        if needed not in predictions:
            raise UserError(f"This type needs the trainer to offer predict[{needed!r}].")


def _read(entry: Mapping[str, Any]) -> tuple[_Type, Any]:
    """Returns the type of an entry of `config.evals`, and an instance of that type's options."""
    given = {key: x for key, x in entry.items() if key not in (*_WHEN, "ema")}
    kind = _find_type(str(given.pop("type", "")))
    fields = {field.name: field for field in dataclasses.fields(kind.options)}
    surplus = [key for key in given if key not in fields]
    if surplus:
        raise _unknown_options(surplus, list(fields))
    given = {key: value for key, value in given.items() if value is not None}
    for key, field in fields.items():
        if field.default is dataclasses.MISSING and key not in given:
            raise UserError(f"The option {key!r} must be set.")
    return kind, kind.options(**given)


def _find_type(name: str) -> _Type:
    """Returns the registered type of this name, or the one that the file of this name defines."""
    registered = _TYPES.find(name)
    if registered is not None:
        return registered
    file = Path(name).expanduser()
    if not file.is_file():
        raise unknown("type", name, [*sorted(_TYPES.entries), "the path of a Python file"])
    module = plugins.load(file, "build")
    defined = vars(module)
    options = defined.get("Options", Options)
    return _Type(module.build, options, needs=defined.get("NEEDS", ()), passes=None)


def _unknown_options(keys: list[str], valid: list[str]) -> UserError:
    first, *others = keys
    message = str(unknown("option", first, valid))
    if others:
        message = message.replace(" Valid:", f" Nor does it take {', '.join(others)}. Valid:")
    return UserError(message)


@contextlib.contextmanager
def _blaming(name: str) -> Iterator[None]:
    """Puts the evaluator's name in front of any UserError."""
    try:
        yield
    except UserError as error:
        raise UserError(f"evals.{name}: {error}") from None
