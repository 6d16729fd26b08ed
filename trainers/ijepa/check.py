"""What `python -m jaxmem.check` measures: ViT-H/14 and its predictor, with two layers each.

The batch is one device's, and takes a few GiB. With `cpu=True` the step takes 250 to 500 MiB, which
still outweighs what a process holds besides.
"""

from ml_collections import ConfigDict

from jaxmem.config import base_config, parse_arg


def get_config(arg: str | None = None) -> ConfigDict:
    on_cpu = parse_arg(arg, cpu=False).cpu
    config = base_config(trainer="ijepa")
    config.input.pp = "value_range(-1,1)"
    config.model.image.depth = 2
    config.model.predictor.depth = 2
    if on_cpu:
        config.input.batch_size = 64
        config.model.image.variant = "mu/14"
        config.model.predictor.width = 32
        config.mask.group_size = 32
    else:
        config.input.batch_size = 256
        config.model.image.variant = "H/14"
        config.dtype = "bfloat16"
        config.memory.remat = "full"
    return config
