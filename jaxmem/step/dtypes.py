"""What `dtype=auto` stands for on each kind of device."""

from typing import Any

from ml_collections import ConfigDict

from jaxmem.config.load import override
from jaxmem.runtime.compiling import Chip

AUTO = "auto"


def fastest(chip: Chip) -> str:
    """Returns the dtype of 16 bits for which the chip has matrix units, or else float32."""
    if chip.platform == "tpu" or chip.capability >= (8, 0):
        return "bfloat16"
    if chip.capability >= (7, 0):
        return "float16"
    return "float32"


def resolved(config: ConfigDict, device: Any) -> ConfigDict:
    """Returns the config with this device's dtype in the place of `auto`."""
    if config.dtype != AUTO:
        return config
    return override(config, {"dtype": fastest(Chip.of(device))})
