"""Fine-tunes released weights on your own pairs, and reports retrieval on a held-out tenth.

python -m jaxmem.train --config configs/siglip_finetune.py --config.input.data.path=pairs.csv

Arguments, as in siglip_finetune.py:model=google/siglip2-base-patch16-224,lock_image
  model       a Hugging Face id or folder (SigLIP, SigLIP 2 or CLIP, from transformers or
              open_clip), a checkpoint of open_clip's, a .npz or a workdir
  res         another image size than the model's
  max_len     another number of tokens than the model's; more interpolates its positions
  max_patches NaFlex's budget of patches, for any model; 0 is a fixed resolution
  lock_image  trains the text tower only
  lora        trains adapters of rank 16 only, at a learning rate that suits them
"""

from typing import Any

from ml_collections import ConfigDict

from jaxmem import model_keys
from jaxmem.config import Number, base_config, checked, parse_arg
from jaxmem.errors import UserError
from jaxmem.weights import describe, split_pp, with_budget

_DEFAULT = "google/siglip-base-patch16-224"
_DEFAULT_VALUES: dict[str, Any] = dict(  # Written out, so that planning needs no network.
    model=dict(form="siglip", image=dict(res=224), text=dict(max_len=64)),
    input=dict(pp=f'decode|resize(224,"bicubic",True)|value_range(-1,1)|tokenize(64,"{_DEFAULT}")'),
)


def get_config(arg: str | None = None) -> ConfigDict:
    args = parse_arg(
        arg, model=_DEFAULT, res=0, max_len=0, max_patches=None, lock_image=False, lora=False
    )
    released = _DEFAULT_VALUES if args.model == _DEFAULT else describe(args.model)
    if "form" not in released.get("model", ()):
        raise UserError(f"{args.model} is not an image-text model. Give SigLIP or CLIP weights.")
    config = base_config(trainer="contrastive")
    config.model_init = args.model
    config.model.update(released["model"])
    config.model.image.res = args.res or config.model.image.res
    config.model.text.max_len = args.max_len or config.model.text.max_len
    config.loss.kind = "softmax"  # Also for SigLIP, whose bias suits only a batch of 32,768.
    config.loss.duplicates = "ignore"  # Or examples with one caption would be pushed apart.

    image, text = split_pp(released["input"]["pp"], args.res, args.max_len)
    if args.max_patches is not None:
        budget = checked("max_patches", args.max_patches, Number(0))
        patch_size, _ = model_keys.patch_size(config.model)
        config.model.image.max_patches = budget
        image = with_budget(image, budget, patch_size, config.model.image.res)
    config.input.pp = f'{image}|{text}|keep("image","labels")'
    config.input.batch_size = 64
    config.input.data.holdout = 0.1
    config.total_epochs = 5
    config.ckpt_epochs = 1
    config.log_training_steps = 10
    config.dtype = "auto"
    config.memory.remat = "full"

    # No weight decay: it would pull the weights towards zero, not towards the released ones.
    config.lr = 1e-5
    config.optax = dict(b2=0.95)
    config.grad_clip_norm = 1.0
    cosine = dict(decay_type="cosine", warmup_percent=0.1)
    config.schedule = [("img/.*", None), (".*", cosine)] if args.lock_image else cosine
    if args.lora:
        config.lora.rank = 16
        config.lr = 5e-4

    config.evals.heldout = dict(type="retrieval", data=dict(split="heldout"), pp=image)
    config.evals.heldout.log_epochs = 1
    return config
