import io
import os
import pickle
import struct
import sys
import zlib
from unittest import mock

import numpy as np
import pillow_heif
import pytest
import tifffile
from image_files import encode, flat, noise, png_that_claims, truncated
from PIL import Image, ImageFile, ImageOps, PngImagePlugin

from jaxmem.data import pp
from jaxmem.data.pixels import image_formats
from jaxmem.data.pixels.images import SUFFIXES, BadImageError, decode
from jaxmem.errors import UserError
from jaxmem.weights.saved_pp import inference_pp

FORMATS = ["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "JPEG2000"]
WHITE = (255, 255, 255)


def palette(mode="P"):
    image = Image.new(mode, (4, 4), 1 if mode == "P" else (1, 128))
    image.putpalette([0, 0, 0, 200, 30, 90])
    return image


def solid(mode, value, format="PNG", **options):
    return encode(Image.new(mode, (4, 4), value), format, **options)


KINDS = {
    **{format: (flat((200, 30, 90), format=format), (200, 30, 90)) for format in FORMATS},
    "half-clear palette": (encode(palette(), transparency=b"\xff\x80"), (227, 142, 172)),
    "palette with alpha": (encode(palette("PA"), "TIFF"), (227, 142, 172)),
    "clear GIF": (encode(palette(), "GIF", transparency=1, optimize=False), WHITE),
    "clear WebP": (solid("RGBA", (9, 9, 9, 0), "WEBP"), WHITE),
    "keyed RGB": (solid("RGB", (1, 2, 3), transparency=(1, 2, 3)), WHITE),
    "keyed grey": (solid("L", 7, transparency=7), WHITE),
    "keyed 16 bit": (solid("I;16", 300, transparency=300), WHITE),
    "grey JPEG": (solid("L", 77, "JPEG"), 77),
    "progressive JPEG": (solid("RGB", (200, 30, 90), "JPEG", progressive=True), (200, 30, 90)),
    "big-endian 16 bit": (encode(Image.fromarray(np.full((4, 4), 25_700, ">u2")), "TIFF"), 100),
    "float": (solid("F", 0.4, "TIFF"), 102),
    "CMYK TIFF": (solid("CMYK", (0, 255, 0, 0), "TIFF"), (255, 0, 255)),
    "damaged profile": (solid("CMYK", (0, 0, 255, 0), "JPEG", icc_profile=b"x"), (255, 255, 0)),
    "damaged EXIF": (solid("L", 77, exif=b"Exif\0\0nonsense"), 77),
    "animation": (solid("L", 77, save_all=True, append_images=[Image.new("L", (4, 4))]), 77),
}


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_has_the_colour_that_a_viewer_shows(kind):
    data, colour = KINDS[kind]
    image = decode(data)
    assert image.dtype == np.uint8
    np.testing.assert_allclose(image, np.broadcast_to(colour, (4, 4, 3)), atol=3)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_exif_orientation_is_undone(orientation, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(noise(6, 10)).save(file := tmp_path / "photo.jpg", exif=exif)
    with Image.open(file) as image:
        np.testing.assert_array_equal(decode(file.read_bytes()), ImageOps.exif_transpose(image))


@pytest.mark.parametrize("format", FORMATS)
def test_half_a_file_is_refused(format):
    with pytest.raises(BadImageError):
        decode(truncated(format))


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"", "empty image"),
        (b"<html>404</html>", "not an image"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 4 4\n", "not an image"),
    ],
)
def test_other_files_are_refused(data, reason):
    with pytest.raises(BadImageError, match=reason) as caught:
        decode(data)
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


@pytest.mark.parametrize("size", [(10_000, 8_001), (20_990, 29_700)])
def test_a_large_image_is_refused_before_it_is_decoded(size):
    data = png_that_claims(*size)
    with (
        mock.patch.object(ImageFile.ImageFile, "load", side_effect=AssertionError("decoded")),
        pytest.raises(BadImageError, match="above 80,000,000 pixels"),
    ):
        decode(data)


@pytest.mark.parametrize(
    "ending", ["jp2", "qoi", "tga", "pcx", "sgi", "dds", "dib", "ico", "mpo", "heic", "avif"]
)
def test_the_rarer_formats_are_read(ending, tmp_path):
    image, file = Image.new("RGB", (16, 16), (200, 30, 90)), tmp_path / f"a.{ending}"
    (pillow_heif.from_pillow(image) if ending == "heic" else image).save(file)
    assert ending in SUFFIXES
    np.testing.assert_allclose(decode(file.read_bytes()), np.asarray(image), atol=4)


def test_heic_without_its_package_names_the_extra(monkeypatch):
    pillow_heif.from_pillow(Image.new("RGB", (16, 16))).save(file := io.BytesIO())
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    image_formats._heif.cache_clear()
    with pytest.raises(BadImageError) as caught:
        decode(file.getvalue())
    assert "pip install pillow-heif" in caught.value.reason


def test_much_text_in_a_png_is_no_damage_up_to_a_bound():
    def png(mebibytes):
        text = PngImagePlugin.PngInfo()
        text.add(b"zTXt", b"workflow\0\0" + zlib.compress(b"x" * mebibytes * 2**20, 1))
        return solid("L", 77, pnginfo=text, icc_profile=bytes(2**21))

    assert (decode(png(3)) == 77).all()
    with pytest.raises(BadImageError, match="more than 64 MiB of text"):
        decode(png(65))


RAMP = np.linspace(0, 1, 256).reshape(16, 16)


def tiff(pixels, **options):
    tifffile.imwrite(file := io.BytesIO(), pixels, **options)
    return file.getvalue()


def deep_png(pixels):
    """Pillow cannot write 16-bit channels."""
    height, width, channels = pixels.shape
    header = struct.pack(">II5B", width, height, 16, {2: 4, 3: 2, 4: 6}[channels], 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.tobytes() for row in pixels.astype(">u2")))
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
        for chunk in (b"IHDR" + header, b"IDAT" + rows, b"IEND")
    )


@pytest.fixture
def unwarned(monkeypatch):
    monkeypatch.setitem(os.environ, "_JAXMEM_WARNED_RANGE", "")


@pytest.mark.parametrize(
    "options", [{}, dict(byteorder=">"), dict(byteorder=">", compression="zlib")], ids=str
)
@pytest.mark.parametrize(
    ("dtype", "black", "white"),
    [
        *(("uint16", 0, 2**bits - 1) for bits in (8, 10, 12, 14, 16)),
        ("int8", -128, 127),
        ("int16", -1024, 3071),
        ("int16", 0, 4095),
        ("int32", -(2**31), 2**31 - 1),
        ("int32", 10**6, 10**6 + 255),
        *(("float32", 0, white) for white in (1e-4, 1, 3, 255, 1800)),
        ("float32", -1, 1),
        ("float32", -90, -20),
    ],
)
def test_a_ramp_of_any_range_runs_from_black_to_white(dtype, black, white, options):
    data = tiff((black + RAMP * (white - black)).astype(dtype), **options)
    np.testing.assert_allclose(decode(data)[..., 0], 255 * RAMP, atol=1.01)


def test_what_a_tiff_says_of_its_samples_is_heeded():
    unsigned = tiff((RAMP * (2**32 - 1)).astype(np.uint32))
    inverted = tiff(((1 - RAMP) * 65535).astype(np.uint16), photometric="miniswhite")
    for data in unsigned, inverted:
        np.testing.assert_allclose(decode(data)[..., 0], 255 * RAMP, atol=1.01)


@pytest.mark.parametrize("white", [1023, 4095, 65535])
def test_deep_colours_keep_their_low_bits(white):
    share = np.dstack([RAMP, RAMP.T, 1 - RAMP])
    deep, opaque = (share * white).round().astype(np.uint16), np.full((16, 16), 65535)
    files = [deep_png(deep), deep_png(np.dstack([deep, opaque]))]
    files += [tiff(deep, byteorder=x, compression=y) for x in "<>" for y in (None, "zlib")]
    for data in [*files, b"P6 16 16 65535\n" + deep.astype(">u2").tobytes()]:
        np.testing.assert_allclose(decode(data), 255 * share, atol=1.01)
        np.testing.assert_allclose(decode(data, (0, 2 * white)), 127.5 * share, atol=1.01)
    grey = decode(deep_png(np.dstack([deep[..., 0], opaque])))
    np.testing.assert_allclose(grey, 255 * np.dstack([RAMP] * 3), atol=1.01)


def test_planes_that_pillow_would_misread_are_refused():
    planes = tiff(np.ones((3, 8, 8), np.uint16), photometric="rgb", planarconfig="separate")
    with pytest.raises(BadImageError, match="save it interleaved"):
        decode(planes)


@pytest.mark.parametrize("mark", [-9999, -3.4e38, 1e9, np.nan, np.inf])
def test_marks_for_missing_data_do_not_set_the_range(mark):
    heights = (300 + 500 * RAMP).astype(np.float32)
    marked = np.vstack([heights, np.full((4, 16), mark, np.float32)])
    np.testing.assert_allclose(decode(tiff(marked))[:16, :, 0], 255 * RAMP, atol=2)


def test_a_guess_is_told_once_and_a_given_range_needs_none(unwarned, caplog):
    def grey(spec, pixels):
        example = {"image": tiff(pixels)}
        return pp.parse(spec).host(example, np.random.default_rng(0))["image"].max()

    dim = np.full((4, 4), 1000, np.uint16)
    crop = "decode_jpeg_and_inception_crop(4,in_range=(0,4095))"
    saved = inference_pp(dict(evals={}, input=dict(pp=crop)))
    assert [grey(x, dim) for x in ("decode(in_range=(0,4095))", crop, saved)] == [62] * 3
    assert grey("decode(in_range=[-1000,1500])", dim) == 204
    assert (grey("decode", 40 * dim), grey("decode", np.float32(dim / 2500))) == (156, 102)
    assert not caplog.messages
    assert (grey("decode", dim), grey("decode", np.float32(dim))) == (250, 128)
    [message] = caplog.messages
    assert "0 to 1023" in message
    assert "in_range" in message


@pytest.mark.parametrize("in_range", ["4095", "(1,1)", "(0,1,2)", "('a','b')", "(0,1e999)"])
def test_a_bad_range_is_refused(in_range):
    with pytest.raises(UserError, match=r"in_range is \(black, white\)"):
        pp.parse(f"decode(in_range={in_range})")
