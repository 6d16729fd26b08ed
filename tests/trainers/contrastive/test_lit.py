"""LiT as big_vision configures it: a locked ViT and BERT, on data in COCO's layout."""

import json

import jax
import numpy as np
import pytest
import tensorflow_datasets as tfds
from image_files import flat
from jaxmem.trainers.contrastive import bert, single_towers
from support import (
    assert_trees_close,
    random_variables,
    read_metrics,
    tiny_config,
    train_steps,
)

import jaxmem
from jaxmem import trees
from jaxmem.config import load_config
from jaxmem.data import open_source, parse_pp
from jaxmem.errors import UserError
from jaxmem.models import BertTower
from jaxmem.step.builder import Step
from jaxmem.step.settings import build_trainer
from jaxmem.weights import exporting, names, split_pp, write_json, write_tensors

LIT = """
from ml_collections import ConfigDict

def get_config(arg=None):
    tensorflow_bert = "gs://vit_models/lit/bert/uncased_L-12_H-768_A-12"
    words = f'max_len=6, vocab_path="{tensorflow_bert}/vocab.txt")'
    no_head = {"dont_load": ["head/kernel", "head/bias"]}
    c = ConfigDict()
    c.input = dict(data=dict(name="tiny_captions", split="train"), batch_size=8)
    c.input.pp = (
        "decode|resize(8)|flip_lr|randaug(2,10)|value_range(-1,1)|flatten"
        f'|bert_tokenize(inkey="captions/text", {words}|keep("image", "labels")'
    )
    c.total_steps = 2
    c.init_shapes = [(1, 8, 8, 3), (1, 6)]
    c.pp_modules = ["proj.flaxformer.bert_ops"]
    c.model_name = "proj.image_text.two_towers"
    c.model_init = dict(image="vit.npz", text=tensorflow_bert)
    c.model_load = dict(img_load_kw=no_head, txt_load_kw=no_head)
    c.model = dict(image_model="vit", text_model="proj.flaxformer.bert", out_dim=(None, 32))
    c.model.image = dict(variant="mu/4", pool_type="tok", head_zeroinit=False)
    c.model.text = dict(config="base", head_zeroinit=False)
    c.schedule = [("img/.*", None), (".*", dict(decay_type="cosine"))]
    c.evals = {}
    c.evals.coco = dict(
        type="proj.image_text.retrieval",
        dataset="tiny_captions",
        txt_name=("captions", "text"),
        pp_img="resize(8)|value_range(-1, 1)",
        pp_txt=f'bert_tokenize(inkey="texts", {words}',
        prefix="z/retr/coco_",
        cache_final=True,
    )
    return c
"""
COLOURS = ["red", "green", "blue", "yellow"]
PIECES = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "a", "wall", "##s", "!", "cafe", "fi", *COLOURS]
TEXT = dict(width=16, depth=2, mlp_dim=32, num_heads=2, vocab_size=len(PIECES))
SIZES = {f"model.text.{key}": value for key, value in TEXT.items()}
THEIR_SIZES = dict(
    hidden_size=16,
    num_hidden_layers=2,
    intermediate_size=32,
    num_attention_heads=2,
    vocab_size=len(PIECES),
    max_position_embeddings=10,
)


class TinyCaptions(tfds.core.GeneratorBasedBuilder):
    """Coloured squares, with the features of coco_captions."""

    VERSION = tfds.core.Version("1.0.0")

    def _info(self):
        captions = tfds.features.Sequence({"id": np.int64, "text": tfds.features.Text()})
        features = {"image": tfds.features.Image(), "image/id": np.int64, "captions": captions}
        return tfds.core.DatasetInfo(builder=self, features=tfds.features.FeaturesDict(features))

    def _split_generators(self, dl_manager):
        return {"train": self._generate_examples(0, 16), "test": self._generate_examples(16, 20)}

    def _generate_examples(self, start, stop):
        for i in range(start, stop):
            texts = [f"A {COLOURS[i % 4]} wall!", f"{COLOURS[i % 4]} walls"]
            captions = [{"id": n, "text": text} for n, text in enumerate(texts)]
            yield i, {"image": flat((10 * i, 0, 0)), "image/id": i, "captions": captions}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Holds the config, a BERT of transformers', and a ViT with a head under AugReg's names."""
    root = tmp_path_factory.mktemp("lit")
    (root / "lit.py").write_text(LIT)
    (root / "bert").mkdir()
    (root / "bert" / "vocab.txt").write_text("\n".join(PIECES) + "\n")
    params = random_variables(Step(lit_config(root), jax.devices()[:1])).params
    write_json(root / "bert" / "config.json", THEIR_SIZES | dict(model_type="bert"))
    arrays = trees.flatten(params) | {
        "txt/pos_embedding": np.random.default_rng(0).normal(size=(1, 10, 16)).astype("f4")
    }
    tensors = names.write(single_towers._bert_links(TEXT, 0), arrays)
    tensors["embeddings.token_type_embeddings.weight"] = np.ones((2, 16), "f4")
    write_tensors(root / "bert" / "model.safetensors", tensors)
    vit = names.unstack(trees.flatten(params["img"]))
    positions = np.concatenate([np.ones((1, 1, 32), "f4"), vit.pop("pos_embedding")], axis=1)
    vit["Transformer/posembed_input/pos_embedding"] = positions
    vit = {name.replace("MlpBlock_0", "MlpBlock_3"): x for name, x in vit.items()}
    np.savez(root / "vit.npz", **vit, **{"head/kernel": np.ones((32, 7)), "head/bias": np.ones(7)})
    return root


def lit_config(root, overrides=None):
    files = {"model_init.image": str(root / "vit.npz"), "model_init.text": str(root / "bert")}
    return load_config(str(root / "lit.py"), SIZES | files | (overrides or {}))


def pretrained(config):
    trainer = build_trainer(config)
    shapes = jax.eval_shape(trainer.init, jax.random.key(0))
    return trainer.load_pretrained(shapes, config.model_init.to_dict()).params


def test_their_keys_are_translated_and_tensorflows_bert_is_replaced(folder):
    config = load_config(str(folder / "lit.py"), {"evals.coco.split": "val"})
    text, entry = config.model.text, config.evals.coco
    assert (text.form, text.variant, text.vocab_size, text.dropout) == ("bert", "B", 30_522, 0.1)
    assert config.model_init.text == "google-bert/bert-base-uncased"
    assert "gs://" not in config.input.pp + entry.pp_txt
    assert entry.pp == "decode|resize(8)|value_range(-1, 1)"
    assert dict(entry.data) == dict(name="tiny_captions", split="val", caption_key="captions/text")


@pytest.mark.parametrize("key", ["model_init", "model_init.text"])
def test_the_vocabulary_is_that_of_the_bert_that_an_override_names(folder, key):
    source = str(folder / "bert")
    value = dict(text=source) if key == "model_init" else source
    config = load_config(str(folder / "lit.py"), {key: value})
    assert repr(source) in config.input.pp
    assert repr(source) in config.evals.coco.pp_txt


@pytest.mark.parametrize(
    ("value", "pieces"),
    [
        ("Red WALLS!", "red wall ##s !"),
        ("Café\x07zebra ﬁ", "cafe [UNK] fi [PAD]"),
        ("[SEP]", "[UNK] [UNK] [UNK] [PAD]"),
        ("a a a a a red", "a a a a"),
        ([b"blue", b"red"], "blue [PAD] [PAD] [PAD]"),
        ([], "[PAD] [PAD] [PAD] [PAD]"),
    ],
)
@pytest.mark.parametrize("name", ["bert", "bert/vocab.txt"])
def test_bert_tokenize(folder, name, value, pieces):
    pipeline = parse_pp(f"bert_tokenize({str(folder / name)!r}, 5, sample_if_multi=False)")
    ids = pipeline.host({"caption": value}, np.random.default_rng(0))["labels"]
    assert [PIECES[i] for i in ids] == ["[CLS]", *pieces.split()]


def test_another_length_keeps_the_vocabulary():
    _, text = split_pp('bert_tokenize("vocab.txt", 5)', max_len=9)
    assert text == "bert_tokenize(vocab_path='vocab.txt',max_len=9,sample_if_multi=True)"


def test_padding_is_told_from_text():
    tokens = np.array([[2, 5, 1, 0], [0, 5, 2, 1], [0, 5, 2, 0], [2, 0, 5, 0], [0, 0, 0, 0]])
    assert BertTower.lengths(jax.numpy.asarray(tokens)).tolist() == [3, 3, 3, 3, 1]
    bert.check_padding("bert", 'tokenize(8, "bytes")')
    with pytest.raises(UserError, match="pad_value=0"):
        bert.check_padding("bert", 'tokenize(8, "bytes", pad_value=1)')


def test_each_tower_is_loaded_without_its_head(folder):
    params = pretrained(lit_config(folder))
    saved = np.load(folder / "vit.npz")
    np.testing.assert_array_equal(params["img"]["cls"], saved["cls"] + 1)
    assert params["txt"]["pos_embedding"].shape == (1, 6, 16)
    assert isinstance(params["txt"]["head"]["kernel"], jax.ShapeDtypeStruct)
    lora = Step(lit_config(folder, {"lora.rank": 2}), jax.devices()[:1])
    assert "txt/head/kernel" in lora.optimizer.trained


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"model_load.img_load_kw.dont_load": []}, "head/kernel"),
        ({"model_load.txt_load_kw.dont_load": ["("]}, "not a regex"),
        ({"model.text.vocab_size": 99, "model.text.epsilon": 0.1}, "size=14 --config.model.text.e"),
        ({"model.text.pool_type": "last"}, "first or mean"),
        ({"model_init.text": "lit.npz"}, "another vocabulary"),
        ({"model.text.config": "huge"}, "model.text.config"),
    ],
)
def test_a_mismatch_is_refused(folder, overrides, message):
    with pytest.raises(UserError, match=message):
        pretrained(lit_config(folder, overrides))


@pytest.mark.parametrize(
    ("name", "config", "message"),
    [
        *[("config.json", dict(model_type=x), x) for x in ("gpt2", "t5", "distilbert", "mpnet")],
        ("config.json", dict(model_type="bert", is_decoder=True), "decoder"),
        ("bert_model.ckpt.index", {}, "TensorFlow checkpoint"),
    ],
)
def test_other_text_models_are_refused(folder, tmp_path, name, config, message):
    (tmp_path / name).write_text(json.dumps(config))
    with pytest.raises(UserError, match=f"{tmp_path} is .*{message}"):
        pretrained(lit_config(folder, {"model_init.text": str(tmp_path)}))


def test_prepared_data_is_read_though_its_code_needs_tensorflow(tmp_path, monkeypatch):
    data = dict(name="tiny_captions", split="test", data_dir=str(tmp_path))
    open_source(data)

    def info_of_coco(self):
        raise ModuleNotFoundError("No module named 'tensorflow'")

    monkeypatch.setattr(TinyCaptions, "_info", info_of_coco)
    assert len(open_source(data | dict(caption_key="captions/text"))[0]["caption"]) == 2
    with pytest.raises(UserError, match="tfds build tiny_captions"):
        open_source(data | dict(data_dir=str(tmp_path / "empty")))


@pytest.mark.full
def test_a_run_trains_evaluates_and_embeds(folder, tmp_path):
    workdir = str(tmp_path / "run")
    overrides = {"input.data.data_dir": str(tmp_path), "input.workers": 0}
    jaxmem.run(lit_config(folder, overrides), workdir)
    assert read_metrics(tmp_path / "run")[-1]["z/retr/coco_txt2img_recall@5"] == 1
    for form in "hf", "open_clip":
        with pytest.raises(UserError, match=r"BERT text tower.*--format npz"):
            exporting.export(workdir, form, str(tmp_path / form))
    exporting.export(workdir, "npz", str(tmp_path / "lit.npz"))
    model = jaxmem.load(tmp_path / "lit.npz")
    red, shouted, blue = model.embed_texts(["red wall", "RED WALL", "blue wall"])
    np.testing.assert_allclose(red, shouted, atol=1e-6)
    assert not np.allclose(red, blue, atol=1e-4)
    (tmp_path / "red.png").write_bytes(flat("red"))
    assert model.embed_images([tmp_path / "red.png"]).shape == (1, 32)


def update(levers):
    """Returns the change of all parameters in one step of SGD with dropout, on padded texts."""
    text = dict(form="bert", width=8, depth=2, mlp_dim=16, num_heads=2, dropout=0.1, max_len=8)
    config = tiny_config({"model.text": text, "optax_name": "identity", "optax": {}} | levers)
    step = Step(config, jax.devices()[:2])
    state, _ = train_steps(step)
    start = random_variables(step).params
    return jax.tree.map(np.subtract, state.variables.params, start)


@pytest.fixture(scope="module")
def plain_update():
    return update({})


@pytest.mark.full
@pytest.mark.parametrize(
    ("levers", "tolerance"),
    [
        ({"memory": dict(microbatch=1, remat="full", attention="blockwise")}, 1e-3),
        ({"memory": dict(sharding="fsdp", remat="attention")}, 1e-3),
        ({"memory": dict(microbatch=1, offload="inputs+activations+optimizer")}, 1e-3),
        ({"spmd": "pmap", "memory.remat": "dots"}, 1e-3),
        ({"dtype": "float16"}, 0.1),
    ],
)
def test_levers_leave_the_update_as_it_is(plain_update, levers, tolerance):
    assert_trees_close(update(levers), plain_update, tolerance)


@pytest.mark.full
def test_lora_trains_adapters_and_the_head_alike_under_levers():
    plain = update({"lora.rank": 2})
    moved = [name for name, x in trees.flatten(plain["txt"]).items() if x.any()]
    assert {"head/kernel", "Encoder_0/encoderblock/MlpBlock_0/Dense_0/lora_a"} <= set(moved)
    assert all("lora_" in name or name.startswith("head/") for name in moved)
    lean = update({"lora.rank": 2, "memory": dict(microbatch=2, remat="full", sharding="fsdp")})
    assert_trees_close(lean, plain, 1e-3)
