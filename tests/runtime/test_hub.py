"""Revisions of a Hugging Face id, from a mock of the hub through the real client."""

import hashlib
import http.server
import re
import types
from urllib.parse import unquote

import numpy as np
import pytest
from huggingface_hub import constants, errors
from mock_hub import run_against
from weights_support import write_clip_tokenizer

from jaxmem.config import load_config
from jaxmem.data import pp
from jaxmem.data.tokenizers import load_tokenizer
from jaxmem.errors import UserError
from jaxmem.runtime.hub import Repo, write_json, write_tensors
from jaxmem.weights import image_pp, split_source


def cached(root, revision):
    """Returns the folder in which the hub's cache keeps a revision of some/model."""
    repo, commit = root / "models--some--model", hashlib.sha1(revision.encode()).hexdigest()
    (repo / "refs" / revision).parent.mkdir(parents=True, exist_ok=True)
    (repo / "refs" / revision).write_text(commit)
    (repo / "snapshots" / commit / "part").mkdir(parents=True)
    return repo / "snapshots" / commit


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    return tmp_path


def test_an_id_names_a_revision_and_a_subfolder(cache):
    for revision in "main", "fp16", "refs/pr/3", "my/branch":
        (cached(cache, revision) / "part" / "x").write_text(revision)
    for source, revision in {
        "some/model": "main",
        "some/model@fp16": "fp16",
        "some/model@refs/pr/3": "refs/pr/3",
        "some/model@my%2Fbranch": "my/branch",
    }.items():
        assert (Repo(source) / "part").file("x").read_text() == revision
    assert Repo("some/model/part@refs/pr/3").file("x").read_text() == "refs/pr/3"
    assert split_source("some/model@refs/pr/3:img") == ("some/model@refs/pr/3", "img")


def test_a_cached_model_is_read_without_the_files_that_few_have(cache, caplog):
    folder = cached(cache, "offline")
    write_json(folder / "config.json", {})
    write_json(folder / "preprocessor_config.json", dict(image_processor_type="ViTImageProcessor"))
    write_tensors(folder / "model.safetensors", {"x": np.ones(1)})
    repo = Repo("some/model@offline")
    assert repo.tensors().keys() == {"x"}
    assert "resize(224" in image_pp(repo)
    assert not caplog.text


def test_the_tokenizer_follows_the_teachers_revision(cache):
    (folder := cached(cache, "refs/pr/3") / "tokenizer").mkdir()
    write_clip_tokenizer(folder)
    (folder / "tokenizer.json").unlink(missing_ok=True)
    load_tokenizer(str(folder)).backend.save(str(folder / "tokenizer.json"))
    config = load_config("configs/distill_sd14.py", {"model_init": "some/model@refs/pr/3"})
    ids = pp.parse(config.input.pp).only("labels").host({"caption": "a cat"}, None)["labels"]
    expected = load_tokenizer(str(folder)).encode("a cat")
    assert ids[: len(expected)].tolist() == expected


def test_a_mirror_need_not_say_that_it_is_a_file_that_is_missing(cache, monkeypatch):
    def not_found(repo, name, revision):
        error = OSError("404")
        error.response = types.SimpleNamespace(status_code=404)
        raise errors.LocalEntryNotFoundError("Check your connection.") from error

    monkeypatch.setattr("huggingface_hub.hf_hub_download", not_found)
    write_json(cached(cache, "mirror") / "open_clip_config.json", {})
    assert Repo("hf-hub:some/model@mirror").layout == "open_clip"
    with pytest.raises(UserError, match="may be no such model"):
        Repo("some/typo").expect("timm")


@pytest.mark.slow
def test_a_revision_is_downloaded_and_a_wrong_one_is_named(tmp_path):
    class Hub(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            found = unquote(self.path) == "/some/model/resolve/refs/pr/3/unet/config.json"
            self.send_response(200 if found else 404)
            good = {"ETag": '"1"', "X-Repo-Commit": "a" * 40, "Content-Length": "8"}
            for header in (good if found else {"X-Error-Code": "RevisionNotFound"}).items():
                self.send_header(*header)
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(b'{"a": 1}')

    code = (
        "from jaxmem.runtime.hub import Repo;"
        "print((Repo('some/model@refs/pr/3') / 'unet').json());"
        "Repo('some/model@typo').json()"
    )
    result = run_against(Hub, code, tmp_path)
    assert result.stdout == b"{'a': 1}\n"
    assert re.search(b"some/model@typo .*no such model or revision", result.stderr)
