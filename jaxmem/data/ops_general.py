"""`pp` ops that rearrange an example's entries."""

from jaxmem.data.registry import Op, Transform, register, require_names


@register("keep")
def keep(*keys: str) -> Transform:
    """Drops all other entries."""
    require_names(*keys)
    return lambda example, rng: {key: example[key] for key in keys if key in example}


@register("copy")
def copy(inkey: str, outkey: str) -> Op:
    """Gives an entry a second name."""
    require_names(inkey, outkey)
    return Op("copy", lambda value, rng: value, inkey, outkey)
