"""Vision training in JAX with flat, known memory and exact results.

`docs/architecture.md` lists the public names. Everything else is private and may change.
"""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jaxmem.inference import load

__all__ = ["load"]


def __getattr__(name: str) -> Any:
    """Imports `load` at first use, so that `--help` and `jaxmem.losses` do not wait for it."""
    if name == "load":
        from jaxmem.inference import load

        return load
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
