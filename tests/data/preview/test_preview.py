import json
import subprocess
import sys

import numpy as np
import pytest
from image_files import flat, png_that_claims, truncated
from PIL import Image

from jaxmem import preview
from jaxmem.data.preview import contact_sheet, survey
from jaxmem.data.source import as_source
from jaxmem.errors import UserError

ODD = '<b>é</b> {0} %s "$(x)" \x1b[2J'


@pytest.fixture
def folder(tmp_path):
    files = {
        "a.jpg": (flat((200, 30, 90), (6, 4)), ODD),
        "b.WEBP": (flat((0, 0, 0), (3, 9), "WEBP"), "007"),
        "c.jpg": (truncated(), "cut"),
        "d.png": (png_that_claims(9000, 9000), "huge"),
        "e.png": (b"", "empty"),
    }
    (data := tmp_path / "data").mkdir()
    for name, (image, caption) in files.items():
        (data / name).write_bytes(image)
        (data / name).with_suffix(".txt").write_text(caption, encoding="utf-8")
    return data


def test_the_counts_name_what_is_skipped_and_why(folder, capsys):
    assert preview.main([str(folder)]) == 0
    out = capsys.readouterr().out
    assert out.startswith("5 records: 2 usable, 3 skipped\n")
    for text in ("c.jpg: damaged image", "d.png: image above 80,000,000 pixels", "e.png: empty"):
        assert text in out


def test_the_list_is_only_json(folder, capsys):
    preview.main([str(folder), "--list"])
    out, err = capsys.readouterr()
    assert [json.loads(line) for line in out.splitlines()] == [
        {"caption": ODD, "width": 6, "height": 4, "mean_rgb": [200, 30, 90]},
        {"caption": "007", "width": 3, "height": 9, "mean_rgb": [0, 0, 0]},
    ]
    assert "3 skipped" in err


def test_the_sheet_shows_images_above_their_captions(folder, tmp_path):
    preview.main([str(folder), "--sheet", str(tmp_path / "sheet.png")])
    with Image.open(tmp_path / "sheet.png") as file:
        sheet = np.asarray(file)
    first, _ = np.array_split(sheet, 2, axis=1)
    rows, _ = np.nonzero((first == (200, 30, 90)).all(-1))
    assert len(rows) > 10_000
    assert first[rows.max() + 1 :].min() < 100


def test_the_sheet_samples_all_of_the_data():
    source = [{"image": flat((i, 0, 0), (1, 1)), "caption": str(i)} for i in range(250)]
    samples = survey.survey(as_source(source), None, sample=True).samples
    numbers = [int(caption) for _, caption in samples]
    assert numbers == [image.getpixel((0, 0))[0] for image, _ in samples]
    assert len(set(numbers)) == contact_sheet.CELLS
    assert 90 < np.mean(numbers) < 160


@pytest.mark.parametrize(
    ("sheet", "message"), [("pairs.csv", "must end in .png"), ("none/a.png", "does not exist")]
)
def test_a_bad_sheet_is_refused_before_the_scan(sheet, message, tmp_path):
    with pytest.raises(UserError, match=message):
        preview.main([str(tmp_path / "missing"), "--sheet", str(tmp_path / sheet)])


def test_data_with_nothing_usable_is_an_error(folder):
    for name in ("a.jpg", "b.WEBP"):
        (folder / name).write_bytes(b"text")
    with pytest.raises(UserError, match="No example"):
        preview.main([str(folder)])


def test_it_imports_nothing_heavy(folder):
    code = (
        f"import sys; from jaxmem import preview; preview.main([{str(folder)!r}]);"
        "assert not {'jax', 'grain', 'tensorflow_datasets'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)
