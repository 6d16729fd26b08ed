"""What `python -m jaxmem.check` measures: ViT-S/16 with three layers, and no remat.

The batch is one device's, and takes a few GiB. With `cpu=True` the step takes 250 to 500 MiB, which
still outweighs what a process holds besides.
"""

from ml_collections import ConfigDict

from jaxmem.config import base_config, parse_arg


def get_config(arg: str | None = None) -> ConfigDict:
    on_cpu = parse_arg(arg, cpu=False).cpu
    config = base_config(trainer="classify")
    config.input.pp = 'value_range(-1,1)|keep("image","label")'
    config.num_classes = 1000
    config.grad_clip_norm = 1.0
    config.model.depth = 3
    if on_cpu:
        config.input.batch_size = 96
        config.model.variant = "mu/16"
    else:
        config.input.batch_size = 448
        config.model.variant = "S/16"
        config.dtype = "bfloat16"
    return config
