"""What `python -m jaxmem.check` measures: a U-Net of two stages, with one stage of a VAE.

The batch is one device's, and takes a few GiB. With `cpu=True` the step takes 250 to 500 MiB, which
still outweighs what a process holds besides.
"""

from ml_collections import ConfigDict

from jaxmem.config import base_config, parse_arg


def get_config(arg: str | None = None) -> ConfigDict:
    on_cpu = parse_arg(arg, cpu=False).cpu
    config = base_config(trainer="distill")
    config.input.pp = "value_range(-1,1)"
    config.model.student = "tiny"
    config.model.text.depth = 2
    if on_cpu:
        config.input.batch_size = 48
        config.model.image.res = 16
        config.model.unet.update(widths=(32, 32), num_heads=2, groups=8)
        config.model.vae.widths = ()
        config.model.text.update(variant="mu", vocab_size=16)
    else:
        config.input.batch_size = 48
        config.model.image.res = 32
        config.model.unet.widths = (320, 320)
        config.model.vae.update(widths=(128,), units=1)
        config.dtype = "bfloat16"
    return config
