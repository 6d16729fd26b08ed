"""The keys of big_vision's two-tower configs that have no counterpart here."""

from typing import Any

from jaxmem.errors import UserError

_ONLY_VALUE = {
    "model_name": "proj.image_text.two_towers",
    "image_model": "vit",
    "text_model": "proj.image_text.text_transformer",
    "head_zeroinit": False,
    "posemb": "learn",
    "rep_size": False,
}


def translate(config: dict[str, Any]) -> None:
    """Removes them in place, and refuses a value that would need one."""
    model = _section(config, "model")
    towers = _section(model, "image"), _section(model, "text")
    for scope in config, model, *towers:
        for key, only in _ONLY_VALUE.items():
            value = scope.pop(key, None)
            if value not in (only, None):
                raise UserError(
                    f"{key}={value!r} has no equivalent. Use {only!r}, "
                    "or set trainer to your own file."
                )
        if not scope.get("model_load", True):
            del scope["model_load"]
    if model.get("bias_init", 0) is None:
        if _section(config, "loss").get("kind") != "softmax":
            raise UserError("model.bias_init=None needs loss.kind='softmax'. Or give a number.")
        del model["bias_init"]


def _section(parent: dict[str, Any], key: str) -> dict[str, Any]:
    return parent[key] if isinstance(parent.get(key), dict) else {}
