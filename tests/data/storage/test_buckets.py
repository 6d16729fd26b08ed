"""Files in buckets, through the real clients and loopback stores."""

import errno
import gzip
import io
import os
import random
import sys

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from mock_buckets import FAULTS, SERVERS, fill, forget_clients, in_turn, reset, serving, unreliable
from source_files import pairs_at, shard, write
from store_server import Handler

from jaxmem.data import source as records
from jaxmem.data.source import BadRecord
from jaxmem.data.storage import clients, files, outages
from jaxmem.data.storage.files import File
from jaxmem.errors import RunFailed, UserError

DATA = random.Random(0).randbytes(300_000)
CHANGED, GONE = "changed while it was in use", "no such file or folder"


@pytest.fixture(scope="module", params=SERVERS)
def server(request, tmp_path_factory):
    with serving(request.param, tmp_path_factory.mktemp("empty")) as server:
        yield server


@pytest.fixture
def bucket(server):
    server.put("d/a.bin", DATA)
    yield server
    reset(server)


def copied(file):
    file.copy_to(out := io.BytesIO())
    return out.getvalue()


def every_request(root):
    """Returns a function for each kind of request, and what it should give."""
    path = f"{root}/d/a.bin"
    file = File.at(path)
    return [
        (lambda: File.at(path).size, len(DATA)),
        (lambda: file.read(5, 100), DATA[5:105]),
        (lambda: copied(file), DATA),
        (lambda: file.open().read(9), DATA[:9]),
        (lambda: files.read_whole(path), DATA),
        (lambda: files.read_if_present(path), DATA),
        (lambda: files.exists(path), True),
        (lambda: files.is_folder(f"{root}/d"), True),
        (lambda: files.names_under(f"{root}/d"), ["a.bin"]),
        (lambda: files.matching(f"{root}/*/*.bin"), [path]),
    ]


def test_layouts(bucket):
    root = bucket.root
    table = f"image,caption\n../f/a.jpg,x\n{root}/f/a.jpg,y\nno.jpg,z\n../f/é #1%.jpg,w\n"
    fill(bucket, {"s/0.tar": shard("ab"), "s/1.tar": shard("c"), "t/t.csv": table, "f/": ""})
    fill(bucket, {"f/a.jpg": "A", "f/a.txt": "a cat", "f/é #1%.jpg": "E", "f/é #1%.txt": "odd"})
    bucket.page_size = 2
    for pattern in ("s/{0..1}.tar", "s/*.tar", "s/"):
        assert pairs_at(f"{root}/{pattern}") == [(f"{k}.jpg", f"{k}.txt") for k in "abc"]
    assert pairs_at(f"{root}/f") == [("A", "a cat"), ("E", "odd")]
    assert pairs_at(f"{root}/t/t.csv") == [("A", "x"), ("A", "y"), "missing file", ("E", "w")]


@pytest.mark.parametrize("pattern", ["p/*", "p/*/*.tar", "p/**/*.tar", "p/[ab]*/?.t*", "q/*"])
def test_patterns_match_as_on_a_disk(bucket, tmp_path, pattern):
    names = dict.fromkeys(["p/0.tar", "p/a/1.tar", "p/a/x/2.tar", "p/b/3.txt", "p/c/4.tar"], "x")
    fill(bucket, names)
    write(tmp_path, names)
    bucket.page_size = 2
    expected = [f"{bucket.root}/{x.relative_to(tmp_path)}" for x in tmp_path.glob(pattern)]
    assert files.matching(f"{bucket.root}/{pattern}") == sorted(expected)


def test_a_file_is_described_by_one_request(bucket):
    for _ in range(10):
        assert File.at(f"{bucket.root}/d/a.bin").size == len(DATA)
    assert bucket.requests == ["d/a.bin"] * 10


def test_many_files_are_described_by_a_listing(bucket):
    fill(bucket, {f"s/{i}.tar": "x" * i for i in range(100)})
    paths, bucket.page_size = [f"{bucket.root}/s/{i}.tar" for i in range(90, 0, -1)], 25
    found = File.all_at(paths)
    assert bucket.requests == [""] * 4
    assert [(x.path, x.size) for x in found] == list(zip(paths, range(90, 0, -1), strict=True))
    assert found[::30] == File.all_at(paths[::30]) == list(map(File.at, paths[::30]))
    with pytest.raises(UserError, match=f"s/100.tar: {GONE}"):
        File.all_at([*paths, f"{bucket.root}/s/100.tar"])


def test_each_byte_is_fetched_once_in_few_requests(bucket, monkeypatch):
    monkeypatch.setattr(files, "_LARGEST_RANGE", 50_000)
    file = File.at(f"{bucket.root}/d/a.bin")
    for read in (copied, lambda file: file.open().read()):
        bucket.requests, bucket.sent = [], 0
        assert read(file) == DATA
        assert (bucket.requests.count("d/a.bin"), bucket.sent) == (6, len(DATA))


def test_a_stream_seeks_like_a_file(bucket):
    ours, theirs = File.at(f"{bucket.root}/d/a.bin").open(), io.BytesIO(DATA)
    for offset, whence, size in [(-8, 2, 99), (3, 0, 70_000), (9, 1, 5), (9, 2, 1), (1, 0, -1)]:
        assert ours.seek(offset, whence) == theirs.seek(offset, whence)
        assert (ours.read(size), ours.tell()) == (theirs.read(size), theirs.tell())


def test_a_record_takes_one_request(bucket, monkeypatch):
    monkeypatch.setattr(records, "MAX_RECORD_BYTES", 1000)
    fill(bucket, {"full": DATA[:1000], "empty": ""})
    assert files.read_whole(f"{bucket.root}/full") == DATA[:1000]
    faults = {"d/a.bin": "too large .300,000 bytes", "empty": "empty file", "no": "missing file"}
    for name, fault in (faults | dict.fromkeys(["", "a\nb", "x" * 1025], "missing")).items():
        with pytest.raises(BadRecord, match=fault):
            files.read_whole(f"{bucket.root}/{name}")
    assert files.read_if_present(f"{bucket.root}/empty") == b""
    assert files.read_if_present(f"{bucket.root}/no") is None
    assert list(filter(None, bucket.requests)) == ["full", *faults, "empty", "no"]
    assert bucket.sent <= 2000


@pytest.mark.parametrize("new", [DATA[::-1], b"x", None], ids=["same size", "shorter", "deleted"])
def test_a_replaced_file_stops_as_on_a_disk(bucket, tmp_path, new):
    write(tmp_path, {"a.bin": DATA})
    files.names_under(f"{bucket.root}/d")  # fsspec would remember this listing.
    found = File.all_at([f"{bucket.root}/d/a.bin", f"{tmp_path}/a.bin"])
    if new:
        bucket.put("d/a.bin", new)
        write(tmp_path, {"a.bin": new})
        os.utime(tmp_path / "a.bin", (1, 1))
    else:
        del bucket.objects["d/a.bin"]
        os.remove(tmp_path / "a.bin")
    uses = [File.check_unchanged, copied, lambda file: file.read(9, 9)]
    cases = [(use, file) for use in uses for file in found] + [
        (lambda x: x.open().read(), found[0])
    ]
    for use, file in cases:
        with pytest.raises(UserError, match=f"{file.path}.* {CHANGED if new else GONE}"):
            use(file)


def test_faults_change_no_answer(bucket):
    requests = every_request(bucket.root)
    for fault in FAULTS:
        for request, expected in requests:
            in_turn(bucket, fault)
            assert request() == expected


def test_a_paged_listing_loses_nothing_to_faults(bucket):
    names = sorted(f"{i % 3}/{i}.tar" for i in range(30))
    fill(bucket, {f"s/{name}": "x" for name in names})
    bucket.page_size = 4
    unreliable(bucket)
    assert files.names_under(f"{bucket.root}/s") == names
    assert files.matching(f"{bucket.root}/s/*/*") == [f"{bucket.root}/s/{x}" for x in names]


def test_a_silent_store_is_asked_again(bucket, monkeypatch):
    monkeypatch.setattr(clients, "_SILENCE_SECONDS", 0.2)
    forget_clients(bucket.root[:2])
    in_turn(bucket, 30.0)
    assert files.read_whole(f"{bucket.root}/d/a.bin") == DATA
    assert len(bucket.requests) > 1
    forget_clients(bucket.root[:2])


@pytest.mark.parametrize("server", ["gs"], indirect=True)
def test_a_cancelled_request_is_not_taken_for_the_object(bucket, monkeypatch):
    monkeypatch.setitem(Handler.responses, 499, ("Client Closed Request", ""))
    for request, expected in every_request(bucket.root)[1:6]:
        in_turn(bucket, 499)
        assert request() == expected


@pytest.mark.parametrize("server", ["gs"], indirect=True)
def test_an_object_encoded_with_gzip_is_unpacked_only_when_read_whole(bucket, monkeypatch):
    download = Handler.download
    encoded = {"Content-Encoding": "gzip"}
    monkeypatch.setattr(Handler, "download", lambda x, data, h: download(x, data, h | encoded))
    packed = gzip.compress(DATA)
    bucket.put("packed", packed)
    assert files.read_whole(f"{bucket.root}/packed") == DATA
    assert File.at(f"{bucket.root}/packed").read(5, 100) == packed[5:105]


def test_a_missing_client_is_named(bucket, monkeypatch):
    scheme = bucket.root[:2]
    forget_clients(scheme)
    monkeypatch.setitem(sys.modules, "fsspec", None)
    package = {"gs": "gcsfs", "s3": "s3fs"}[scheme]
    with pytest.raises(UserError, match=f"pip install {package}$"):
        File.at(f"{bucket.root}/d/a.bin")


@pytest.mark.parametrize("fault", ["drop", 500])
def test_a_long_outage_stops_with_one_line(bucket, monkeypatch, caplog, fault):
    requests = every_request(bucket.root)
    monkeypatch.setattr(outages, "_PATIENCE_SECONDS", 0.02)
    bucket.before = lambda method, name: fault
    for request, _ in requests:
        with pytest.raises(RunFailed, match=rf"\ACannot read {bucket.root}.*same command\.\Z"):
            request()
    assert not caplog.text


@pytest.mark.parametrize("status", [401, 403])
def test_a_refusal_stops_at_once(bucket, status):
    requests = every_request(bucket.root)
    bucket.before = lambda method, name: status
    for request, _ in requests:
        bucket.requests = []
        with pytest.raises(UserError, match=rf"\ACannot read {bucket.root}.*credentials.*\Z"):
            request()
        assert len(bucket.requests) <= 4


def test_any_other_store_of_fsspec(monkeypatch):
    class Store(MemoryFileSystem):
        protocol = "az"

        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(path.removeprefix("az://"))

    store = Store(skip_instance_cache=True)
    store.store, store.pseudo_dirs = {}, [""]
    monkeypatch.setattr(fsspec, "filesystem", lambda scheme: store)
    store.pipe(path := "az://bucket/d/a.bin", DATA)
    for request, expected in every_request("az://bucket"):
        assert request() == expected
    file = File.at(path)
    store.pipe(path, DATA[::-1])
    with pytest.raises(UserError, match=CHANGED):
        file.read(0, 9)


@pytest.mark.parametrize("number", [errno.EIO, errno.ESTALE, errno.EMFILE])
def test_a_failing_disk_is_an_outage(tmp_path, monkeypatch, number):
    write(tmp_path, {"d/a.bin": DATA})
    requests, left = every_request(tmp_path)[:-1], [0]

    def failing(function):
        def call(path, *arguments, **options):
            if str(tmp_path) in str(path) and left[0]:
                left[0] -= 1
                raise OSError(number, os.strerror(number))
            return function(path, *arguments, **options)

        return call

    for name in ("stat", "open", "scandir"):
        monkeypatch.setattr(os, name, failing(getattr(os, name)))
    monkeypatch.setattr(files, "_LocalStream", failing(files._LocalStream))
    monkeypatch.setattr(outages, "_FIRST_PAUSE_SECONDS", 0.001)
    monkeypatch.setattr(outages, "_hopeless_until", 0.0)
    for request, expected in requests:
        left[0] = 2
        assert (request(), left[0]) == (expected, 0)
    monkeypatch.setattr(outages, "_PATIENCE_SECONDS", 0.01)
    left[0] = -1
    for request, _ in requests:
        with pytest.raises(RunFailed, match=os.strerror(number)):
            request()
    left[0] = 0
