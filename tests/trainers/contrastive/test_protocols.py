"""Retrieval and zero-shot accuracy against their published protocols, written out in NumPy."""

import json
import zlib

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from jaxmem.trainers.contrastive import retrieval, zeroshot  # noqa: F401  They register.
from support import make_mesh

from jaxmem.data import encode_png, register_source
from jaxmem.errors import UserError
from jaxmem.evaluators import Feed, Model
from jaxmem.evaluators.registry import build_evaluator

PIXELS = np.random.default_rng(0).integers(256, size=(12, 1, 2, 3), dtype=np.uint8)
FILES = {f"{i}.png": encode_png(pixels) for i, pixels in enumerate(PIXELS)}
CAPTIONS = [[f"text {j} of {i}" for j in range(1 + i % 5)] for i in range(12)]
TOKENIZE = "tokenize(24,'bytes',eos='none',lower=False)"


def unit(x):
    return x / np.linalg.norm(x, axis=-1, keepdims=True)


def embed_texts(texts):
    seeds = [zlib.crc32(text.encode()[:24]) for text in texts]
    return unit(np.array([np.random.default_rng(seed).normal(size=6) for seed in seeds]))


def embed_images(pixels):
    return unit(np.reshape(pixels, (-1, 6)) - 127.5)


def predict(name, batch, finish):
    if name == "image":
        return embed_images(np.asarray(batch["image"]))
    rows = np.asarray(batch["labels"]).tolist()
    return embed_texts([bytes(token - 1 for token in row if token).decode() for row in rows])


def evaluate(kind, data, **options):
    if isinstance(data, list):
        register_source("listed")(lambda _, examples=data: examples)
        data = dict(name="listed")
    entry = dict(type=kind, data=data, pp="decode", pp_txt=TOKENIZE, prefix="_", batch_size=8)
    return build_evaluator("x", entry | options, {}, make_mesh(2))(Model(predict, 0, None))


def recalls(captions):
    """Every image and every caption is a query and a candidate."""
    owners = np.repeat(np.arange(12), list(map(len, captions)))
    scores = embed_images(PIXELS) @ embed_texts(np.concatenate(captions)).T
    hits = {
        "img2txt": owners[np.argsort(-scores.round(9), kind="stable")] == np.arange(12)[:, None],
        "txt2img": np.argsort(-scores.T) == owners[:, None],
    }
    return {
        f"_{way}_recall@{k}": hits[way][:, :k].any(1).mean() for way in hits for k in (1, 5, 10)
    }


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The same captions in each layout."""
    folder = tmp_path_factory.mktemp("captions")
    (folder / "beside").mkdir()
    named = dict(zip(FILES, CAPTIONS, strict=True))
    for name, content in FILES.items():
        (folder / name).write_bytes(content)
        (folder / "beside" / name).write_bytes(content)
        (folder / "beside" / name).with_suffix(".txt").write_text("\n".join(named[name]))
    pairs = [(name, text) for name in FILES for text in named[name]]
    rows = np.random.default_rng(0).permutation(pairs).tolist()
    for name, cells in ("lists.csv", named.items()), ("rows.csv", rows):
        lines = [f'{image},"{caption}"\n' for image, caption in cells]
        (folder / name).write_text("image,caption\n" + "".join(lines))
    lines = [json.dumps(dict(image=name, caption=named[name])) for name in FILES]
    (folder / "lists.jsonl").write_text("\n".join(lines))
    pq.write_table(pa.table(dict(image=[*FILES.values()], caption=CAPTIONS)), folder / "a.parquet")
    coco = dict(
        images=[dict(id=name, file_name=name) for name in FILES],
        annotations=[dict(image_id=name, caption=text) for name, text in rows],
    )
    karpathy = [dict(filename=x, sentences=[dict(raw=text) for text in named[x]]) for x in FILES]
    (folder / "coco.json").write_text(json.dumps(coco))
    (folder / "karpathy.json").write_text(json.dumps(dict(images=karpathy)))
    return folder


@pytest.mark.parametrize(
    "name",
    ["rows.csv", "lists.csv", "lists.jsonl", "coco.json", "karpathy.json", "a.parquet", "beside"],
)
def test_every_caption_is_scored_in_each_layout(folder, name):
    data = dict(path=str(folder / name), caption_lines=name == "beside")
    assert evaluate("retrieval", data) == recalls(CAPTIONS)


@pytest.mark.parametrize(
    "pp_txt",
    [
        f"choice|lower|{TOKENIZE}",
        TOKENIZE.replace(")", ",sample_if_multi=False)"),
        TOKENIZE.replace(")", ",inkey='texts')"),
        f"flatten|copy('captions/text','caption')|{TOKENIZE}",
    ],
)
def test_every_caption_is_scored_whichever_op_would_pick_one(pp_txt):
    examples = [
        dict(image=image, caption=texts, captions=dict(text=np.array(texts, "S").astype(object)))
        for image, texts in zip(FILES.values(), CAPTIONS, strict=True)
    ]
    assert evaluate("retrieval", examples, pp_txt=pp_txt) == recalls(CAPTIONS)


def captioned(captions):
    return [dict(image=x, caption=y) for x, y in zip(FILES.values(), captions, strict=True)]


def test_captions_that_are_alike_only_once_cut_score_at_chance(caplog):
    captions = [[f"a long opening, and after it, item {i}"] for i in range(12)]
    found = evaluate("retrieval", captioned(captions))
    assert found == recalls(captions)
    assert found["_img2txt_recall@1"] == found["_txt2img_recall@1"] == 1 / 12
    assert "11 of 12 texts have the same tokens" in caplog.text


def test_captions_that_are_written_alike_are_one(caplog):
    assert set(evaluate("retrieval", captioned(["a dog"] * 12)).values()) == {1}
    assert "12 distinct images and 1 distinct captions" in caplog.text
    assert "same tokens" not in caplog.text


def labelled(labels):
    return [dict(image=x, label=y) for x, y in zip(FILES.values(), labels, strict=True)]


@pytest.mark.parametrize(
    ("kind", "prompts"),
    [
        ("zeroshot", ["A apple pie.", "A Cod, fish.", "A ice cream.", "A apple pie."]),
        (
            "proj.image_text.discriminative_classifier",
            ["a apple pie", "a cod", "a ice cream", "a apple pie"],
        ),
    ],
)
def test_zeroshot_is_the_argmax_over_big_visions_prompts(kind, prompts):
    names = ["apple_pie", "Cod,_fish", "ice__cream", "apple pie"]
    best = (embed_images(PIXELS) @ embed_texts(prompts).T).round(9).argmax(1)
    assert set(best) == {0, 1, 2}
    options = dict(class_names=names, templates=["A {}."])
    assert evaluate(kind, labelled(best), **options) == {"_accuracy": 1}
    second_twin = np.where(best == 0, 3, best)
    assert evaluate(kind, labelled(second_twin), **options) == {"_accuracy": np.mean(best != 0)}


def test_zeroshot_accepts_any_of_several_labels():
    best = (embed_images(PIXELS) @ embed_texts("abc").T).argmax(1)
    labels = [[0, 1], [2], [1, 2, -1]] * 4
    expected = np.mean([guess in own for guess, own in zip(best, labels, strict=True)])
    assert 0 < expected < 1
    assert evaluate("zeroshot", labelled(labels), class_names=[*"abc"]) == {"_accuracy": expected}


def test_zeroshot_does_not_give_one_entrys_names_to_another(tmp_path):
    (tmp_path / "0.png").write_bytes(FILES["0.png"])
    (tmp_path / "data.jsonl").write_text(json.dumps(dict(image="0.png", label="cat", coarse=0)))
    data = dict(path=str(tmp_path / "data.jsonl"))
    with pytest.raises(UserError, match="Set class_names"):
        evaluate("zeroshot", data, pp="decode|copy('coarse','label')")


def test_images_and_captions_are_paired_in_one_pass(monkeypatch):
    passes = []
    examples = Feed.examples

    def counted(feed):
        passes.append(feed)
        return examples(feed)

    monkeypatch.setattr(Feed, "examples", counted)
    images = [FILES[f"{i}.png"] for i in (3, 1, 3, 2)]
    evaluate("retrieval", [dict(image=x, caption=str(i)) for i, x in enumerate(images)])
    (feed,) = passes
    assert feed.identities("image").tolist() == [0, 1, 0, 3]
