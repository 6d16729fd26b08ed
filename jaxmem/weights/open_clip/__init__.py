"""open_clip's layout, in and out: its configs, the names of its arrays, and its preprocessing."""

from jaxmem.weights.open_clip.architecture import Architecture, architecture
from jaxmem.weights.open_clip.arrays import read
from jaxmem.weights.open_clip.configs import Config, NoConfig, find_config
from jaxmem.weights.open_clip.exports import config_of, write_folder
from jaxmem.weights.open_clip.preprocessing import inference_pp

__all__ = [
    "Architecture",
    "Config",
    "NoConfig",
    "architecture",
    "config_of",
    "find_config",
    "inference_pp",
    "read",
    "write_folder",
]
