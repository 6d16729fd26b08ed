import functools
import io
import json
import os
import socket
import subprocess
import sys
import tracemalloc
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from jaxmem.trainers.contrastive import retrieval, zeroshot  # noqa: F401  They register.
from jaxmem.trainers.contrastive.ranking import match_ranks
from PIL import Image
from support import ROOT, make_mesh

from jaxmem.data import parse_pp
from jaxmem.data.source import as_source
from jaxmem.errors import UserError
from jaxmem.evaluators import Feed, Model
from jaxmem.evaluators.registry import build_evaluator, check_evaluator
from jaxmem.trainer import AXIS

WORDS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
LABELS = np.array([0, 1, 2, 3, 4, 5, 6, 7, 8, 0, 0, 3, 8])
TABLE = np.random.default_rng(0).normal(size=(16, 6)).astype(np.float32)
NOISE = np.random.default_rng(1).normal(size=(13, 6))
PIXELS = (128 + 20 * (TABLE[LABELS + 1] + 1.5 * NOISE)).clip(0, 255).astype(np.uint8)
SOURCE = [
    {"image": image, "caption": WORDS[label], "label": label}
    for image, label in zip(PIXELS, LABELS, strict=True)
]
CONFIG = {"input": {"batch_size": 8, "pp": "decode|tokenize(2, 'digits', eos='none')"}}
OPTIONS = {"data": {"name": "toy"}, "pp": "value_range(-1, 1)|keep('image', 'label')"}


def unit(x):
    return x / (x**2).sum(-1, keepdims=True) ** 0.5


def embed(fn_name, batch):
    """An image is its own embedding, and a text's is the sum of its words' rows."""
    if fn_name == "image":
        return unit(batch["image"])
    return unit((jnp.asarray(TABLE)[batch["labels"]] * (batch["labels"] > 0)[..., None]).sum(1))


@functools.partial(jax.jit, static_argnums=(0, 1, 3))
def run_model(function, fn_name, batch, finish):
    return function(fn_name, finish(batch))


def evaluate(kind, mesh, function=embed, **options):
    def predict(fn_name, batch, finish):
        for array in batch.values():
            assert array.sharding.is_equivalent_to(NamedSharding(mesh, P(AXIS)), array.ndim)
        return run_model(function, fn_name, batch, finish)

    if kind == "zeroshot":
        options.setdefault("class_names", WORDS)
    with mock.patch("jaxmem.evaluators.base.open_for_scoring", return_value=as_source(SOURCE)):
        evaluator = build_evaluator("toy", {"type": kind, **OPTIONS, **options}, CONFIG, mesh)
    return evaluator(Model(predict, step=0, workdir=None))


def dense_recalls():
    scores = unit(PIXELS / 127.5 - 1) @ unit(TABLE[1:10].astype(np.float64)).T
    orders = {"img2txt": np.argsort(-scores), "txt2img": LABELS[np.argsort(-scores.T[LABELS])]}
    return {
        f"z/retr/toy_{direction}_recall@{k}": (order[:, :k] == LABELS[:, None]).any(1).mean()
        for direction, order in orders.items()
        for k in (1, 5, 10)
    }


@pytest.mark.parametrize(("devices", "batch_size"), [(1, 8), (3, 8), (8, 100)])
def test_retrieval_matches_a_dense_sort(devices, batch_size):
    expected = dense_recalls()
    assert 0 < expected["z/retr/toy_img2txt_recall@1"] < expected["z/retr/toy_img2txt_recall@5"]
    assert evaluate("retrieval", make_mesh(devices), batch_size=batch_size) == expected


def test_an_image_may_have_several_captions_on_separate_rows(monkeypatch):
    """Image i has the captions 2i and 2i + 1, and a perfect model puts all three on channel i."""
    source = []
    for word in range(6):
        file = io.BytesIO()
        Image.new("RGB", (1, 1), tuple(255 * (word // 2 == c) for c in range(3))).save(file, "PNG")
        source.append({"image": file.getvalue(), "caption": WORDS[word]})

    def perfect(fn_name, batch):
        if fn_name == "image":
            return unit(batch["image"][:, 0, 0] * 1.0)
        return jax.nn.one_hot((batch["labels"][:, 0] - 1) // 2, 3)

    monkeypatch.setitem(globals(), "SOURCE", source)
    assert set(evaluate("retrieval", make_mesh(2), perfect, pp="decode").values()) == {1.0}


@pytest.mark.parametrize(("devices", "batch_size"), [(1, 8), (3, 0)])
def test_zeroshot_matches_a_dense_argmax_over_averaged_prompts(devices, batch_size):
    classes = unit(unit(TABLE[1:11]) + unit(TABLE[1:11] + TABLE[3]))
    accuracy = np.mean(((PIXELS / 127.5 - 1) @ classes.T).argmax(1) == LABELS)
    assert 0 < accuracy < 1
    metrics = evaluate(
        "zeroshot", make_mesh(devices), batch_size=batch_size, templates=["{}", "two {}"]
    )
    assert metrics == {"z/0shot/toy_accuracy": accuracy}


@pytest.mark.parametrize("kind", ["zeroshot", "retrieval"])
def test_a_diverged_model_scores_nothing(kind):
    metrics = evaluate(kind, make_mesh(1), lambda *args: jnp.full_like(embed(*args), np.nan))
    assert set(metrics.values()) == {0.0}


def test_a_collapsed_model_scores_what_a_constant_guess_does():
    def collapsed(*args):
        return jnp.full_like(embed(*args), 6**-0.5)

    share = np.mean(LABELS == 0)
    assert evaluate("zeroshot", make_mesh(1), collapsed) == {"z/0shot/toy_accuracy": share}
    recalls = evaluate("retrieval", make_mesh(1), collapsed)
    assert recalls["z/retr/toy_img2txt_recall@1"] == recalls["z/retr/toy_txt2img_recall@1"] == share


def test_prefix_and_own_text_preprocessing():
    pp_txt = "tokenize(2, 'digits', eos='none', inkey='texts')"
    metrics = evaluate("zeroshot", make_mesh(1), prefix="val/a_", pp_txt=pp_txt)
    scores = (PIXELS / 127.5 - 1) @ unit(TABLE[1:11]).T
    assert metrics == {"val/a_accuracy": np.mean(scores.argmax(1) == LABELS)}


@pytest.mark.parametrize("block", [1, 100, 10_000])
def test_ranks_are_those_of_a_stable_sort_in_any_blocks(block):
    rng = np.random.default_rng(0)
    queries, candidates = (rng.integers(-1, 2, size=(n, 3)) for n in (31, 23))  # With many ties.
    is_true = rng.integers(9, size=(31, 1)) == np.arange(23) % 9
    order = np.argsort(-queries @ candidates.T, kind="stable")
    ranks = match_ranks(queries, candidates, rng.permutation(np.argwhere(is_true)), block)
    np.testing.assert_array_equal(ranks, np.take_along_axis(is_true, order, 1).argmax(1))


def test_ranking_holds_no_score_matrix():
    z = unit(np.random.default_rng(0).normal(size=(2000, 8)))
    one_image = np.stack([np.zeros(2000, int), np.arange(2000)], axis=1)
    tracemalloc.start()
    match_ranks(z, z, one_image, block=2**14)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**20  # The matrix would be 15 MiB.


def test_a_feed_keeps_no_outputs_on_the_devices():
    feed = Feed(SOURCE, parse_pp(""), ["image"], 2, make_mesh(2))
    live = []

    def predict(name, batch, finish):
        live.append(len(jax.live_arrays()))
        return batch["image"]

    np.testing.assert_array_equal(feed.embed(Model(predict, 0, None), "image")[:13], PIXELS)
    assert len(live) == 7
    assert max(live) == live[1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"type": "zero_shot"}, "Did you mean 'zeroshot'"),
        ({"template": ["{}"]}, "Did you mean 'templates'"),
        ({"type": "proj.image_text.retrieval", "templates": ["{}"]}, "Unknown option"),
        ({"templates": "a {}"}, "list of strings"),
        ({"templates": ["a photo"]}, "needs {}"),
        ({"pp": "decod"}, "Did you mean 'decode'"),
        ({"pp": None}, "'pp' must be set"),
        ({"pp_txt": "lower"}, "must make"),
        ({"data": "toy"}, "data must be"),
        ({"batch_size": -1}, "positive"),
    ],
)
def test_mistakes_are_found_without_data(options, message):
    check_evaluator("toy", {"type": "zeroshot", **OPTIONS}, ["image", "text"])
    with pytest.raises(UserError, match=f"evals.toy: .*{message}"):
        check_evaluator("toy", {"type": "zeroshot", **OPTIONS, **options}, ["image", "text"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"class_names": WORDS[:8]}, "from 0 to 7"),
        ({"class_names": []}, "Set class_names"),
        ({"pp": "keep('label')"}, "'image'"),
    ],
)
def test_mistakes_that_only_data_shows(options, message):
    with pytest.raises(UserError, match=message):
        evaluate("zeroshot", make_mesh(1), **options)


@pytest.mark.slow
def test_two_hosts_each_feed_their_own_rows():
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
    code = (
        "import json, sys, jax; jax.config.update('jax_num_cpu_devices', 2);"
        f"jax.distributed.initialize({address!r}, 2, int(sys.argv[1]),"
        " cluster_detection_method='deactivate');"
        "import test_evaluators as t;"
        "alternating = jax.sharding.Mesh([jax.devices()[i] for i in (0, 2, 1, 3)], ('data',));"
        "meshes = dict(retrieval=alternating, zeroshot=t.make_mesh(4));"
        "print(json.dumps([t.evaluate(*pair) for pair in meshes.items()]))"
    )
    env = {**os.environ, "JAX_PLATFORMS": "cpu"}
    env["PYTHONPATH"] = f"{os.path.dirname(__file__)}:{ROOT}/tests"
    hosts = [
        subprocess.Popen([sys.executable, "-c", code, rank], env=env, stdout=subprocess.PIPE)
        for rank in "01"
    ]
    try:
        printed = [host.communicate(timeout=120)[0].splitlines()[-1] for host in hosts]
    finally:
        for host in hosts:
            host.kill()
    expected = [dense_recalls(), evaluate("zeroshot", make_mesh(1))]
    assert [json.loads(line) for line in printed] == [expected] * 2
