"""The encodings of tables and caption files."""

import io
import json
import logging
import tarfile

import pytest
from image_files import flat
from source_files import pairs_at, write

from jaxmem import preview
from jaxmem.errors import UserError

UNICODE = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
WESTERN = ["a black cat", "un café", "ÄÖÜ x", "5 € – £4", "été à Noël", "it’s “hot”", "SÃO JOÃO"]
CZECH = "Příliš žluťoučký kůň".replace("ť", "t")  # Windows-1252 has no letter at that byte.


@pytest.fixture(params=["table", "folder", "shard"])
def saved(request, tmp_path):
    """Returns the path of one pair, whose caption is saved in an encoding."""

    def save(caption, encoding):
        folder = tmp_path / f"{len(list(tmp_path.iterdir()))}"
        members = {"a.png": b"A", "a.txt": caption.encode(encoding)}
        write(folder, members | {"t.csv": f"image,caption\na.png,{caption}".encode(encoding)})
        with tarfile.open(folder / "s.tar.gz", "w:gz") as archive:
            for name, content in members.items():
                info = tarfile.TarInfo(name)
                info.size = len(content)
                archive.addfile(info, io.BytesIO(content))
        if request.param == "folder":
            (folder / "s.tar.gz").unlink()
        return folder / dict(table="t.csv", folder="", shard="s.tar.gz")[request.param]

    return save


@pytest.fixture
def said(caplog):
    """Returns the messages on encodings so far."""
    caplog.set_level(logging.INFO, "jaxmem")
    return lambda: [text for text in caplog.messages if "input.data.encoding" in text]


@pytest.mark.parametrize("encoding", [*UNICODE, "cp1252"])
def test_usual_encodings_need_no_key(saved, encoding):
    for caption in WESTERN + ["a 猫 and a кошка 🙂"] * (encoding in UNICODE):
        assert pairs_at(saved(caption, encoding)) == [("A", caption)]


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_the_first_accent_may_come_late(tmp_path, encoding):
    rows = "image,caption\n" + f"a.png,{'x' * 3000}\n" * 100 + "a.png,é\n"
    write(tmp_path, {"a.png": "A", "t.csv": rows.encode(encoding)})
    assert pairs_at(tmp_path / "t.csv")[-1] == ("A", "é")


@pytest.mark.parametrize(
    ("caption", "encoding"), [(CZECH, "windows-1250"), ("кошка", "cp1251"), ("猫", "shift_jis")]
)
def test_the_key_names_any_other_encoding(saved, caption, encoding):
    path = saved(caption, encoding)
    assert pairs_at(path) != [("A", caption)]  # Nor may the cache keep this reading.
    assert pairs_at(path, encoding=encoding) == [("A", caption)]


@pytest.mark.parametrize(("key", "used"), [("", "cp1252"), ("cp1250", "cp1250")])
def test_every_run_says_which_encoding_it_used(saved, said, key, used):
    path = saved(CZECH, "cp1250")
    for runs in (1, 2):
        pairs_at(path, encoding=key)
        assert [f" as {used}." in text for text in said()] == [True] * runs


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_utf8_is_read_in_silence(saved, said, encoding):
    assert pairs_at(saved(CZECH, encoding)) == [("A", CZECH)]
    assert not said()


@pytest.mark.parametrize("name", ["czech", "base64", 1250])
def test_an_unknown_encoding_is_refused(name):
    with pytest.raises(UserError, match=r"data\.encoding=.* is not an encoding.*cp1250"):
        pairs_at("pairs.csv", encoding=name)


def test_a_caption_that_does_not_decode_is_skipped(tmp_path):
    write(tmp_path, {"a.png": "A", "a.txt": b"caf\xe9", "b.png": "B", "b.txt": "café"})
    assert pairs_at(tmp_path, encoding="utf-8") == ["caption is not UTF-8", ("B", "café")]


def test_preview_takes_the_encoding(tmp_path, capsys):
    rows = f"image,caption\na.png,{CZECH}\n".encode("cp1250")
    write(tmp_path, {"a.png": flat((0, 0, 0)), "t.csv": rows})
    preview.main([str(tmp_path / "t.csv"), "--list", "--encoding", "cp1250"])
    assert json.loads(capsys.readouterr().out)["caption"] == CZECH
