"""What `python -m jaxmem.check` measures: DeepLabv3 with one block in each stage, in float32.

The batch is one device's, and takes a few GiB. With `cpu=True` the step takes 250 to 500 MiB, which
still outweighs what a process holds besides.
"""

from ml_collections import ConfigDict

from jaxmem.config import base_config, parse_arg


def get_config(arg: str | None = None) -> ConfigDict:
    on_cpu = parse_arg(arg, cpu=False).cpu
    config = base_config(trainer="segment")
    config.input.pp = "value_range(-1,1)"
    config.model.head.rates = (12,)
    if on_cpu:
        config.input.batch_size = 12
        config.model.image.res = 129
        config.model.backbone.depths = (1, 1)
        config.model.head.width = 32
    else:
        config.input.batch_size = 8
        config.model.image.res = 513
        config.model.backbone.depths = (1, 1, 1, 1)
    return config
