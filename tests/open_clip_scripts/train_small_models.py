"""Trains a small CLIP and a small SigLIP with open_clip's own `main`, and notes what happened.

Usage: train_small_models.py FOLDER FLAG...

FOLDER holds train.csv, val.csv, a folder val/NAME for each class, and templates.txt. Each model's
starting weights go to FOLDER/MODEL, and its run to FOLDER/logs/MODEL, with a file `notes.json`.
"""

import json
import math
import sys
from pathlib import Path
from unittest import mock

import open_clip
import tokenizers
import torch
import transformers
from open_clip_train import data, main, zero_shot
from safetensors.torch import save_file

ROOT = Path(sys.argv[1])
FLAGS = sys.argv[2:]
TEXT = dict(width=32, heads=2, layers=2, context_length=12, hf_tokenizer_name="in-the-folder")
TRUNK = dict(img_size=32, patch_size=8, embed_dim=32, depth=2, num_heads=2)


def save_tokenizer(folder):
    """Saves one with a token for each word, and the highest id at the end. Returns its size."""
    text = (ROOT / "val.csv").read_text() + (ROOT / "templates.txt").read_text()
    words = sorted({word for word in text.replace(",", " ").split() if word.isalpha()})
    vocab = {word: i for i, word in enumerate(["<pad>", "<unk>", *words, "</s>"])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocab, "<unk>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single="$A </s>", special_tokens=[("</s>", vocab["</s>"])]
    )
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="<pad>", unk_token="<unk>", eos_token="</s>"
    ).save_pretrained(folder)
    return len(vocab)


def clip(folder, text):
    """Its temperature starts above 100, so that the clamp acts."""
    vision = dict(image_size=32, patch_size=8, width=32, head_width=16, layers=2)
    return dict(embed_dim=16, vision_cfg=vision, text_cfg=text, init_logit_scale=math.log(110))


def siglip(folder, text):
    """It is built like ViT-B-16-SigLIP, with timm's image tower."""
    trunk = folder / "image_tower"
    trunk.mkdir()
    stored = dict(architecture="vit_base_patch16_siglip_224", model_args=TRUNK, pretrained_cfg={})
    (trunk / "config.json").write_text(json.dumps(stored))
    vision = dict(
        image_size=32, timm_model_name=f"local-dir:{trunk}", timm_pool="map", timm_proj="none"
    )
    text |= dict(no_causal_mask=True, proj_bias=True, pool_type="last", norm_kwargs=dict(eps=1e-6))
    scalars = dict(init_logit_scale=math.log(10), init_logit_bias=-10)
    return dict(embed_dim=32, custom_text=True, vision_cfg=vision, text_cfg=text, **scalars)


def save_model(folder, describe):
    model_cfg = describe(folder, TEXT | dict(vocab_size=save_tokenizer(folder)))
    (folder / "open_clip_config.json").write_text(json.dumps(dict(model_cfg=model_cfg)))
    torch.manual_seed(0)
    model = open_clip.create_model(f"local-dir:{folder}", load_weights=False)
    save_file(model.state_dict(), folder / "open_clip_model.safetensors")


def train(name, *flags):
    """Runs `main`, which is only watched, but for the classes and templates of its zero-shot."""
    notes = dict(rows=[], losses=[], norms=[])
    read_row, create_loss = data.CsvDataset.__getitem__, main.create_loss
    clip_gradients = torch.nn.utils.clip_grad_norm_

    def noted_row(table, index):
        if torch.is_grad_enabled():  # It is off while it evaluates.
            notes["rows"].append(index)
        return read_row(table, index)

    def note_loss(module, inputs, outputs):
        notes["losses"].append(outputs["contrastive_loss"].item())

    def noted_loss(args):
        loss = create_loss(args)
        loss.register_forward_hook(note_loss)
        return loss

    def noted_clipping(*args, **kwargs):
        notes["norms"].append(clip_gradients(*args, **kwargs).item())

    classes = sorted(path.name for path in (ROOT / "val").iterdir())
    templates = (ROOT / "templates.txt").read_text().splitlines()
    with (
        mock.patch.object(data.CsvDataset, "__getitem__", noted_row),
        mock.patch.object(main, "create_loss", noted_loss),
        mock.patch.object(torch.nn.utils, "clip_grad_norm_", noted_clipping),
        mock.patch.object(zero_shot, "IMAGENET_CLASSNAMES", classes),
        mock.patch.object(zero_shot, "OPENAI_IMAGENET_TEMPLATES", templates),
        # Its `accuracy` calls float() on arrays of one element, which NumPy 2.4 refuses.
        mock.patch.object(zero_shot, "float", lambda array: array.item(), create=True),
    ):
        main.main(
            [
                *(f"--model=local-dir:{ROOT / name}", f"--logs={ROOT / 'logs'}", f"--name={name}"),
                *(f"--train-data={ROOT / 'train.csv'}", f"--val-data={ROOT / 'val.csv'}"),
                *(f"--imagenet-val={ROOT / 'val'}", "--csv-separator=,"),
                *("--device=cpu", "--workers=0", *FLAGS, *flags),
            ]
        )
    (ROOT / "logs" / name / "notes.json").write_text(json.dumps(notes))


if __name__ == "__main__":
    torch.set_num_threads(1)
    save_model(ROOT / "clip", clip)
    train("clip")
    save_model(ROOT / "siglip", siglip)
    train("siglip", "--siglip")
