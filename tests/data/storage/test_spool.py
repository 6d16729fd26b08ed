import gzip
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
from source_files import pairs, shard, write

from jaxmem.data import open_source
from jaxmem.data.storage import index_cache, spool
from jaxmem.data.storage.files import File
from jaxmem.errors import UserError


@pytest.fixture
def packed(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    write(tmp_path, {f"{n:02}.tgz": gzip.compress(shard([n]), 0) for n in range(64)})
    return [File.at(f"{tmp_path}/{n:02}.tgz") for n in range(64)]


def test_on_a_full_disk_the_copies_that_were_read_longest_ago_make_room(packed, monkeypatch):
    monkeypatch.setattr(spool.shutil, "disk_usage", lambda _: SimpleNamespace(free=0))
    monkeypatch.setattr(spool, "_IN_USE", {})
    copies = spool.Spool(packed)
    made = [(copies.local(file), copies.local(packed[0]))[0] for file in packed]
    kept = [n for n, copy in enumerate(made) if os.path.exists(copy.path)]
    assert kept == [0, *range(41, 64)]
    assert copies.local(packed[1]) == made[1]


def test_a_source_outlives_its_copies(packed, tmp_path):
    source = open_source(dict(path=packed[0].path))
    for path in tmp_path.glob("cache/jaxmem/spool/*"):
        path.unlink()
    assert pairs(source) == [("0.jpg", "0.txt")]


def test_a_copy_is_made_once_and_ahead_of_need(packed, monkeypatch):
    made, decompress = [], index_cache.decompress
    monkeypatch.setattr(index_cache, "decompress", lambda x, o: made.append(x) or decompress(x, o))
    copies = spool.Spool(packed)
    for _ in range(5):
        copies.expect(packed[0])
    assert copies.local(packed[0]).read(0, 10**6) == shard([0])
    assert made == packed[:1]


def test_a_replaced_shard_is_not_read_from_its_copy(packed, tmp_path):
    source = open_source(dict(path=packed[0].path))
    write(tmp_path, {"00.tgz": gzip.compress(shard("ab"))})
    with pytest.raises(UserError, match=r"00\.tgz changed"):
        source[0]


def test_the_sources_of_a_mixture_leave_each_other_room(packed, monkeypatch):
    monkeypatch.setattr(spool, "_IN_USE", {})
    monkeypatch.setattr(spool, "ROOM", 0)
    parts = [(spool.Spool(packed[n : n + 4]), packed[n : n + 4]) for n in (0, 4)]
    made = [copies.local(shards[n]) for n in range(4) for copies, shards in parts]
    assert all(os.path.exists(copy.path) for copy in made)


def test_python_exits_only_after_a_copy_in_the_making_has_stopped(packed):
    code = f"""
import itertools, threading
from jaxmem.data.storage.files import File
from jaxmem.data.storage.spool import Spool
def endless(file, out):
    try:
        for _ in itertools.count():
            out.write(b"")
            begun.set()
    finally:
        print("stopped")
begun, file = threading.Event(), File.at({packed[0].path!r})
Spool([file], endless).expect(file)
begun.wait()
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, check=True)
    assert result.stdout == b"stopped\n"
