"""The order of examples, on which every run that resumes depends."""

import collections
import json
import shutil

import jax
import numpy as np
import pytest
from source_files import shard, tar, write
from support import ROOT

from jaxmem.config.load import override
from jaxmem.data import encode_png, open_for_training, open_source, parse_pp
from jaxmem.data.loader import batching
from jaxmem.data.loader.stream import Stream
from jaxmem.data.source import as_source
from jaxmem.data.views.mixture import Mixture
from jaxmem.loop import training
from jaxmem.workdir.resuming import with_stored_data_settings
from jaxmem.workdir.runs import locate, read_config

POSITIONS = (0, 1, 2, 3, 4, 10**10, 10**10 + 1)
RELEASED = {  # The records there with seed 7, as the first release gave them.
    "small": [1, 10, 11, 12, 4, 3, 5],
    "largest small": [65124, 19543, 59807, 11611, 27076, 31560, 60504],
    "smallest large": [51448, 33093, 1137, 25525, 27114, 33931, 54622],
    "large": [739752644, 682277767, 282468664, 836810965, 781690026, 437524339, 291204400],
    "shards": [50, 44, 0, 12, 42, 48, 51],
    "resampled shards": [60, 54, 62, 4, 52, 13, 16],
    "shards less a holdout": [0, 31, 23, 18, 29, 46, 45],
    "mixture": [68357, 79, 46385, 12, 85, 33, 51847],
}


def test_the_order_is_that_of_the_first_release(tmp_path):
    write(tmp_path, {f"{n}.tar": shard(f"{n}-{k}" for k in range(3 + n)) for n in range(10)})
    shards = dict(path=f"{tmp_path}/{{0..9}}.tar")
    sources = {
        "small": range(13),
        "largest small": range(2**16 - 1),
        "smallest large": range(2**16),
        "large": range(10**9 + 7),
        "shards": open_source(shards),
        "resampled shards": open_source(shards | dict(resample=True)),
        "shards less a holdout": open_source(shards | dict(holdout=0.3)),
        "mixture": Mixture(
            [as_source(range(13)), open_source(shards), as_source(range(70_000))], [5000, 1000, 1]
        ),
    }
    streams = {name: Stream(as_source(source), parse_pp(""), 7) for name, source in sources.items()}
    assert {name: [*map(x.record_at, POSITIONS)] for name, x in streams.items()} == RELEASED


@pytest.mark.slow
def test_a_workdir_of_the_first_release_resumes_on_all_its_examples(tmp_path, monkeypatch, caplog):
    """A new run would trust sizes.json."""
    picture = encode_png(np.zeros((8, 24, 3)))
    for n in range(70):
        keys = (f"{n}-{k}" for k in range(2 + n % 3))
        members = [x for key in keys for x in ((f"{key}.png", picture), (f"{key}.txt", "one"))]
        write(tmp_path / "data", {f"{n:02}.tar": tar(members)})
    write(tmp_path / "data", {"sizes.json": json.dumps({f"{n:02}.tar": 3 for n in range(70)})})
    run = shutil.copytree(ROOT / "tests" / "workdirs" / "format1", tmp_path / "run")
    stored = json.loads((run / "config.json").read_text())
    stored["input"]["data"]["path"] = str(tmp_path / "data")
    (run / "config.json").write_text(json.dumps(stored))

    seen, load = {}, batching.load_examples

    def noting(source, pipeline, indices, seed, positions):
        seen.update(zip(positions, map(source.record_name, indices), strict=True))
        return load(source, pipeline, indices, seed, positions)

    monkeypatch.setattr(batching, "load_examples", noting)
    config = override(
        read_config(locate(str(run))), {"input.data.plain_folder": False, "total_steps": 3}
    )
    evals = {x: dict(data=dict(path=str(tmp_path / x))) for x in ("data", "other")}
    kept = with_stored_data_settings(locate(str(run)), override(config, {"evals": evals})).evals
    assert [kept[name]["data"].get("plain_folder") for name in evals] == [True, None]
    training.train(config, jax.devices()[:1], str(run), change_config=True)  # It had other data.
    assert len({seen[position] for position in range(32, 40)}) == 8
    assert caplog.text.count("may come in another order") == 2  # The call above said so too.
    caplog.clear()
    assert (
        len(
            open_for_training(
                with_stored_data_settings(locate(str(run)), config).input.data.to_dict()
            )
        )
        == 209
    )
    assert not caplog.text


def test_the_many_folders_of_a_pattern_are_shuffled_as_one_and_keep_their_weight(tmp_path):
    write(tmp_path, {f"{n}/{k}.jpg": "x" for n in [*range(20), "other"] for k in range(2)})
    path = f"{tmp_path}/{{0..19}}::{tmp_path}/other"
    source = open_source(dict(path=path, weights="1::20"))
    seen = collections.Counter(source.record_at(0, position) for position in range(80))
    assert seen == dict.fromkeys(range(40), 1) | {40: 20, 41: 20}
