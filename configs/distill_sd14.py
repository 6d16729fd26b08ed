"""BK-SDM's recipe (arXiv 2305.15798) for Stable Diffusion 1.4, on your own image-text pairs.

Arguments, as in distill_sd14.py:student=tiny,teacher=./my-pipeline
  student  base, small or tiny; the id or ./folder of a student's pipeline, to go on from it;
           or none, to fine-tune the teacher itself
  teacher  the id or folder of a diffusers pipeline, also a student's, whose sizes are then used
  res      another image size than the teacher's: one side, or (height,width)
"""

from ml_collections import ConfigDict

from jaxmem.config import base_config, parse_arg
from jaxmem.weights import describe

_DEFAULT = "CompVis/stable-diffusion-v1-4"
_PROMPTS = [
    "a red kite above a wheat field",
    "a watercolour of a harbour at dawn",
    "a tabby cat asleep on a pile of books",
    "a bowl of noodle soup, seen from above",
]


def get_config(arg: str | None = None) -> ConfigDict:
    args = parse_arg(arg, student="base", teacher=_DEFAULT, res=None)
    config = base_config(trainer="distill")
    config.model_init = args.teacher
    if args.teacher != _DEFAULT:  # Its sizes are the defaults, so that planning needs no network.
        config.model.update(describe(args.teacher)["model"])
    config.model.student = args.student
    if "/" in args.student:
        config.model.student = describe(args.student)["model"]["teacher"]
        config.model_init = dict(teacher=args.teacher, student=args.student)
    res = args.res or config.model.image.res or 512
    config.model.image.res = res

    # References, so that the preprocessing follows overrides of model_init and of a square size.
    sides = config.model.image.get_ref("res").to_str()
    shorter = sides if isinstance(res, int) else str(max(res))
    image = "decode|resize_small(" + shorter + ',"bilinear",True)|central_crop(' + sides + ")"
    teacher = args.teacher if "/" in args.student else config.get_ref("model_init")
    text = f'tokenize({config.model.text.max_len},r"' + teacher + '/tokenizer")'
    config.input.pp = image + "|flip_lr|value_range(-1,1)|" + text + '|keep("image","labels")'
    config.input.batch_size = 256
    config.total_steps = 50_000

    config.dtype = "bfloat16"
    config.memory.remat = "full"

    config.lr = 5e-5
    config.wd = 0.01
    config.wd_mode = "adamw"
    config.wd_mults = [(".*", 1.0)]
    config.grad_clip_norm = 1.0

    config.evals.prompts = dict(type="samples", prompts=_PROMPTS, log_steps=1000)
    return config
