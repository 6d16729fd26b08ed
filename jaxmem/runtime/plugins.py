"""Loads configs, trainers and evaluators from their files."""

import contextlib
import contextvars
import functools
import hashlib
import importlib.util
import logging
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

from jaxmem.errors import UserError, in_file, unknown

OWN = "_jaxmem_"
"""Starts the names of the modules that are loaded from a user's files."""
SHIPPED = "jaxmem.trainers."
"""Starts those of the shipped trainers."""
UNTRUSTED = "untrusted:"
"""Starts a trainer's path that came from stored data. `trainer_module` refuses to run it."""

browsing = contextvars.ContextVar("browsing", default=False)
_config_folder: contextvars.ContextVar[Path] = contextvars.ContextVar("folder", default=Path())
_added_folders: set[str] = set()


def _shipped(kind: str) -> Path:
    """Finds `configs` or `trainers`: inside the package in a wheel, beside it in a checkout."""
    package = Path(__file__).resolve().parents[1]
    return package / kind if (package / kind).is_dir() else package.parent / kind


@functools.cache
def shipped_trainers() -> dict[str, Path]:
    """Returns the file of each shipped trainer, by name."""
    return {file.parent.name: file for file in sorted(_shipped("trainers").glob("*/trainer.py"))}


def config_module(path: str) -> ModuleType:
    """Returns the config file at `path`. A missing `configs/NAME.py` means the shipped one."""
    file = Path(path).expanduser()
    if not file.is_file():
        shipped = {x.name: x for x in sorted(_shipped("configs").glob("[!_]*.py"))}
        if file.name not in shipped or str(file.parent) not in (".", "configs"):
            raise unknown("config file", path, (f"configs/{name}" for name in shipped))
        file = shipped[file.name]
    return load(file, "get_config")


@contextlib.contextmanager
def reading_config(module: ModuleType) -> Iterator[None]:
    """Meanwhile, `resolve` looks in this config's folder before the working directory."""
    token = _config_folder.set(Path(str(module.__file__)).parent)
    try:
        yield
    finally:
        _config_folder.reset(token)


def resolve(name: str) -> str:
    """Returns a shipped trainer's name as it is, and a path that exists as an absolute one."""
    places = (folder / Path(name).expanduser() for folder in (_config_folder.get(), Path()))
    found = next((place.resolve() for place in places if _entry(place).is_file()), None)
    if name not in shipped_trainers():
        return str(found or name)
    if found and found.is_dir() and _entry(found) != shipped_trainers()[name]:
        _warn_of_namesake(name, found)
    return name


@functools.cache
def _warn_of_namesake(name: str, folder: Path) -> None:
    logging.getLogger(__name__).warning(
        "The trainer %s is the shipped one. For the one in %s, write ./%s.", name, folder, name
    )


def _entry(path: Path) -> Path:
    return path / "trainer.py" if path.is_dir() else path


def trainer_module(name: str) -> ModuleType:
    """Returns the shipped trainer of that name, or the user's file or folder at that path."""
    if name.startswith(UNTRUSTED):
        raise UserError(
            f"The weights name the trainer {name.removeprefix(UNTRUSTED)!r}, and stored data may "
            "not run code. If you trust that code, give its path as --trainer PATH, or as "
            "jaxmem.load(source, trainer=PATH). model_init and --format npz do not need it."
        )
    file = shipped_trainers().get(name) or _entry(Path(resolve(name)))
    if not file.is_file():
        paths = "the path of a Python file, or of a folder with a trainer.py"
        raise unknown("trainer", name, [*shipped_trainers(), paths])
    return load(file, "build")


def shipped_modules() -> dict[str, ModuleType]:
    """Loads all shipped trainers, to look for something. Meanwhile `browsing` is true."""
    token = browsing.set(True)
    try:
        return {name: trainer_module(name) for name in shipped_trainers()}
    finally:
        browsing.reset(token)


def vetted(stored: object) -> str:
    """Marks a trainer that stored data names, unless it is shipped or the user has loaded it."""
    name = str(stored).removeprefix(UNTRUSTED)
    trusted = name in shipped_trainers() or _module_name(_entry(Path(name))) in sys.modules
    return name if trusted else UNTRUSTED + name


def load(file: Path, function: str) -> ModuleType:
    """Returns the module in `file`, which is run only once and must define `function`."""
    file = file.resolve()
    module = sys.modules.get(_module_name(file)) or _run(file)
    if not callable(getattr(module, function, None)):
        raise UserError(f"{file} must define {function}().")
    return module


def _module_name(file: Path) -> str:
    """Returns a file's module name. Each folder is its own package, so copies share nothing."""
    folder = file.parent
    own = OWN + hashlib.sha256(bytes(folder)).hexdigest()[:12]
    package = SHIPPED + folder.name if folder.parent == _shipped("trainers") else own
    return f"{package}.{file.stem.replace('.', '_')}"


def add_package(name: str, path: list[str]) -> None:
    """Makes a folder's files importable under `name`, without running any."""
    package = sys.modules.setdefault(name, ModuleType(name))
    package.__path__ = path
    package.__file__ = str(Path(path[0], "__init__.py"))  # TFDS finds a builder's folder by this.


def _run(file: Path) -> ModuleType:
    """Runs a file, which may import its siblings as `from . import x`, or as `import x`."""
    spec = importlib.util.spec_from_file_location(_module_name(file), file)
    if spec is None or spec.loader is None:
        raise UserError(f"{file} is not a Python file.")
    folder = str(file.parent)
    add_package(str(spec.parent), [folder])
    if spec.name.startswith(OWN) and folder not in sys.path:
        # After the libraries, so that no sibling hides one, but before earlier files' folders.
        earlier = [i for i, path in enumerate(sys.path) if path in _added_folders]
        sys.path.insert(min(earlier, default=len(sys.path)), folder)
        _added_folders.add(folder)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        del sys.modules[spec.name]
        if isinstance(error, ImportError) and str(error.name).startswith("big_vision"):
            raise UserError(
                f"{file} imports big_vision. Put its checkout on PYTHONPATH, or take parse_arg "
                "from jaxmem.config instead."
            ) from error
        raise in_file(str(file), error) from error
    return module
