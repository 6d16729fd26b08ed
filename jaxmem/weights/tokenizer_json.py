"""Any of our tokenizers as files that `transformers` loads.

Its `save_pretrained` cannot write them: it has no place for the run's lower-casing.
"""

import logging
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from jaxmem.data.tokenizers import (
    DIGIT_WORDS,
    RELEASED,
    Tokenizer,
    load_tokenizer,
    lowers_by_itself,
    sentencepiece_proto,
)
from jaxmem.errors import UserError
from jaxmem.runtime import hub
from jaxmem.weights import saved_pp

_FINAL_SIGMA = r"(?<=\p{Cased}\p{Case_Ignorable}*)Σ(?!\p{Case_Ignorable}*\p{Cased})"
"""Python lower-cases a Σ that ends a word to ς. The library's `Lowercase` has no such rule."""
_MENDING = {  # The most frequent of open_clip's repairs, from a regex to its replacement.
    "&(amp;)+": "&",
    "&lt;": "<",
    "&gt;": ">",
    "&nbsp;": " ",
    "&quot;|[\u201c-\u201f]": '"',
    "&#0?39;|&#x27;|&apos;|[\u02bc\u2018-\u201b]": "'",
}
_NO_PUNCTUATION = {"_": " ", r"[!-/:-@\[-`{-~]": ""}


def write_tokenizer(pp: str, folder: Path, *, cleans: bool = True) -> dict[str, Any]:
    """Writes a tokenizer that gives the ids that the run saw, and returns its special ids.

    Without `cleans`, the `clean` of the op `tokenize` is left to the library that reads the folder.
    """
    calls = {call.name: call.options for call in saved_pp.calls(pp, "labels")}
    if "tokenize" not in calls or calls.keys() - {"tokenize", "lower"}:
        raise UserError(
            f"A Hugging Face tokenizer cannot do what {', '.join(calls) or 'this pp'} does to a "
            "text. Use --format npz."
        )
    options = calls["tokenize"]
    tokenizer = load_tokenizer(options["model"])
    clean = options["clean"] if cleans else ""
    lower = options["lower"] or "lower" in calls or clean in ("lower", "canonicalize")
    if clean:
        logging.getLogger(__name__).warning(
            "The run mended its texts with ftfy, as open_clip does. The exported tokenizer mends "
            "only curly quotes and the usual HTML escapes, so pass other damage to ftfy.fix_text."
        )
    pad = tokenizer.pad_id if options["pad_value"] is None else options["pad_value"]
    if options["eos"] == "none":
        raise UserError('Exported tokenizers add the end token, unlike eos="none". Use npz.')
    settings = tokenizer.settings
    if settings.get("tokenizer_class") == "SiglipTokenizer":
        (folder / "spiece.model").write_bytes(tokenizer.backend.serialized_model_proto())
        # With this list, even an empty one, `transformers` looks for added tokens in no other file.
        settings = {
            "added_tokens_decoder": {},
            **settings,
            "pad_token": _token_text(tokenizer, pad),
        }
    else:
        model = _pipeline(options["model"])
        if "lower" in calls or (lower and not lowers_by_itself(model)):
            _lower_first(model)
        if clean:
            _clean_first(model, clean)
        settings = _write_json(model, tokenizer, pad, folder)
    ours = dict(
        model_input_names=["input_ids"],  # The towers attend to padding, so it offers no mask.
        model_max_length=options["max_len"],
        padding_side="right",
        do_lower_case=lower,
    )
    hub.write_json(folder / "tokenizer_config.json", {**settings, **ours})
    return dict(bos_token_id=None, eos_token_id=tokenizer.eos_id, pad_token_id=pad)


def _token_text(tokenizer: Tokenizer, number: int) -> str:
    added = tokenizer.settings.get("added_tokens_decoder", {}).get(str(number))
    return added["content"] if added else tokenizer.backend.id_to_piece(number)


def _lower_first(model: tokenizers.Tokenizer) -> None:
    """Makes the pipeline start by doing what `str.lower` does."""
    steps = [normalizers.Replace(tokenizers.Regex(_FINAL_SIGMA), "ς"), normalizers.Lowercase()]
    if model.normalizer is not None:
        steps.append(model.normalizer)
    model.normalizer = normalizers.Sequence(steps)


def _clean_first(model: tokenizers.Tokenizer, mode: str) -> None:
    """Makes the pipeline start with open_clip's cleaning, but for lower-casing and rare repairs."""
    rules = _MENDING | _NO_PUNCTUATION if mode == "canonicalize" else _MENDING
    steps: list[Any] = [normalizers.NFC()]
    for pattern, replacement in (*rules.items(), (r"\s+", " ")):
        steps.append(normalizers.Replace(tokenizers.Regex(pattern), replacement))
    steps.append(normalizers.Strip())
    if model.normalizer is not None:
        steps.append(model.normalizer)
    model.normalizer = normalizers.Sequence(steps)


def _write_json(
    model: tokenizers.Tokenizer, tokenizer: Tokenizer, pad: int, folder: Path
) -> dict[str, Any]:
    """Writes tokenizer.json, and returns the settings that go with it.

    They name the generic class, since the others rebuild the pipeline and drop the lower-casing.
    """
    start = tokenizer.encode("")
    end = tokenizer.eos_id
    model.post_processor = processors.TemplateProcessing(
        [*map(model.id_to_token, start), "$A", model.id_to_token(end)],
        special_tokens=[(model.id_to_token(i), i) for i in (*start, end)],
    )
    (folder / "tokenizer.json").write_text(model.to_str(), encoding="utf-8")
    if isinstance(model.model, models.BPE) and model.model.end_of_word_suffix == "</w>":
        model.model.save(str(folder))  # vocab.json and merges.txt, for `CLIPTokenizer` by name.
    return dict(
        tokenizer_class="PreTrainedTokenizerFast",
        eos_token=model.id_to_token(end),
        pad_token=model.id_to_token(pad),
        split_special_tokens=True,
    )


def _pipeline(name: str) -> tokenizers.Tokenizer:
    """Returns a new pipeline that cuts text as `load_tokenizer(name)` does."""
    tokenizer = load_tokenizer(RELEASED[name][0] if name == "gemma" else name)
    if name == "digits":
        model: Any = tokenizers.Tokenizer(models.WordLevel(_vocabulary(DIGIT_WORDS, tokenizer)))
        model.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    elif name == "bytes":
        vocabulary = _vocabulary(tuple(f"<0x{byte:02X}>" for byte in range(256)), tokenizer)
        model = tokenizers.Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
        model.decoder = decoders.ByteFallback()
    elif isinstance(tokenizer.backend, tokenizers.Tokenizer):
        model = tokenizers.Tokenizer.from_str(tokenizer.backend.to_str())
    else:
        model = _unigram(tokenizer, name)
        for number, entry in tokenizer.settings.get("added_tokens_decoder", {}).items():
            # As in SentencePiece, a token is found before the text is normalized.
            changes = dict(normalized=False, special=int(number) not in tokenizer.added)
            model.add_tokens([tokenizers.AddedToken(**(entry | changes))])
    return model


def _vocabulary(words: tuple[str, ...], tokenizer: Tokenizer) -> dict[str, int]:
    unused = (f"<unused{i}>" for i in range(len(words) + 1, tokenizer.eos_id))
    return {word: i for i, word in enumerate(["<pad>", *words, *unused, "</s>"])}


def _unigram(tokenizer: Tokenizer, name: str) -> tokenizers.Tokenizer:
    """Returns a pipeline with the vocabulary and the rules of a SentencePiece tokenizer."""
    proto = sentencepiece_proto(tokenizer.backend)
    trainer = proto.trainer_spec
    rules = proto.normalizer_spec
    if trainer.model_type != trainer.UNIGRAM:
        raise UserError(
            f"{name} is not a unigram SentencePiece model, so it cannot be exported. "
            "Use a folder with its tokenizer.json, or --format npz."
        )
    # SentencePiece never finds control or byte pieces in a text.
    scores = [
        (p.piece, p.score if p.type in (p.NORMAL, p.USER_DEFINED) else -1e3) for p in proto.pieces
    ]
    model: Any = tokenizers.Tokenizer(models.Unigram(scores, trainer.unk_id, trainer.byte_fallback))
    steps: list[Any] = []
    if rules.precompiled_charsmap:
        steps.append(normalizers.Precompiled(rules.precompiled_charsmap))
    if rules.remove_extra_whitespaces:
        steps += [normalizers.Replace(tokenizers.Regex(" +"), " "), normalizers.Strip()]
    model.normalizer = normalizers.Sequence(steps)
    scheme = "always" if rules.add_dummy_prefix else "never"
    model.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme)
    model.decoder = decoders.Metaspace(prepend_scheme=scheme)
    return model
