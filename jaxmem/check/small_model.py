"""The small image-text model on which steps and checkpoints are compared."""

from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from jaxmem.check.outcome import Bench
from jaxmem.config import base_config
from jaxmem.config.load import override

DEVICE_BATCH = 8
SIDE, TOKENS, VOCABULARY = 24, 5, 16
FLOOR = 0.01
"""The `floor` of the error in a tree of its parameters."""


def config_with(bench: Bench, settings: Mapping[str, Any]) -> ConfigDict:
    """Returns its config, in float32 and with no lever pulled unless `settings` say otherwise."""
    config = base_config()
    config.input.batch_size = DEVICE_BATCH * len(bench.devices)
    config.input.pp = f'decode|value_range(-1,1)|tokenize({TOKENS},"digits")|keep("image","labels")'
    config.input.workers = 0
    config.total_steps = 4

    width = 32 if bench.on_cpu else 256
    tower = dict(width=width, depth=2, mlp_dim=4 * width, num_heads=4)
    config.model.image.update(tower, res=SIDE, patch_size=8, pool_type="gap")
    config.model.text.update(tower, vocab_size=VOCABULARY, max_len=TOKENS)

    config.lr = 0.01
    config.optax = dict(eps=1.0)  # With the usual one, Adam makes whole steps of rounding errors.
    config.grad_clip_norm = 1.0
    return override(config, settings)
