"""Each checkpoint keeps the config under which it was saved."""

import jax
from etils import epath
from support import TOY

from jaxmem.config import load_config
from jaxmem.loop import training
from jaxmem.workdir.runs import read_config


def test_each_step_has_the_config_that_was_in_force(tmp_path):
    for steps, alpha in (1, 2.0), (2, 4.0), (3, 8.0):
        keys = {"total_steps": steps, "ckpt_keep_last": 3, "lora": dict(rank=2, alpha=alpha)}
        config = load_config(TOY, keys | {"schedule.warmup_steps": 0, "lora.whole": "bias"})
        training.train(config, jax.devices()[:1], str(tmp_path), change_config=True)
    found = [read_config(epath.Path(tmp_path), step=x).lora.alpha for x in (1, 2, 3, None)]
    assert found == [2, 4, 8, 8]
