"""The digest by which a resumed run notices other data."""

import io
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from source_files import tar, write

from jaxmem.data import open_for_training
from jaxmem.data.source import Source


def stored(images, captions):
    """Returns the same pairs in each layout."""
    pairs = list(enumerate(zip(images, captions, strict=True)))
    members = [x for n, (i, c) in pairs for x in ((f"{n}.jpg", i), (f"{n}.txt", c))]
    cells = pa.table(dict(image=[x.encode() for x in images], text=captions))
    pq.write_table(cells, parquet := io.BytesIO())
    return {f"folder/{name}": content for name, content in members} | {
        "t.csv": "image,caption\n" + "".join(f"folder/{n}.jpg,{c}\n" for n, (_, c) in pairs),
        "0.tar": tar(members),
        "0.parquet": parquet.getvalue(),
    }


@pytest.mark.parametrize("path", ["folder", "t.csv", "0.tar", "0.parquet", "0.tar::{}/t.csv"])
@pytest.mark.parametrize("holdout", [0, 0.3])
def test_it_follows_the_content_and_not_the_place(tmp_path, path, holdout):
    def digest(folder):
        root = tmp_path / folder
        data = dict(path=f"{root}/{path.format(root)}", holdout=holdout)
        return open_for_training(data).fingerprint()

    images, captions = list("ABCDEFGH"), list("abcdefgh")
    write(tmp_path / "first", stored(images, captions))
    shutil.copytree(tmp_path / "first", tmp_path / "copy", copy_function=shutil.copy)
    write(tmp_path / "images", stored(list("STUVWXYZ"), captions))
    write(tmp_path / "caption", stored(images, list("abcdxfgh")))
    write(tmp_path / "order", stored(images[::-1], captions[::-1]))
    assert digest("first") == digest("copy")
    assert len({digest(x) for x in ("first", "images", "caption", "order")}) == 4


def test_few_records_of_a_large_source_are_read():
    class Ramp(Source):
        def __init__(self, start):
            self.start, self.reads = start, 0

        def __len__(self):
            return 10**9

        def __getitem__(self, index):
            self.reads += 1
            return {"image": np.full(3, self.start + index)}

    source = Ramp(0)
    assert source.fingerprint() == Ramp(0).fingerprint() != Ramp(1).fingerprint()
    assert source.reads == 64
