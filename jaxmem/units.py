"""Numbers as people read them."""


def memory(count: float | None) -> str:
    """Formats bytes in binary units."""
    if count is None:
        return "-"
    for unit, size in ("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10):
        if abs(count) >= size:
            return f"{count / size:,.{2 if unit == 'GiB' else 1}f} {unit}"
    return f"{count:.0f} B"
