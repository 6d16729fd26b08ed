"""What `python -m jaxmem.check` measures: SigLIP B/16 with three layers in each tower.

The batch is one device's, and takes a few GiB. With `cpu=True` the step takes 250 to 500 MiB, which
still outweighs what a process holds besides.
"""

from ml_collections import ConfigDict

from jaxmem.config import base_config, parse_arg


def get_config(arg: str | None = None) -> ConfigDict:
    on_cpu = parse_arg(arg, cpu=False).cpu
    config = base_config(trainer="contrastive")
    config.input.pp = "value_range(-1,1)"
    config.grad_clip_norm = 1.0
    config.model.image.depth = 3
    config.model.text.depth = 3
    if on_cpu:
        config.input.batch_size = 96
        config.model.image.update(variant="mu/16")
        config.model.text.update(variant="mu")
    else:
        config.input.batch_size = 512
        config.dtype = "bfloat16"
        config.memory.remat = "full"
    return config
