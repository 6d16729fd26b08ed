"""Trains a small image-text model on your pairs, taught by a released one.

python -m jaxmem.train --config configs/siglip_distill.py --config.input.data.path=pairs.csv

The student's size is an argument, as in siglip_distill.py:variant=S/16,res=160,max_len=32.
--config.teacher names another teacher, and --config.teacher=None trains the student alone.
"""

from ml_collections import ConfigDict

from jaxmem.config import base_config, parse_arg


def get_config(arg: str | None = None) -> ConfigDict:
    args = parse_arg(arg, variant="Ti/16", res=128, max_len=16)
    config = base_config(trainer="contrastive")
    config.teacher = "google/siglip-base-patch16-224"
    config.model.image.update(variant=args.variant, res=args.res)
    config.model.text.update(variant=args.variant.partition("/")[0], max_len=args.max_len)
    config.loss.kind = "softmax"
    config.loss.duplicates = "ignore"
    config.loss.distill = 4.0
    config.loss.teacher_temperature = 50.0  # At its own 117, it says little but which pair matches.

    image = f"decode|resize({args.res})|value_range(-1,1)"
    config.input.pp = f'{image}|tokenize({args.max_len},"c4_en")|keep("image","labels")'
    config.input.batch_size = 256
    config.input.data.holdout = 0.1
    config.total_epochs = 30
    config.dtype = "auto"

    config.lr = 1e-3
    config.wd = 1e-4
    config.optax = dict(b2=0.95)
    config.grad_clip_norm = 1.0
    config.schedule = dict(decay_type="cosine", warmup_percent=0.1)

    config.evals.heldout = dict(type="retrieval", data=dict(split="heldout"), pp=image)
    config.evals.heldout.log_percent = 0.1
    return config
