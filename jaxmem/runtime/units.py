"""Numbers as people read them."""


def memory(count: float | None) -> str:
    """Formats bytes in binary units."""
    if count is None:
        return "-"
    for unit, size in ("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10):
        if abs(count) >= size:
            decimals = 2 if unit == "GiB" else 1
            return f"{count / size:,.{decimals}f} {unit}"
    return f"{count:.0f} B"


def count(number: float) -> str:
    """Formats a large count with a decimal prefix."""
    for prefix, size in ("P", 1e15), ("T", 1e12), ("G", 1e9), ("M", 1e6), ("k", 1e3):
        if number >= size:
            return f"{number / size:,.1f} {prefix}"
    return f"{number:.0f}"


def seconds(time: float) -> str:
    """Formats a duration to about three digits."""
    for unit, size in ("s", 1), ("ms", 1e-3):
        if time >= size:
            return f"{figure(time / size)} {unit}"
    return f"{figure(time / 1e-6)} us"


def figure(number: float) -> str:
    """Formats a number to three digits, or to more if it is whole by then."""
    return f"{number:,.0f}" if number >= 99.95 else f"{number:#.3g}"
