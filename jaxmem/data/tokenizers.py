"""Tokenizers by name, Hugging Face id, folder or file, run by `sentencepiece` or `tokenizers`.

`transformers` is not used, for these measured reasons (version 5.27):

- Its import costs each input worker 1.4 s and 25 MB, or 2.9 s and 206 MB where PyTorch is
  installed. SigLIP's tokenizer is Python code there, so it cannot be sent to a worker without
  that import, and it takes 101 µs for a caption instead of 14.
- It rebuilds a tokenizer from its class and not from its files, which changes the ids of a stored
  run: with T5's, for 52 of 400 texts that hold unusual characters and spaces.
"""

import functools
import gzip
import json
import string
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from jaxmem.data import added_tokens
from jaxmem.data.added_tokens import Added, AddedToken
from jaxmem.errors import UserError, unknown
from jaxmem.runtime import open_clip_files
from jaxmem.runtime.hub import Repo

if TYPE_CHECKING:
    import sentencepiece
    import tokenizers

DIGIT_WORDS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
RELEASED = {  # big_vision's names for plain SentencePiece models.
    "c4_en": ("google/siglip-base-patch16-224", "spiece.model"),
    "gemma": ("google/siglip2-base-patch16-224", "tokenizer.model"),
}
OPEN_CLIP = "open_clip"
"""The name of open_clip's own tokenizer, which has the vocabulary of OpenAI's CLIP."""
OPEN_CLIP_SIZE = 49_408
_OPEN_CLIP_MERGES = 48_894
_OPENAI_CLIP = "openai/clip-vit-base-patch32"
_END_TOKENS = ("</s>", "<eos>", "<|endoftext|>", "<end_of_text>", "[SEP]")
_ROLES = ("bos", "eos", "pad", "unk", "sep", "cls", "mask")
_SPACE = "▁"
_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_CLIP_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|\p{L}+|\p{N}|[^\s\p{L}\p{N}]+"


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
        adds_eos: Whether its source ends each text with the end token.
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
    adds_eos: bool = True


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
        return _sentencepiece(Repo(repo).file(name), config={}, added={})
    if model == OPEN_CLIP:
        return _from_merges(_open_clip_merges())
    path = Path(model).expanduser()
    if path.is_file() and path.name.endswith(".txt.gz"):
        return _from_merges(path)
    if path.is_file() and path.suffix == ".json":
        return _from_json(path, config={}, added={})
    if path.is_file():
        return _sentencepiece(path, config={}, added={})
    if not path.is_dir() and ("/" not in model or path.suffix in (".model", ".json")):
        error = unknown("tokenizer", model, [*_BUILT_IN, *RELEASED, OPEN_CLIP])
        raise UserError(f"{error} Or give a Hugging Face id, or a folder or file that exists.")
    return _from_repo(Repo(model))


def _from_repo(repo: Repo) -> Tokenizer:
    if not repo.find("tokenizer_config.json"):
        repo = repo.with_any("tokenizer.json", "spiece.model", "tokenizer.model", "vocab.json")
    config = repo.json("tokenizer_config.json") if repo.find("tokenizer_config.json") else {}
    added = added_tokens.read(repo, config)
    tokenizer = _from_files(repo, config, added)
    if added:  # So that an export needs no added_tokens.json.
        config["added_tokens_decoder"] = {str(i): token._asdict() for i, token in added.items()}
    lower_by_default = _class_name(config).startswith(("Siglip", "CLIP"))
    lower = bool(config.get("do_lower_case", lower_by_default))
    return tokenizer._replace(lower=lower, settings=config)


def _from_files(repo: Repo, config: Mapping[str, Any], added: Added) -> Tokenizer:
    if _class_name(config) == "SiglipTokenizer":
        return _siglip(repo.file("spiece.model"), config, added)
    if repo.find("tokenizer.json"):
        return _from_json(repo.file("tokenizer.json"), config, added)
    if _class_name(config).startswith("CLIPTokenizer"):
        return _clip(repo.file("vocab.json"), repo.file("merges.txt"), config, added)
    file = repo.find("spiece.model") or repo.find("tokenizer.model")
    if not file:
        raise UserError(
            f"{repo.source} has no tokenizer.json, spiece.model or tokenizer.model. "
            "Save the model's tokenizer there too."
        )
    return _sentencepiece(file, config, added)


def _class_name(config: Mapping[str, Any]) -> str:
    return str(config.get("tokenizer_class"))


def _token(config: Mapping[str, Any], role: str) -> str | None:
    """Returns the text of the token that has a role such as "pad", if the config names one."""
    token = config.get(f"{role}_token")
    return token.get("content") if isinstance(token, dict) else token


def _findable(
    added: Added, config: Mapping[str, Any], vocabulary_size: int, role_ids: set[int]
) -> Added:
    """Returns the added tokens that a caption may spell out.

    A token with a role, such as the end token, is read as plain text. So is a special token of the
    original vocabulary.
    """
    role_texts = {_token(config, role) for role in _ROLES}
    findable = {}
    for number, token in added.items():
        has_role = number in role_ids or token.content in role_texts
        is_original_special = token.special and number < vocabulary_size
        if not has_role and not is_original_special:
            findable[number] = token
    return findable


def _sentencepiece(path: Path, config: Mapping[str, Any], added: Added) -> Tokenizer:
    import sentencepiece

    try:
        model = sentencepiece.SentencePieceProcessor(model_file=str(path))
    except (OSError, RuntimeError) as error:
        raise UserError(f"{path} is not a SentencePiece model: {error}") from error
    if model.eos_id() < 0:
        raise UserError(f"The SentencePiece model {path} has no end token. Train it with one.")
    start = [model.bos_id()] if config.get("add_bos_token") else []
    role_ids = {model.eos_id(), model.bos_id(), model.unk_id()}
    findable = _findable(added, config, len(model), role_ids)
    split = added_tokens.splitter(findable)

    model_after_token = model
    if findable and "Llama" in _class_name(config) and not config.get("legacy"):
        model_after_token = _without_first_space(model)

    def encode(text: str) -> list[int]:
        ids = [*start]
        for place, part in enumerate(split(text)):
            if isinstance(part, int):
                ids.append(part)
            elif place == 0:
                ids += model.encode(part)
            else:
                ids += model_after_token.encode(part)
        return ids

    return Tokenizer(
        encode,
        eos_id=model.eos_id(),
        size=max(len(model), max(added, default=0) + 1),
        pad_id=_pad_id(model, config, added),
        backend=model,
        added=findable,
        lower_case=added_tokens.lowering(findable.values()),
    )


def _pad_id(
    model: "sentencepiece.SentencePieceProcessor", config: Mapping[str, Any], added: Added
) -> int:
    pad = _token(config, "pad")
    if not pad:
        return max(model.pad_id(), 0)  # It is -1 in a model without one.
    for number, token in added.items():
        if token.content == pad:
            return number
    return model.piece_to_id(pad)


def sentencepiece_proto(model: "sentencepiece.SentencePieceProcessor") -> Any:
    """Returns the vocabulary and settings of a model, as the protobuf message of its file."""
    from sentencepiece import sentencepiece_model_pb2

    messages: Any = sentencepiece_model_pb2  # Its classes are made at run time.
    return messages.ModelProto.FromString(model.serialized_model_proto())


def _without_first_space(
    model: "sentencepiece.SentencePieceProcessor",
) -> "sentencepiece.SentencePieceProcessor":
    """Returns a copy that puts no space before a text."""
    proto = sentencepiece_proto(model)
    proto.normalizer_spec.add_dummy_prefix = False
    return type(model)(model_proto=proto.SerializeToString())


def _siglip(path: Path, config: Mapping[str, Any], added: Added) -> Tokenizer:
    """Returns SentencePiece after SigLIP's cleaning, which removes punctuation and extra spaces."""
    plain = _sentencepiece(path, config, added)
    model = plain.backend
    split = added_tokens.splitter(plain.added)
    # Added tokens are looked for in the text as it was written, so it is lower-cased only after.
    lowers_late = bool(plain.added and config.get("do_lower_case", True))
    prefix = _token(config, "unk") or "<unk>"
    prefix_length = len(model.encode(prefix))

    def cleaned(text: str) -> str:
        if lowers_late:
            text = text.lower()
        return " ".join(text.translate(_NO_PUNCTUATION).split())

    def encode(text: str) -> list[int]:
        parts = split(_SPACE + text.replace(_SPACE, " "))
        if len(parts) == 1:
            return model.encode(cleaned(text))
        ids: list[int] = []
        for part in parts:
            if isinstance(part, int):
                ids.append(part)
            else:  # As in `transformers`, a prefix keeps SentencePiece from adding a space.
                ids += model.encode(prefix + cleaned(part))[prefix_length:]
        return ids

    return plain._replace(encode=encode, lower_case=str if lowers_late else plain.lower_case)


def _from_json(path: Path, config: Mapping[str, Any], added: Added) -> Tokenizer:
    import tokenizers

    try:
        model = tokenizers.Tokenizer.from_file(str(path))
    except Exception as error:  # The library raises nothing narrower.
        raise UserError(f"{path} is not a Hugging Face tokenizer: {error}") from error
    return _from_pipeline(model, config, added, path)


def _clip(vocab: Path, merges: Path, config: Mapping[str, Any], added: Added) -> Tokenizer:
    """Returns CLIP's tokenizer from the older pair of files, which Stable Diffusion ships."""
    import tokenizers
    from tokenizers import normalizers

    try:
        pairs = tokenizers.models.BPE.from_file(str(vocab), str(merges), end_of_word_suffix="</w>")
    except Exception as error:
        raise UserError(f"{vocab} and {merges} are not CLIP's tokenizer: {error}") from error
    model = _clip_pipeline(pairs)
    model.normalizer = normalizers.Sequence([normalizers.NFC(), normalizers.Lowercase()])
    return _from_pipeline(model, config, added, vocab)


def _open_clip_merges() -> Path:
    try:
        installed = open_clip_files.find("bpe_simple_vocab_16e6.txt.gz")
        return installed or Repo(_OPENAI_CLIP).file("merges.txt")
    except UserError as error:
        raise UserError(
            "open_clip's tokenizer takes its vocabulary from an installed open_clip, or else from "
            f"the hub. Run `{open_clip_files.INSTALL}`. {error}"
        ) from None


def _from_merges(path: Path) -> Tokenizer:
    """Returns open_clip's `SimpleTokenizer`, whose vocabulary follows from its list of merges."""
    import tokenizers

    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    try:
        data = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        _, *lines = data.decode().split("\n")
        merges: list[Any] = [tuple(line.split()) for line in lines[:_OPEN_CLIP_MERGES]]
        pieces = [*letters, *(f"{letter}</w>" for letter in letters), *map("".join, merges)]
        ids = {piece: i for i, piece in enumerate([*pieces, "<|startoftext|>", "<|endoftext|>"])}
        pairs = tokenizers.models.BPE(ids, list(filter(None, merges)), end_of_word_suffix="</w>")
    except Exception as error:  # The library raises nothing narrower.
        raise UserError(f"{path} is not a list of CLIP's merges: {error}") from error
    return _from_pipeline(_clip_pipeline(pairs), config={}, added={}, path=path)


def _clip_pipeline(pairs: "tokenizers.models.BPE") -> Any:
    """Returns a pipeline that splits words as CLIP does, and adds its start and end tokens."""
    import tokenizers
    from tokenizers import pre_tokenizers

    model: Any = tokenizers.Tokenizer(pairs)
    words = pre_tokenizers.Split(tokenizers.Regex(_CLIP_WORDS), "removed", invert=True)
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    model.pre_tokenizer = pre_tokenizers.Sequence([words, as_bytes])
    ends = [(name, model.token_to_id(name)) for name in ("<|endoftext|>", "<|startoftext|>")]
    frame = "<|startoftext|> $A <|endoftext|>"
    model.post_processor = tokenizers.processors.TemplateProcessing(frame, special_tokens=ends)
    return model


def lowers_by_itself(model: "tokenizers.Tokenizer") -> bool:
    """Whether a pipeline of the `tokenizers` library lower-cases every text, as CLIP's does."""
    return model.normalizer is not None and "a" in model.normalizer.normalize_str("A")


def _from_pipeline(model: Any, config: Mapping[str, Any], added: Added, path: Path) -> Tokenizer:
    """Returns the tokenizer that runs a `tokenizers.Tokenizer`, which it changes."""
    import tokenizers

    model.add_tokens([tokenizers.AddedToken(**token._asdict()) for token in added.values()])
    padding = model.padding or {}
    model.no_padding()
    model.no_truncation()
    eos_id = _eos_id(model, config, path)
    pad_id = model.token_to_id(_token(config, "pad") or padding.get("pad_token", "")) or 0
    frame = model.encode("").ids  # The start token and the end token, where it adds them.
    adds_eos = frame[-1:] == [eos_id]
    start = frame[:-1] if adds_eos else frame

    role_ids = {*frame, eos_id}
    if padding:
        role_ids.add(pad_id)
    all_added = {
        number: AddedToken(x.content, x.single_word, x.lstrip, x.rstrip, x.normalized, x.special)
        for number, x in model.get_added_tokens_decoder().items()
    }
    findable = _findable(all_added, config, model.get_vocab_size(with_added_tokens=False), role_ids)
    if any(token.special for token in findable.values()):
        model = _with_ordinary_tokens(model, findable)
    model.encode_special_tokens = True  # A caption that spells one out is still plain text.

    def encode(text: str) -> list[int]:
        return start + model.encode(text, add_special_tokens=False).ids

    # Python lower-cases a final Σ otherwise than the library, so it is left to one that can.
    lower_case = str if lowers_by_itself(model) else added_tokens.lowering(findable.values())
    return Tokenizer(
        encode,
        eos_id,
        model.get_vocab_size(),
        pad_id,
        backend=model,
        added=findable,
        lower_case=lower_case,
        adds_eos=adds_eos,
    )


def _eos_id(model: "tokenizers.Tokenizer", config: Mapping[str, Any], path: Path) -> int:
    for name in (_token(config, "eos"), *_END_TOKENS):
        number = model.token_to_id(name) if name else None
        if number is not None:
            return number
    raise UserError(f"{path} has no end token. Set eos_token in tokenizer_config.json.")


def _with_ordinary_tokens(model: "tokenizers.Tokenizer", added: Added) -> "tokenizers.Tokenizer":
    """Returns a copy in which these added tokens are not special."""
    state = json.loads(model.to_str())
    for entry in state["added_tokens"]:
        if entry["id"] in added:
            entry["special"] = False
    return type(model).from_str(json.dumps(state))
