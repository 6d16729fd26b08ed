"""`model_init`, `jaxmem.export` and `jaxmem.load`, on tiny models and with no network."""

import http.server
import json
import os
import shutil
import subprocess
import sys
import threading

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.ndimage
from PIL import Image
from support import TOY, random_variables, read_metrics
from weights_support import TEXTS, make_step, random_run, save_run, write_images

import jaxmem
from jaxmem import export, train, trees
from jaxmem.config import load_config
from jaxmem.config.load import override
from jaxmem.data import encode_png
from jaxmem.errors import UserError
from jaxmem.runtime import hub
from jaxmem.step.builder import Step
from jaxmem.weights import names, saved_pp


def run_export(workdir, form, out):
    export.main(["--workdir", str(workdir), "--format", form, "--out", str(out)])
    return str(out)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """One model's parameters, and the names of the forms that it is saved in."""
    folder = tmp_path_factory.mktemp("weights")
    workdir, variables = random_run(folder / "run")
    np.savez(folder / "scanned.npz", **trees.flatten(variables.params))
    return variables.params, {
        "workdir": workdir,
        "scanned": str(folder / "scanned.npz"),
        "npz": run_export(workdir, "npz", folder / "new" / "out.npz"),
        "hf": run_export(workdir, "hf", folder / "hf"),
    }


def pretrained(init, overrides=None):
    return make_step({"model_init": init, **(overrides or {})}).initializer.pretrained().params


@pytest.mark.parametrize("form", ["workdir", "scanned", "npz", "hf"])
def test_every_form_gives_the_same_parameters(saved, form):
    chex.assert_trees_all_equal(pretrained(saved[1][form]), saved[0])


def test_npz_has_big_visions_names(saved):
    name = "params/img/Transformer/encoderblock_1/MultiHeadDotProductAttention_0/out/kernel"
    with np.load(saved[1]["npz"]) as file:
        assert file[name].shape == (2, 4, 8)
        assert file["params/t"].shape == (1,)


def test_a_dict_loads_only_its_entries(saved, tmp_path):
    params, paths = saved
    np.savez(tmp_path / "vit.npz", **trees.flatten(params["img"]))
    for image in (f"{paths['npz']}:img", paths["hf"], str(tmp_path / "vit.npz")):
        loaded = pretrained(dict(image=image, t=f"{paths['scanned']}:b", text=None))
        chex.assert_trees_all_equal(loaded["img"], params["img"])
        assert loaded["t"] == params["b"]
        assert not jax.tree.leaves([loaded["txt"], loaded["b"]])


def test_bfloat16_in_npz_and_in_sharded_safetensors(saved, tmp_path):
    rounded = jax.tree.map(lambda x: x.astype(jnp.bfloat16), saved[0])
    np.savez(tmp_path / "x.npz", **{k: x.view("V2") for k, x in trees.flatten(rounded).items()})
    tensors = hub.Repo(saved[1]["hf"]).tensors()
    shard = {name: f"{i % 2}.safetensors" for i, name in enumerate(tensors)}
    for file in set(shard.values()):
        some = {k: x.astype(jnp.bfloat16) for k, x in tensors.items() if shard[k] == file}
        hub.write_tensors(tmp_path / file, some)
    hub.write_json(tmp_path / "model.safetensors.index.json", {"weight_map": shard})
    shutil.copy(f"{saved[1]['hf']}/config.json", tmp_path)
    for source in (tmp_path / "x.npz", tmp_path):
        chex.assert_trees_all_equal(pretrained(str(source)), jax.tree.map(np.float32, rounded))


def test_positions_follow_the_resolution_and_the_text_length(saved, tmp_path):
    params, paths = saved
    loaded = pretrained(paths["npz"], {"model.image.res": (24, 40), "model.text.max_len": 3})
    grid = params["img"]["pos_embedding"].reshape(2, 2, 8)
    expected = scipy.ndimage.zoom(grid, (3 / 2, 5 / 2, 1), order=1).reshape(1, 15, 8)
    np.testing.assert_allclose(loaded["img"]["pos_embedding"], expected, atol=1e-6)
    text = params["txt"]["pos_embedding"]
    np.testing.assert_array_equal(loaded["txt"]["pos_embedding"], text[:, [0, 1, 7]])
    np.savez(tmp_path / "x.npz", **trees.flatten(params))
    first = pretrained(
        str(tmp_path / "x.npz"), {"model.text.max_len": 3, "model.text.pool_type": "first"}
    )
    np.testing.assert_array_equal(first["txt"]["pos_embedding"], text[:, :3])


def test_missing_or_surplus_bias(saved, tmp_path, caplog):
    params, paths = saved
    caplog.set_level("INFO", "jaxmem")
    assert "b" not in pretrained(paths["npz"], {"loss.kind": "softmax"})
    assert "does not use" in caplog.text
    np.savez(tmp_path / "x.npz", **{k: x for k, x in trees.flatten(params).items() if k != "b"})
    assert pretrained(str(tmp_path / "x.npz"))["b"] is None
    assert "bias_init=-10" in caplog.text


@pytest.mark.parametrize(
    ("init", "overrides", "message"),
    [
        ("{npz}", {"model.text.vocab_size": 9}, r"embedding: has \(260, 8\), .* needs \(9, 8\)"),
        ("{hf}", {"model.image.pool_type": "gap"}, "img/MAPHead_0/.* needs nothing"),
        ("{hf}", {"model.text.activation": "gelu"}, "model.text.activation=gelu_tanh"),
        ("{npz}", {"model.text.activation": "gelu"}, "model.text.activation=gelu_tanh"),
        ("{npz}:imgs", {}, "Did you mean 'img'"),
        ("{hf}/config.json", {}, "not a .npz"),
        ("{hf}/missing.npz", {}, "No such file"),
        ("missing", {}, "neither a folder nor"),
        ("", {"model_init": dict(imgage="x.npz")}, "Did you mean 'image'"),
        ("", {"model_init": dict(t=3)}, "dict of names"),
    ],
)
def test_mistakes_in_model_init(saved, init, overrides, message):
    with pytest.raises(UserError, match=message):
        pretrained(init.format(**saved[1]), overrides)


def test_a_missing_layer_is_not_stacked_over():
    layers = {f"encoderblock_{i}/x": np.zeros(1) for i in (0, 2)}
    assert names.stack(layers).keys() == layers.keys()


def test_pickled_and_truncated_weights_are_refused(saved, tmp_path):
    np.savez(tmp_path / "x.npz", t=np.array([{}]))
    with pytest.raises(UserError, match="plain arrays"):
        pretrained(str(tmp_path / "x.npz"))
    weights = shutil.copytree(saved[1]["hf"], tmp_path / "hf") / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-9])
    with pytest.raises(UserError, match="save it again"):
        pretrained(str(weights.parent))


def test_a_refused_download_is_not_called_a_connection_error(tmp_path):
    class Refuses(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_error(403)

    with http.server.HTTPServer(("127.0.0.1", 0), Refuses) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        env = {k: x for k, x in os.environ.items() if not k.lower().endswith("_proxy")}
        env |= dict(HF_ENDPOINT=f"http://127.0.0.1:{server.server_port}", HF_HOME=str(tmp_path))
        code = "from jaxmem.runtime.hub import Repo; Repo('some/model').json()"
        words = [sys.executable, "-c", code]
        result = subprocess.run(words, env=env | dict(HF_HUB_OFFLINE="0"), capture_output=True)
        server.shutdown()
    assert b"answered HTTP 403" in result.stderr.splitlines()[-1]


def test_load_gives_the_same_embeddings_from_a_run_and_its_exports(saved, tmp_path):
    paths = write_images(tmp_path)
    first, npz, hf = (jaxmem.load(saved[1][form]) for form in ("workdir", "npz", "hf"))
    images, texts = first.embed_images(paths), first.embed_texts(TEXTS)
    assert (images.shape, images.dtype) == ((2, 8), np.float32)
    np.testing.assert_allclose(np.linalg.norm(texts, axis=1), 1, atol=1e-6)
    np.testing.assert_allclose(hf.embed_images(paths), images, atol=1e-5)
    np.testing.assert_allclose(hf.embed_texts(TEXTS), texts, atol=1e-5)
    assert (npz.config.model.text.max_len, npz.config.input.pp) == (8, first.config.input.pp)
    chex.assert_trees_all_equal(npz.variables, first.variables)

    np.testing.assert_array_equal(first.embed_images(map(Image.open, paths)), images)
    np.testing.assert_allclose(first.embed_texts(TEXTS * 2, 4)[4:], texts, atol=1e-6)
    np.testing.assert_allclose(first.embed_texts(TEXTS[:3]), texts[:3], atol=1e-6)
    clear, white = Image.new("RGBA", (9, 9)), Image.new("CMYK", (9, 9))
    np.testing.assert_allclose(*first.embed_images([clear, white]), atol=1e-6)
    assert first.embed_texts([]).shape == (0, 8)
    with pytest.raises(UserError, match=r"gone\.png"):
        first.embed_images([tmp_path / "gone.png"])


def test_a_foreign_npz_is_described_by_its_shapes(saved):
    model = jaxmem.load(saved[1]["scanned"])
    assert (model.config.model.image.depth, model.config.model.image.res) == (2, 16)
    with pytest.raises(UserError, match="how to prepare a text"):
        model.embed_texts(["a vocabulary of 260 is none that was released"])


def test_any_trainer_exports_npz_and_load_points_there(tmp_path):
    step = Step(load_config(TOY), jax.devices()[:1])
    workdir = save_run(tmp_path / "run", step.config, random_variables(step))
    with np.load(run_export(workdir, "npz", tmp_path / "x.npz")) as file:
        assert {"params/head/kernel", "state/pixel_mean", "frozen/gain"} < set(file)
    with pytest.raises(UserError, match=r"jaxmem\.export"):
        jaxmem.load(workdir)
    with pytest.raises(UserError, match="--format npz"):
        run_export(workdir, "hf", tmp_path / "hf")


def test_a_failed_export_changes_nothing(saved, tmp_path, monkeypatch):
    def full_disk(*args, **kwargs):
        raise OSError("No space left on device")

    old = [tmp_path / "x.npz", tmp_path / "config.json"]
    for path in old:
        path.write_text("old")
    monkeypatch.setattr(np, "savez", full_disk)
    monkeypatch.setattr("safetensors.numpy.save_file", full_disk)
    for form, out in (("npz", old[0]), ("hf", tmp_path)):
        with pytest.raises(UserError, match="No space left"):
            run_export(saved[1]["workdir"], form, out)
    assert {path: path.read_text() for path in tmp_path.iterdir()} == dict.fromkeys(old, "old")
    with pytest.raises(UserError, match="is a workdir"):
        run_export(saved[1]["workdir"], "hf", saved[1]["workdir"])


def test_an_export_leaves_no_file_of_an_earlier_model_that_would_win(saved, tmp_path):
    for name in "processor_config.json", "adapter_config.json", "README.md":
        (tmp_path / name).write_text("old")
    run_export(saved[1]["workdir"], "hf", tmp_path)
    for name in "processor_config.json", "adapter_config.json":
        assert not (tmp_path / name).exists()
        assert (tmp_path / f"{name}.old").read_text() == "old"
    assert (tmp_path / "README.md").read_text() == "old"


def test_a_short_siglip_exports_the_positions_that_the_pipeline_needs(saved):
    trained = saved[0]["txt"]["pos_embedding"][0]
    table = hub.Repo(saved[1]["hf"]).tensors()["text_model.embeddings.position_embedding.weight"]
    np.testing.assert_array_equal(table, trained[[*range(8), *[5, 6] * 27, 5, 7]])


def test_export_names_what_transformers_lacks(tmp_path):
    workdir, _ = random_run(tmp_path / "run", {"model.image.res": (16, 24)})
    with pytest.raises(UserError, match="square images"):
        run_export(workdir, "hf", tmp_path / "hf")


def test_finetune_config_takes_its_model_from_a_folder(saved):
    spec = f"configs/siglip_finetune.py:model={saved[1]['hf']},res=24,max_len=4,lock_image"
    step = Step(load_config(spec), jax.devices()[:1])
    assert step.initializer.pretrained().params["img"]["pos_embedding"].shape == (1, 9, 8)
    assert not any(name.startswith("img/") for name in step.optimizer.trained)
    with open(f"{saved[1]['hf']}/preprocessor_config.json") as file:
        assert json.load(file)["image_mean"] == [0.5] * 3


@pytest.mark.slow
def test_one_command_finetunes_and_reports_held_out_retrieval(saved, tmp_path):
    rng, rows = np.random.default_rng(0), []
    for i in range(100):
        (tmp_path / f"{i}.png").write_bytes(encode_png(rng.integers(256, size=(16, 16, 3))))
        rows.append(f"{i}.png,{i} cats\n")
    (tmp_path / "pairs.csv").write_text("image,caption\n" + "".join(rows))
    config = f"--config=configs/siglip_finetune.py:model={saved[1]['hf']}"
    data = f"--config.input.data.path={tmp_path / 'pairs.csv'}"
    train.main(
        [
            config,
            data,
            "--config.input.workers=0",
            "--config.total_steps=2",
            "--workdir",
            str(tmp_path / "run"),
        ]
    )
    assert "z/retr/heldout_img2txt_recall@1" in read_metrics(tmp_path / "run")[-1]
    tuned = pretrained(str(tmp_path / "run"))["txt"]["head"]["kernel"]
    assert 0 < np.abs(tuned - saved[0]["txt"]["head"]["kernel"]).max() < 1e-3


def test_the_default_finetune_config_needs_no_network(monkeypatch):
    monkeypatch.delattr("jaxmem.runtime.downloads.download")
    step = Step(load_config("configs/siglip_finetune.py"), jax.devices()[:1])
    assert sum(x.size for x in jax.tree.leaves(step.state.variables)) == 203_155_969  # No bias.


def test_importing_jaxmem_loads_nothing():
    code = "import sys, jaxmem.export; assert not {'jax', 'numpy'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("between", ["flatten", 'setdefault("caption","")'])
def test_ops_that_only_add_entries_repeat_no_image_op(between):
    spec = f'decode|value_range(-1,1)|{between}|tokenize(8,"bytes")'
    recorded = saved_pp.inference_pp(dict(evals={}, input=dict(pp=spec)))
    assert recorded == "decode()|value_range(-1,1)|tokenize(8,'bytes')"


def test_a_run_with_an_op_of_its_own_config_is_exported(tmp_path, caplog):
    step = make_step()
    variables = random_variables(step)
    own = override(step.config, {"input.pp": "decode|not_registered_here|" + step.config.input.pp})
    workdir = save_run(tmp_path / "run", own, variables)
    exported = run_export(workdir, "npz", tmp_path / "out.npz")
    chex.assert_trees_all_equal(pretrained(exported), variables.params)
    assert "not_registered_here" in caplog.text
    with pytest.raises(UserError, match="do not say how to prepare"):
        jaxmem.load(workdir).embed_images(write_images(tmp_path))

    with pytest.raises(UserError, match="does not say how to prepare"):
        run_export(workdir, "hf", tmp_path / "hf")

    entry = dict(type="retrieval", pp="decode|resize(16)", pp_txt='tokenize(8,"bytes")')
    plain_pp = {"evals.pairs": entry}
    workdir = save_run(tmp_path / "evaluated", override(own, plain_pp), variables)
    assert jaxmem.load(run_export(workdir, "hf", tmp_path / "hf")).embed_texts("a").shape == (1, 8)
