"""Workdirs that commit 80c5604 wrote, one for each method. They are never to be written again.

Each was trained for four steps on one device, with the arguments in its `command.json` and in a
folder that `write_data` had filled. Its last checkpoint was then removed, so `metrics.jsonl` holds
what a resume must give.
"""

import io
import json
import shutil
import tarfile

import numpy as np
import pytest
from PIL import Image
from support import ROOT, read_metrics

from jaxmem import train

WORKDIRS = ROOT / "tests" / "workdirs" / "80c5604"
METHODS = ["contrastive", "classify", "ijepa", "distill", "segment"]
WORDS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]


def picture(number):
    pixels = np.arange(8 * 24 * 3).reshape(8, 24, 3) * (2 * number + 3) % 251
    Image.fromarray(pixels.astype(np.uint8)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def write_data(folder):
    """Writes a table, a folder of classes and uneven shards. The release ignored `split`."""
    rows = ["image,caption,split"]
    for number in range(40):
        name = f"classes/{WORDS[number % 3]}/{number}.png"
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(picture(number))
        caption = f"{WORDS[number // 10]} {WORDS[number % 10]}"
        rows.append(f"{name},{caption},{'train' if number % 4 else 'test'}")
    (folder / "pairs.csv").write_text("\n".join(rows))
    (folder / "shards").mkdir()
    for shard, numbers in enumerate([range(7), range(7, 25), range(25, 40)]):
        with tarfile.open(folder / "shards" / f"{shard}.tar", "w") as tar:
            for number in numbers:
                for suffix, content in ("png", picture(number)), ("txt", b"a caption"):
                    member = tarfile.TarInfo(f"{number}.{suffix}")
                    member.size = len(content)
                    tar.addfile(member, io.BytesIO(content))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "repeats_command"), [*((x, True) for x in METHODS), ("contrastive", False)]
)
def test_it_resumes_to_the_same_losses(method, repeats_command, tmp_path, monkeypatch, caplog):
    write_data(tmp_path)
    monkeypatch.chdir(tmp_path)
    folder = shutil.copytree(WORKDIRS / method, tmp_path / "run")
    command = json.loads((folder / "command.json").read_text()) if repeats_command else []
    lines = (folder / "metrics.jsonl").read_text().splitlines(keepends=True)
    (folder / "metrics.jsonl").write_text("".join(lines[:2]))

    assert train.main([*command, "--workdir=run", "--fake_devices=1"]) == 0
    assert "another order" not in caplog.text
    resumed, released = read_metrics(folder)[2:], read_metrics(WORKDIRS / method)[2:]
    assert [line["step"] for line in resumed] == [3, 4]
    for found, expected in zip(resumed, released, strict=True):
        names = {"training_loss", "l2_grads", "learning_rate", "held/loss"} & expected.keys()
        for name in names:
            assert found[name] == pytest.approx(expected[name], rel=1e-4), name
