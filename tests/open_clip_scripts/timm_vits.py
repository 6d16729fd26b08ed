"""Saves random ViTs with timm, and prints what timm computes with them and with other folders.

Usage: timm_vits.py JOB.json. The job has "images", the "models" to save, the "sources" that timm
loads, and the "exports" that transformers loads too. "res" is another size for the first model, and
"names" is a regex for the architectures to describe.
"""

import json
import re
import sys
from pathlib import Path

import timm
import torch
from PIL import Image
from timm.models.vision_transformer import Attention, Block, VisionTransformer
from transformers import AutoImageProcessor, AutoModelForImageClassification

JOB = json.loads(Path(sys.argv[1]).read_text())
IMAGES = [Image.open(path) for path in JOB["images"]]


def save(folder, architecture, model_args, pretrained_cfg, label_names):
    torch.manual_seed(0)
    model = timm.create_model(architecture, **model_args)
    for x in model.parameters():  # Biases and norms too, which start as constants.
        x += 0.2 * torch.randn_like(x)
    timm.models.save_for_hf(
        model,
        folder,
        model_config=dict(label_names=label_names),
        data_config=pretrained_cfg,
        safe_serialization=True,
    )


def outputs(source, res=None):
    scheme = "local-dir:" if Path(source).is_dir() else "hf-hub:"
    model = timm.create_model(scheme + source, pretrained=True, img_size=res).eval()
    settings = timm.data.resolve_model_data_config(model)
    if res:
        settings |= dict(input_size=(3, res, res), crop_pct=1)
    x = torch.stack(list(map(timm.data.create_transform(**settings), IMAGES)))
    features = model.forward_head(model.forward_features(x), pre_logits=True)
    return dict(logits=model(x).tolist(), features=features.tolist())


def wrapped(folder):
    """Returns what transformers makes of a folder, and saves it again beside that."""
    model, info = AutoModelForImageClassification.from_pretrained(folder, output_loading_info=True)
    assert not any(info.values()), info
    logits = model(**AutoImageProcessor.from_pretrained(folder)(IMAGES)).logits
    model.save_pretrained(f"{folder}_again")
    return dict(logits=logits.tolist(), labels=list(model.config.id2label.values()))


def architecture(name):
    """Returns the shapes of a model, and the settings that they do not show."""
    with torch.device("meta"):
        model = timm.create_model(name, num_classes=0, weight_init="skip")
    block = model.blocks[0]
    assert (type(model), type(block), type(block.attn)) == (VisionTransformer, Block, Attention)
    return dict(
        shapes={key: x.shape for key, x in model.state_dict().items()},
        num_heads=block.attn.num_heads,
        activation=type(block.mlp.act).__name__,
        epsilon=block.norm1.eps,
        pool=model.global_pool,
        pools_prefix=model.pool_include_prefix,
    )


torch.set_grad_enabled(False)
for folder, settings in JOB["models"].items():
    save(folder, **settings)
first = next(iter(JOB["models"]))
results = dict(
    outputs={x: outputs(x) for x in (*JOB["models"], *JOB["sources"], *JOB["exports"])},
    resized=outputs(first, JOB["res"]),
    wrapped={folder: wrapped(folder) for folder in JOB["exports"]},
    architectures={x: architecture(x) for x in timm.list_models() if re.fullmatch(JOB["names"], x)},
)
print(json.dumps(results))
