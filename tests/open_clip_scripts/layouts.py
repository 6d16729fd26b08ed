"""Has open_clip embed the same files and texts with several models, after saving some of them.

Usage: layouts.py JOB.json. It has "images", "texts", and "models": a list of objects, each with
the "name" that open_clip is given, and the "out" file for its results. A model with "save" gets
random weights first, which are written into that file.
"""

import json
import sys
from pathlib import Path

import numpy as np
import open_clip
import torch
from PIL import Image
from safetensors.torch import save_file

job = json.loads(Path(sys.argv[1]).read_text())
torch.set_grad_enabled(False)
for entry in job["models"]:
    torch.manual_seed(0)
    saves = entry.get("save")
    model, _, transform = open_clip.create_model_and_transforms(
        entry["name"], require_pretrained=not saves, **entry.get("options", {})
    )
    model.eval()
    if saves:
        for parameter in model.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
        arrays = {name: x.contiguous() for name, x in model.state_dict().items()}
        if saves.endswith(".pt"):  # As a run on several devices writes it.
            arrays = {f"module.{name}": x for name, x in arrays.items()}
            torch.save(dict(epoch=1, name="run", state_dict=arrays, optimizer={}), saves)
        else:
            save_file(arrays, saves)
    pixels = torch.stack([transform(Image.open(path)) for path in job["images"]])
    ids = open_clip.get_tokenizer(entry["name"])(job["texts"])
    np.savez(
        entry["out"],
        image=model.encode_image(pixels, normalize=True),
        text=model.encode_text(ids, normalize=True),
        ids=ids,
        t=model.logit_scale,
    )
