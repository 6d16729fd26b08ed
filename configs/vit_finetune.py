"""Fine-tunes released image weights on a folder of classes, and reports on a held-out tenth.

python -m jaxmem.train --config configs/vit_finetune.py --config.input.data.path=FOLDER

Arguments, as in vit_finetune.py:model=facebook/dinov2-small,res=112
  model       a ViT from transformers, timm or open_clip, or a classifier's workdir or .npz
  res         another image size than the model's
  lock_image  trains the head only, which is a linear probe
  keep_head   starts from the model's own head, not from a new one
  multilabel  the number of classes, for a table that gives each image a list of labels
"""

from typing import Any

from ml_collections import ConfigDict

from jaxmem.config import base_config, parse_arg
from jaxmem.errors import UserError
from jaxmem.weights import Repo, describe, kind, split_pp

_DEFAULT = "google/vit-base-patch16-224"
_DEFAULT_VALUES: dict[str, Any] = dict(  # Written out, so that planning needs no network.
    trainer="classify",
    model=dict(variant="B/16", res=224, pool_type="tok", activation="gelu", epsilon=1e-12),
    input=dict(pp='decode|resize(224,"bilinear",True)|value_range(-1,1)'),
)


def _is_from_transformers(source: str) -> bool:
    if kind(source) != "hf":
        return False
    repo = Repo(source)
    return repo.layout == "transformers" and "architecture" not in repo.json()  # Else it is timm's.


def get_config(arg: str | None = None) -> ConfigDict:
    args = parse_arg(arg, model=_DEFAULT, res=0, lock_image=False, keep_head=False, multilabel=0)
    released = _DEFAULT_VALUES if args.model == _DEFAULT else describe(args.model, "classify")
    if released["trainer"] != "classify":
        raise UserError(f"{args.model} is no classifier's run. Give its export with --format hf.")
    config = base_config(trainer="classify")
    config.model_init = args.model
    config.model.update(released["model"])
    config.model.res = args.res or config.model.res
    if not args.keep_head:
        config.model_load.dont_load = ("head/.*",)
    if args.model != _DEFAULT and _is_from_transformers(args.model):
        # Pool as its classifiers do, for the export.
        if config.model.pre_norm:
            config.model.update(pool_type="gap", registers=1, final_norm="none", proj_dim=None)
        elif config.model.layer_scale:
            config.model.pool_type = "tok_gap"
        elif config.model.pool_type == "map":
            config.model.pool_type = "gap"

    image, _ = split_pp(released["input"]["pp"], args.res)
    config.input.pp = f'{image}|keep("image","label")'
    if args.multilabel:
        onehot = f'onehot({args.multilabel},key="label",key_result="labels")'
        config.input.pp = f'{image}|{onehot}|keep("image","labels")'
        config.num_classes = args.multilabel
        config.loss = "sigmoid_xent"
    config.input.batch_size = 32
    config.input.data.holdout = 0.1
    config.total_epochs = 5
    config.ckpt_epochs = 1
    config.log_training_steps = 10
    config.dtype = "auto"
    config.memory.remat = "full"

    # No weight decay: it would pull the weights towards zero, not towards the released ones.
    config.lr = 2e-5
    config.lr_mults = [] if args.keep_head else [("head/.*", 50.0)]
    config.grad_clip_norm = 1.0
    cosine = dict(decay_type="cosine", warmup_percent=0.1)
    config.schedule = [("head/.*", cosine), (".*", None)] if args.lock_image else cosine

    config.evals.val = dict(type="classification", data=dict(split="heldout"), pp=config.input.pp)
    config.evals.val.log_epochs = 1
    return config
