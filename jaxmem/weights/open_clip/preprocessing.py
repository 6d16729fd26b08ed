"""Between `pp` strings and the ways in which open_clip prepares images and texts."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxmem.data import cleaning, tokenizers
from jaxmem.errors import UserError, unknown
from jaxmem.runtime.hub import Repo
from jaxmem.weights import processors, saved_pp, tokenizer_json
from jaxmem.weights.open_clip.architecture import TEXT
from jaxmem.weights.open_clip.configs import Config

_log = logging.getLogger(__name__)
_IMAGE: dict[str, Any] = dict(
    size=None,  # open_clip replaces it by the image tower's.
    mode="RGB",
    mean=processors.CLIP_MEAN,
    std=processors.CLIP_STD,
    interpolation="bicubic",
    resize_mode="shortest",
    fill_color=0,
)
_CHOICES = dict(
    mode=("RGB",),
    interpolation=("bicubic", "bilinear", "random"),  # Outside training, the last is bicubic.
    resize_mode=("shortest", "squash", "longest"),
)
_TOKENIZER_FILES = ("tokenizer.json", "spiece.model", "tokenizer.model", "vocab.json")
_PROBE = "a photo of a cat"
_PROBE_IDS = [49406, 320, 1125, 539, 320, 2368]


def inference_pp(config: Config, res: tuple[int, int], source: str) -> str:
    """Returns the ops with which open_clip evaluates a model. `source` names it in messages."""
    specs = _image_pp(config.preprocess_cfg, res, source), _text_pp(config, source)
    return "|".join(filter(None, specs))


def _image_pp(given: Mapping[str, Any], res: tuple[int, int], source: str) -> str:
    cfg = _IMAGE | {key: value for key, value in given.items() if value is not None}
    for key, value in cfg.items():
        if key not in _IMAGE:
            raise unknown(f"entry in the preprocess_cfg of {source}:", key, _IMAGE)
        if key in _CHOICES and value not in _CHOICES[key]:
            raise unknown(f"preprocess_cfg.{key} of {source}:", value, _CHOICES[key])
    return f"decode|{_framing(cfg, res)}|value_range(0,1)|normalize({cfg['mean']!r},{cfg['std']!r})"


def _framing(cfg: Mapping[str, Any], res: tuple[int, int]) -> str:
    """Returns the ops that bring an image to the model's size."""
    height, width = res
    size = height if height == width else res
    method = "bilinear" if cfg["interpolation"] == "bilinear" else "bicubic"
    if cfg["resize_mode"] == "squash":
        return f"resize({size},{method!r},True)"
    if cfg["resize_mode"] == "longest":
        return f"resize_to_fit({size},'longest',{method!r},{cfg['fill_color']!r})"
    if height != width:
        return f"resize_to_fit({size},'shortest')"  # Here open_clip is always bicubic.
    return f"resize_small({size},{method!r},True)|central_crop({size},'even')"


def _text_pp(config: Config, source: str) -> str:
    text = TEXT | dict(config.model_cfg["text_cfg"])
    name = text["hf_tokenizer_name"]
    options = dict(text["tokenizer_kwargs"] or {})
    clean = options.pop("clean", "whitespace" if name else "lower")
    merges = None if name else options.pop("bpe_path", None)
    lacking = [key for key, value in options.items() if value]
    if lacking:
        raise UserError(
            f"{source} is open_clip's, with {', '.join(lacking)} in text_cfg.tokenizer_kwargs, "
            "which jaxmem lacks. Give it as the model_init of a config whose input.pp tokenizes."
        )
    if clean not in cleaning.MODES:
        raise unknown(f"tokenizer_kwargs.clean of {source}:", clean, cleaning.MODES)

    own = _own_tokenizer(config.home)
    if name:
        how = _hf_tokenizer(own or name)
    elif merges:
        how = f"{merges!r},lower=False"
    elif own and _stands_in(tokenizers.load_tokenizer(own), clean, text["vocab_size"]):
        how = f"{own!r},pad_value=0,lower=False"
    elif text["vocab_size"] >= tokenizers.OPEN_CLIP_SIZE:
        how = f"{tokenizers.OPEN_CLIP!r},lower=False"
    else:
        _log.warning(
            "%s has %d token ids, too few for open_clip's tokenizer, and names no other in "
            "hf_tokenizer_name. So it does not say how to prepare a text.",
            source,
            text["vocab_size"],
        )
        return ""
    return f"tokenize({text['context_length']},{how},clean={clean!r})"


def _own_tokenizer(home: Repo | None) -> str:
    has_one = home and any(home.find_optional(name) for name in _TOKENIZER_FILES)
    return home.source if home and has_one else ""


def _hf_tokenizer(name: str) -> str:
    """Returns the arguments with which `tokenize` does what `AutoTokenizer` does."""
    tokenizer = tokenizers.load_tokenizer(name)
    if any(tokenizer.settings.get(key) == "left" for key in ("padding_side", "truncation_side")):
        raise UserError(
            f"The tokenizer of {name} pads or cuts a text at its start, but jaxmem does so at its "
            "end. If the model was trained so, correct its tokenizer_config.json."
        )
    # The other classes lower-case within their pipeline, or not at all.
    lower = tokenizer.lower and tokenizer.settings.get("tokenizer_class") == "SiglipTokenizer"
    return f"{name!r},lower={lower}" if tokenizer.adds_eos else f"{name!r},'none',lower={lower}"


def _stands_in(tokenizer: tokenizers.Tokenizer, clean: str, vocab_size: int) -> bool:
    """Whether the tokenizer in a model's folder can take the place of open_clip's own."""
    if vocab_size < tokenizers.OPEN_CLIP_SIZE:
        return tokenizer.size <= vocab_size  # Its own cannot be meant.
    treats_case_alike = clean != "whitespace" or not _lowers(tokenizer)
    return _is_clips(tokenizer) and treats_case_alike


def _is_clips(tokenizer: tokenizers.Tokenizer) -> bool:
    return tokenizer.size == tokenizers.OPEN_CLIP_SIZE and tokenizer.encode(_PROBE) == _PROBE_IDS


def _lowers(tokenizer: tokenizers.Tokenizer) -> bool:
    return tokenizer.encode(_PROBE.upper()) == tokenizer.encode(_PROBE)


def image_settings(spec: str, res: tuple[int, int]) -> dict[str, Any]:
    """Returns the `preprocess_cfg` that comes closest to a `pp` string with nothing random."""
    calls = processors.resizing_first(saved_pp.calls(spec, "image"), res)
    if not calls:
        raise UserError("The run does not say how to prepare an image. Use --format npz.")
    framing = [call for call in calls if not call.definition.scales and call.name != "decode"]
    cfg: dict[str, Any] = dict(resize_mode="squash", interpolation="bicubic", fill_color=0)
    for call in framing:
        options = call.options
        if call.name == "resize_to_fit":
            cfg |= dict(resize_mode=options["side"], fill_color=options["fill"])
        elif call.name == "resize_small":
            cfg["resize_mode"] = "shortest"
        elif call.name not in ("resize", "central_crop"):
            raise UserError(f"open_clip's preprocessing cannot do {call}. Use --format npz.")
        if "method" in options:
            cfg["interpolation"] = "bicubic" if options["method"] == "bicubic" else "bilinear"

    theirs = _framing(cfg, res)
    if framing and _meaning(framing) != _meaning(saved_pp.calls(theirs, "image")):
        _log.warning(
            "open_clip will prepare images by %s, which is the closest that it has to the run's "
            "%s. So their embeddings can differ a little.",
            theirs,
            "|".join(map(str, framing)),
        )
    mean, std = processors.mean_and_std(calls)
    return cfg | dict(size=list(res), mean=mean, std=std)


def _meaning(calls: list[saved_pp.Call]) -> list[tuple[Any, ...]]:
    """Returns what tells resizing ops apart, however their arguments were written."""
    return [
        (call.name, np.resize(call.size or 0, 2).tolist(), *list(call.options.values())[1:])
        for call in calls
    ]


def write_tokenizer(spec: str, folder: Path, ignores_padding: bool) -> dict[str, Any]:
    """Writes the run's tokenizer, and returns the entries of `text_cfg` that go with it.

    `ignores_padding` says that the model's embeddings do not depend on the id that it is given.
    """
    special_ids = tokenizer_json.write_tokenizer(spec, folder, cleans=False)
    calls = {call.name: call.options for call in saved_pp.calls(spec, "labels")}
    options = calls["tokenize"]
    if not options["clean"]:
        _log.info(
            "open_clip mends a text's encoding, quotes, spaces and HTML before it tokenizes, and "
            "the run did not. A text that needs mending gets other ids there."
        )
    clean = options["clean"] or "whitespace"
    tokenizer = tokenizers.load_tokenizer(options["model"])
    pads_alike = ignores_padding or special_ids["pad_token_id"] == 0
    if not (_is_clips(tokenizer) and pads_alike):
        # For a local folder, open_clip takes the tokenizer from there, whatever the name is.
        return dict(hf_tokenizer_name=".", tokenizer_kwargs=dict(clean=clean))
    if clean == "whitespace" and (options["lower"] or "lower" in calls or _lowers(tokenizer)):
        clean = "lower"
    return dict(tokenizer_kwargs=dict(clean=clean))
