"""Tokenizers from files and folders that the tests write."""

import io
import json

import numpy as np
import pytest
import sentencepiece
import tokenizers
from weights_support import TEXTS, write_clip_tokenizer

from jaxmem.data import pp
from jaxmem.data.tokenizers import load_tokenizer
from jaxmem.errors import UserError
from jaxmem.weights import write_tokenizer


def tokenize(text, model, arguments="8"):
    pipeline = pp.parse(f"tokenize({arguments},model={str(model)!r})")
    return pipeline.host({"caption": text}, np.random.default_rng(0))["labels"].tolist()


@pytest.fixture
def spiece(tmp_path):
    return write_spiece(tmp_path, byte_fallback=True)


def write_spiece(folder, **options):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["a cat, a dog!", "two cats and a photo"] * 9),
        model_writer=model,
        vocab_size=300,
        hard_vocab_limit=False,
        minloglevel=2,
        **options,
    )
    (folder / "spiece.model").write_bytes(model.getvalue())
    return folder / "spiece.model"


def test_a_siglip_folder_drops_punctuation_and_a_bare_file_keeps_it(spiece):
    config = dict(tokenizer_class="SiglipTokenizer", pad_token="</s>")
    spiece.with_name("tokenizer_config.json").write_text(json.dumps(config))
    reference = sentencepiece.SentencePieceProcessor(model_file=str(spiece))
    eos = reference.eos_id()
    assert tokenize("A  Cat!", spiece.parent) == (reference.encode("a cat") + [eos] * 8)[:8]
    assert tokenize("A  Cat!", spiece) == [*reference.encode("a cat!"), eos, *[0] * 8][:8]
    assert tokenize("a cat " * 9, spiece) == [*reference.encode("a cat " * 9)[:7], eos]


def test_clip_keeps_its_start_and_end_tokens(tmp_path):
    ids = write_clip_tokenizer(tmp_path)
    start, end = ids["<|startoftext|>"], ids["<|endoftext|>"]
    assert tokenize("Cat", tmp_path, "4") == [start, ids["cat</w>"], end, end]
    assert tokenize("Cat", tmp_path, "4,pad_value=0") == [start, ids["cat</w>"], end, 0]
    assert tokenize("cat " * 9, tmp_path, "3") == [start, ids["cat</w>"], end]
    assert tokenize("<|endoftext|>", tmp_path, "20,pad_value=0").count(end) == 1


@pytest.mark.parametrize("kind", ["sentencepiece", "clip", "bytes", "digits"])
def test_an_exported_tokenizer_gives_the_same_ids(kind, spiece, tmp_path):
    write_clip_tokenizer(tmp_path)
    name = str({"sentencepiece": spiece, "clip": tmp_path}.get(kind, kind))
    (out := tmp_path / "out").mkdir()
    write_tokenizer(f"tokenize(8,{name!r},pad_value=0)", out)
    theirs, ours = tokenizers.Tokenizer.from_file(str(out / "tokenizer.json")), load_tokenizer(name)
    for text in ["Four  two"] if kind == "digits" else [*TEXTS, "ΟΔΟΣ Σ ΣΑΣ. Α'Σ ΑΣ'Α 1Σ"]:
        lowered = text if kind == "clip" else text.lower()  # CLIP's has a way of its own.
        assert theirs.encode(text).ids == [*ours.encode(lowered), ours.eos_id]
        assert tokenize(text, out / "tokenizer.json") == tokenize(text, name, "8,pad_value=0")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("bad.model", "not a SentencePiece model"),
        ("bad.json", "not a Hugging Face tokenizer"),
        ("gone.model", "Unknown tokenizer"),
        (".", "has no tokenizer.json"),
    ],
)
def test_bad_tokenizers(tmp_path, name, message):
    for file in ("bad.model", "bad.json"):
        (tmp_path / file).write_text("no tokenizer")
    with pytest.raises(UserError, match=message):
        load_tokenizer(str(tmp_path / name))


ADDED_TEXTS = [
    "a photo of <cat-toy> and a dog",
    "<cat-toy> a cat",
    "a cat<cat-toy><cat-toy>two, <cat-toy>-2!",
    "two sks cats, a tasks dog and SKS",
    "a <OBJ> and a <OBJ>",
    "a  [strip]  dog",
    "a cat",
    "",
]


def saved_with_added_tokens(kind, folder):
    """Has `transformers` add tokens and save them, and returns what it loads from there."""
    import transformers

    if kind.startswith("clip"):
        write_clip_tokenizer(folder)
    else:
        write_spiece(folder, pad_id=0, eos_id=1, unk_id=2, bos_id=-1)
        name = "SiglipTokenizer" if kind.startswith("siglip") else "T5Tokenizer"
        config = dict(tokenizer_class=name, pad_token="</s>", extra_ids=0)
        (folder / "tokenizer_config.json").write_text(json.dumps(config))
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    strip = tokenizers.AddedToken("[strip]", lstrip=True, rstrip=True)
    theirs.add_tokens(["<cat-toy>", "<cat-toy>-2", "sks", strip])
    theirs.add_tokens(["<OBJ>"], special_tokens=True)
    theirs.save_pretrained(folder)
    if not kind.endswith("json"):
        (folder / "tokenizer.json").unlink(missing_ok=True)
        (folder / "added_tokens.json").unlink(missing_ok=True)
        config = json.loads((folder / "tokenizer_config.json").read_text())
        added = theirs.added_tokens_decoder
        config["added_tokens_decoder"] = {i: token.__getstate__() for i, token in added.items()}
        if kind.endswith("old"):
            del config["added_tokens_decoder"]
            new = {token.content: i for i, token in added.items() if i >= theirs.vocab_size}
            (folder / "added_tokens.json").write_text(json.dumps(new))
        (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return transformers.AutoTokenizer.from_pretrained(folder)


@pytest.mark.oracle
@pytest.mark.parametrize(
    "kind", ["siglip", "siglip old", "clip", "clip old", "clip json", "t5", "t5 old", "t5 json"]
)
def test_added_tokens_have_the_ids_of_transformers_also_once_exported(kind, tmp_path):
    import transformers

    theirs = saved_with_added_tokens(kind, tmp_path)
    arguments = f"48,lower={not kind.startswith('t5')}"
    (out := tmp_path / "out").mkdir()
    write_tokenizer(f"tokenize({arguments},model={str(tmp_path)!r})", out)
    exported = transformers.AutoTokenizer.from_pretrained(out)
    assert load_tokenizer(str(tmp_path)).size == len(theirs) == len(exported)
    assert max(theirs(ADDED_TEXTS[0]).input_ids) >= theirs.vocab_size
    for text in ADDED_TEXTS:
        expected = theirs(text, padding="max_length", max_length=48).input_ids
        assert tokenize(text, tmp_path, arguments) == expected, text
        assert exported(text, padding="max_length").input_ids == expected, text
        assert tokenize(text, out, arguments) == expected, text


def test_an_added_token_is_one_id_and_the_end_token_stays_text(spiece):
    reference = sentencepiece.SentencePieceProcessor(model_file=str(spiece))
    new = len(reference)
    spiece.with_name("added_tokens.json").write_text(json.dumps({"<Toy>": new, "</s>": 2}))
    expected = [*reference.encode("a"), new, *reference.encode("</s>"), 2]
    assert tokenize("A <Toy> </s>", spiece.parent, str(len(expected))) == expected
    assert load_tokenizer(str(spiece.parent)).size == new + 1


def test_damaged_added_tokens_are_refused(spiece):
    spiece.with_name("added_tokens.json").write_text('{"<toy>": "last"}')
    with pytest.raises(UserError, match="Cannot read the added tokens"):
        load_tokenizer(str(spiece.parent))
