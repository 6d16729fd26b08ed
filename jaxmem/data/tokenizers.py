"""Tokenizers by name, Hugging Face id, folder or file. None of them needs `transformers`."""

import functools
import json
import string
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from jaxmem.data import added_tokens
from jaxmem.data.added_tokens import Added, AddedToken
from jaxmem.errors import UserError, unknown
from jaxmem.runtime.hub import Repo

if TYPE_CHECKING:
    import tokenizers

DIGIT_WORDS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
RELEASED = {  # big_vision's names for plain SentencePiece models.
    "c4_en": ("google/siglip-base-patch16-224", "spiece.model"),
    "gemma": ("google/siglip2-base-patch16-224", "tokenizer.model"),
}
_END_TOKENS = ("</s>", "<eos>", "<|endoftext|>", "<end_of_text>", "[SEP]")
_ROLES = ("bos", "eos", "pad", "unk", "sep", "cls", "mask")
_SPACE = "▁"
_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_CLIP_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d|\p{L}+|\p{N}|[^\s\p{L}\p{N}]+"


class Tokenizer(NamedTuple):
    """A way from text to ids.

    Attributes:
        encode: Gives a text's ids, after the start token if it has one, with no end token.
        eos_id: The end token.
        size: The number of ids.
        pad_id: What its source pads with.
        lower: Whether its source says that the model saw lower-cased text.
        backend: The object of the `sentencepiece` or `tokenizers` library that does the work.
        settings: Its tokenizer_config.json.
        added: The added tokens that it finds in a text.
        lower_case: Lower-cases a text for `encode`, without hiding those tokens from it.
    """

    encode: Callable[[str], list[int]]
    eos_id: int
    size: int
    pad_id: int = 0
    lower: bool = False
    backend: Any = None
    settings: Mapping[str, Any] = {}
    added: Mapping[int, AddedToken] = {}
    lower_case: Callable[[str], str] = str.lower


def _encode_digits(text: str) -> list[int]:
    try:
        return [DIGIT_WORDS.index(word) + 1 for word in text.split()]
    except ValueError:
        raise UserError(
            f'The "digits" tokenizer knows only the words zero to nine, and cannot read {text!r}. '
            'Use model="bytes" for other text.'
        ) from None


def _encode_bytes(text: str) -> list[int]:
    return [byte + 1 for byte in text.encode(errors="replace")]


_BUILT_IN = {  # 0 pads, and the end token is the highest id.
    "digits": Tokenizer(_encode_digits, eos_id=15, size=16),
    "bytes": Tokenizer(_encode_bytes, eos_id=259, size=260),
}


@functools.cache
def load_tokenizer(model: str) -> Tokenizer:
    """Returns the tokenizer of that name, id, folder or file, loading it once for each process."""
    if model in _BUILT_IN:
        return _BUILT_IN[model]
    if model in RELEASED:
        repo, name = RELEASED[model]
        return _sentencepiece(Repo(repo).file(name), {}, {})
    path = Path(model).expanduser()
    if path.is_file():
        return (_from_json if path.suffix == ".json" else _sentencepiece)(path, {}, {})
    if not path.is_dir() and ("/" not in model or path.suffix in (".model", ".json")):
        error = unknown("tokenizer", model, [*_BUILT_IN, *RELEASED])
        raise UserError(f"{error} Or give a Hugging Face id, or a folder or file that exists.")
    return _from_repo(Repo(model))


def _from_repo(repo: Repo) -> Tokenizer:
    if not repo.find("tokenizer_config.json"):
        repo = repo.with_any("tokenizer.json", "spiece.model", "tokenizer.model", "vocab.json")
    config = repo.json("tokenizer_config.json") if repo.find("tokenizer_config.json") else {}
    kind, added = str(config.get("tokenizer_class")), added_tokens.read(repo, config)
    if kind == "SiglipTokenizer":
        tokenizer = _siglip(repo.file("spiece.model"), config, added)
    elif file := repo.find("tokenizer.json"):
        tokenizer = _from_json(file, config, added)
    elif kind.startswith("CLIPTokenizer"):
        tokenizer = _clip(repo.file("vocab.json"), repo.file("merges.txt"), config, added)
    elif file := repo.find("spiece.model") or repo.find("tokenizer.model"):
        tokenizer = _sentencepiece(file, config, added)
    else:
        raise UserError(
            f"{repo.source} has no tokenizer.json, spiece.model or tokenizer.model. "
            "Save the model's tokenizer there too."
        )
    if added:  # So that an export needs no added_tokens.json.
        config["added_tokens_decoder"] = {str(i): token._asdict() for i, token in added.items()}
    lower = bool(config.get("do_lower_case", kind.startswith(("Siglip", "CLIP"))))
    return tokenizer._replace(lower=lower, settings=config)


def _token(config: Mapping[str, Any], name: str) -> str | None:
    token = config.get(f"{name}_token")
    return token.get("content") if isinstance(token, dict) else token


def _findable(added: Added, config: Mapping[str, Any], own: int, roles: set[int]) -> Added:
    """Leaves out the tokens that a caption cannot spell out.

    Those are the special ones among a vocabulary's `own` first ids, and any that has a role.
    """
    named = {_token(config, role) for role in _ROLES}
    return {
        i: token
        for i, token in added.items()
        if not (i in roles or token.content in named or (token.special and i < own))
    }


def _sentencepiece(path: Path, config: Mapping[str, Any], added: Added) -> Tokenizer:
    import sentencepiece

    try:
        model = sentencepiece.SentencePieceProcessor(model_file=str(path))
    except (OSError, RuntimeError) as error:
        raise UserError(f"{path} is not a SentencePiece model: {error}") from error
    if model.eos_id() < 0:
        raise UserError(f"The SentencePiece model {path} has no end token. Train it with one.")
    pad = model.piece_to_id(name) if (name := _token(config, "pad")) else max(model.pad_id(), 0)
    start = [model.bos_id()] if config.get("add_bos_token") else []
    pad = next((i for i, token in added.items() if token.content == name), pad)
    size = max([len(model), *(i + 1 for i in added)])
    found = _findable(added, config, len(model), {model.eos_id(), model.bos_id(), model.unk_id()})
    split = added_tokens.splitter(found)

    later = model
    if found and "Llama" in str(config.get("tokenizer_class")) and not config.get("legacy"):
        later = _without_first_space(model)

    def encode(text: str) -> list[int]:
        ids = [*start]
        for i, part in enumerate(split(text)):
            ids += [part] if isinstance(part, int) else (later if i else model).encode(part)
        return ids

    lower_case = added_tokens.lowering(found.values())
    return Tokenizer(
        encode, model.eos_id(), size, pad, backend=model, added=found, lower_case=lower_case
    )


def _without_first_space(model: Any) -> Any:
    """Returns a copy that puts no space before a text."""
    from sentencepiece import sentencepiece_model_pb2

    messages: Any = sentencepiece_model_pb2
    proto = messages.ModelProto.FromString(model.serialized_model_proto())
    proto.normalizer_spec.add_dummy_prefix = False
    return type(model)(model_proto=proto.SerializeToString())


def _siglip(path: Path, config: Mapping[str, Any], added: Added) -> Tokenizer:
    plain = _sentencepiece(path, config, added)
    model, split = plain.backend, added_tokens.splitter(plain.added)
    # Added tokens are looked for in the text as it was written, so it is lower-cased only after.
    lowers = bool(plain.added and config.get("do_lower_case", True))
    unknown = _token(config, "unk") or "<unk>"
    skipped = len(model.encode(unknown))

    def cleaned(text: str) -> str:
        return " ".join((text.lower() if lowers else text).translate(_NO_PUNCTUATION).split())

    def encode(text: str) -> list[int]:
        parts = split(_SPACE + text.replace(_SPACE, " "))
        if len(parts) == 1:
            return model.encode(cleaned(text))
        # `transformers` keeps SentencePiece from putting a space before each part in this way.
        ids: list[int] = []
        for x in parts:
            ids += [x] if isinstance(x, int) else model.encode(unknown + cleaned(x))[skipped:]
        return ids

    return plain._replace(encode=encode, lower_case=str if lowers else plain.lower_case)


def _from_json(path: Path, config: Mapping[str, Any], added: Added) -> Tokenizer:
    import tokenizers

    try:
        model = tokenizers.Tokenizer.from_file(str(path))
    except Exception as error:  # The library raises nothing narrower.
        raise UserError(f"{path} is not a Hugging Face tokenizer: {error}") from error
    return _wrap(model, config, added, path)


def _clip(vocab: Path, merges: Path, config: Mapping[str, Any], added: Added) -> Tokenizer:
    """CLIP's byte pairs from the older pair of files, which is all that Stable Diffusion has."""
    import tokenizers
    from tokenizers import normalizers, pre_tokenizers

    try:
        pairs = tokenizers.models.BPE.from_file(str(vocab), str(merges), end_of_word_suffix="</w>")
    except Exception as error:
        raise UserError(f"{vocab} and {merges} are not CLIP's tokenizer: {error}") from error
    model: Any = tokenizers.Tokenizer(pairs)
    model.normalizer = normalizers.Sequence([normalizers.NFC(), normalizers.Lowercase()])
    words = pre_tokenizers.Split(tokenizers.Regex(_CLIP_WORDS), "removed", invert=True)
    model.pre_tokenizer = pre_tokenizers.Sequence([words, pre_tokenizers.ByteLevel(False)])
    ends = [(name, model.token_to_id(name)) for name in ("<|endoftext|>", "<|startoftext|>")]
    frame = "<|startoftext|> $A <|endoftext|>"
    model.post_processor = tokenizers.processors.TemplateProcessing(frame, special_tokens=ends)
    return _wrap(model, config, added, vocab)


def lowers_by_itself(model: "tokenizers.Tokenizer") -> bool:
    """Whether a pipeline of the `tokenizers` library lower-cases every text, as CLIP's does."""
    return model.normalizer is not None and "a" in model.normalizer.normalize_str("A")


def _wrap(model: Any, config: Mapping[str, Any], added: Added, path: Path) -> Tokenizer:
    import tokenizers

    model.add_tokens([tokenizers.AddedToken(**token._asdict()) for token in added.values()])
    padding = model.padding or {}
    model.no_padding()
    model.no_truncation()
    named = (model.token_to_id(name) for name in (_token(config, "eos"), *_END_TOKENS) if name)
    if (eos := next((i for i in named if i is not None), None)) is None:
        raise UserError(f"{path} has no end token. Set eos_token in tokenizer_config.json.")
    frame = model.encode("").ids  # The start token and the end token, where it adds them.
    start = frame[:-1] if frame[-1:] == [eos] else frame
    pad = model.token_to_id(_token(config, "pad") or padding.get("pad_token", "")) or 0
    added = {
        i: AddedToken(*(getattr(token, field) for field in AddedToken._fields))
        for i, token in model.get_added_tokens_decoder().items()
    }
    roles = {*frame, eos, *([pad] if padding else [])}
    found = _findable(added, config, model.get_vocab_size(False), roles)
    if any(token.special for token in found.values()):
        state = json.loads(model.to_str())
        for entry in state["added_tokens"]:
            entry["special"] &= entry["id"] not in found
        model = tokenizers.Tokenizer.from_str(json.dumps(state))
    model.encode_special_tokens = True  # A caption that spells one out is still plain text.

    def encode(text: str) -> list[int]:
        return start + model.encode(text, add_special_tokens=False).ids

    # Python lower-cases a final Σ otherwise than the library, so it is left to one that can.
    lower_case = str if lowers_by_itself(model) else added_tokens.lowering(found.values())
    size = model.get_vocab_size()
    return Tokenizer(encode, eos, size, pad, backend=model, added=found, lower_case=lower_case)
