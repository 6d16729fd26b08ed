"""Training batches from buckets, through the real clients and loopback stores."""

import functools
import io
import itertools
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from image_files import encode
from mock_buckets import SERVERS, fill, hurry, in_turn, reset, serving, unreliable
from PIL import Image
from source_files import write

from jaxmem.data import pp
from jaxmem.data.loader import workers
from jaxmem.data.loader.batches import train_batches
from jaxmem.data.loader.skipping import Tally
from jaxmem.data.opening import open_for_training
from jaxmem.data.storage import outages, spool
from jaxmem.errors import RunFailed, UserError

COUNT, BATCH = 32, 8
OUTAGE = r"\ACannot read (gs|s3)://bucket/.*same command\.\Z"
PATHS = {"table": "t.csv", "folder": "f", "shards": "s/*.tar", "parquet": "p/*.parquet"}


def image(number):
    pixels = np.random.default_rng(number).integers(0, 256, (8, 8, 3), np.uint8)
    pixels[0, 0] = number % 256, number // 256, 0
    return encode(Image.fromarray(pixels))


def shard(numbers):
    with tarfile.open(fileobj=(out := io.BytesIO()), mode="w") as archive:
        for number in numbers:
            for field, data in (("png", image(number)), ("txt", b"a caption")):
                member = tarfile.TarInfo(f"{number}.{field}")
                member.size = len(data)
                archive.addfile(member, io.BytesIO(data))
    return out.getvalue()


def parquet(numbers):
    rows = [{"image": image(number), "caption": "a caption"} for number in numbers]
    pq.write_table(pa.Table.from_pylist(rows), out := io.BytesIO())
    return out.getvalue()


CONTENTS = {
    "t.csv": "image,caption\n" + "".join(f"f/{i}.png,a caption\n" for i in range(COUNT)),
    **{f"f/{i}.png": image(i) for i in range(COUNT)},
    **{f"s/{i}.tar": shard(range(i, COUNT, 4)) for i in range(4)},
    **{f"p/{i}.parquet": parquet(range(i, COUNT, 2)) for i in range(2)},
}


@pytest.fixture(scope="module", params=SERVERS)
def server(request, tmp_path_factory):
    with serving(request.param, tmp_path_factory.mktemp("empty")) as server:
        yield server


@pytest.fixture
def bucket(server, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    fill(server, CONTENTS)
    server.page_size = 10
    yield server
    reset(server)


def loading(source, processes=0, start_step=0, **options):
    return train_batches(
        source,
        pp.parse("decode|keep('image')"),
        seed=0,
        batch_size=BATCH,
        start_step=start_step,
        pieces=[range(BATCH)],
        options={"workers": processes},
        **options,
    )


def numbers(batches, steps):
    """Returns which images these batches hold."""
    pixels = [x["image"][:, 0, 0].astype(int) for x in itertools.islice(batches, steps)]
    return [int(red + 256 * green) for batch in pixels for red, green, _ in batch]


def from_disk(tmp_path, kind, steps):
    write(tmp_path / "data", CONTENTS)
    with loading(open_for_training({"path": f"{tmp_path}/data/{PATHS[kind]}"})) as batches:
        return numbers(batches, steps)


def hurry_worker(scheme, *_):
    hurry(pytest.MonkeyPatch(), scheme, patience=0.5)
    spool._CHECK_SECONDS = 0  # Or a quick epoch would need nothing from the bucket.


@pytest.mark.parametrize("kind", PATHS)
def test_faults_change_no_batch(bucket, tmp_path, kind):
    unreliable(bucket)
    source, tally = open_for_training({"path": f"{bucket.root}/{PATHS[kind]}"}), Tally(COUNT, 1)
    with loading(source, tally=tally) as batches:
        assert numbers(batches, 3) == from_disk(tmp_path, kind, 3)
    assert not tally.skipped


@pytest.mark.parametrize(
    ("server", "kind"), [*(("gs", kind) for kind in PATHS), ("s3", "shards")], indirect=["server"]
)
def test_a_long_outage_stops_and_a_resume_goes_on(bucket, tmp_path, monkeypatch, kind):
    path, tally, got = f"{bucket.root}/{PATHS[kind]}", Tally(COUNT, 1), []
    monkeypatch.setattr(outages, "_PATIENCE_SECONDS", 0.05)
    monkeypatch.setattr(spool, "_CHECK_SECONDS", 0)
    with loading(open_for_training({"path": path}), tally=tally) as batches:
        got += numbers(batches, 1)
        bucket.before = lambda method, name: 500
        with pytest.raises(RunFailed, match=OUTAGE):
            got.extend(number for _ in range(999) for number in numbers(batches, 1))
    in_turn(bucket)
    with loading(open_for_training({"path": path}), start_step=len(got) // BATCH) as batches:
        got += numbers(batches, 1)
    assert (got, tally.skipped) == (from_disk(tmp_path, kind, len(got) // BATCH), 0)


@pytest.mark.parametrize("copied", [True, False], ids=["after its copy", "before"])
def test_a_replaced_shard_stops_the_run(bucket, monkeypatch, copied):
    monkeypatch.setattr(spool, "_CHECK_SECONDS", 0)
    source = open_for_training({"path": f"{bucket.root}/s/*.tar", "num_examples": COUNT})
    if copied:
        source[COUNT // 2]
    bucket.put("s/2.tar", shard(range(100, 108)))
    changed = pytest.raises(UserError, match=r"s/2\.tar changed while it was in use")
    with changed, loading(source) as batches:
        numbers(batches, COUNT // BATCH)


@pytest.mark.slow
@pytest.mark.parametrize(("server", "processes"), [("gs", 0), ("s3", 2)], indirect=["server"])
def test_shards_are_fetched_once_an_epoch_until_an_outage(bucket, monkeypatch, processes):
    monkeypatch.setattr(spool, "ROOM", 0)  # It then holds only the shards in use.
    monkeypatch.setattr(outages, "_PATIENCE_SECONDS", 0.5)
    monkeypatch.setattr(
        workers, "_prepare_worker", functools.partial(hurry_worker, bucket.root[:2])
    )
    shards = {f"many/{i:03}.tar": shard(range(8 * i, 8 * i + 8)) for i in range(128)}
    fill(bucket, shards)
    bucket.page_size = 50
    data = {"path": f"{bucket.root}/many/{{000..127}}.tar", "num_examples": 1024}
    with loading(open_for_training(data), processes) as batches:
        assert sorted(numbers(batches, 1024 // BATCH)) == list(range(1024))
        assert 1 <= bucket.sent / sum(map(len, shards.values())) <= 1.2
        bucket.before = lambda method, name: 500
        with pytest.raises(RunFailed, match=OUTAGE):
            numbers(batches, 1024 // BATCH)


def test_a_sample_of_a_table_takes_one_request(bucket):
    source = open_for_training({"path": f"{bucket.root}/t.csv"})
    bucket.requests, bucket.sent = [], 0
    assert [source[i]["image"] for i in range(8)] == list(map(image, range(8)))
    assert bucket.requests == [f"f/{i}.png" for i in range(8)]
    assert bucket.sent == sum(len(image(i)) for i in range(8))
