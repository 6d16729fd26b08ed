import jax
import numpy as np
import pytest
from image_files import encode, noise
from PIL import Image

from jaxmem.data import pp, register_op
from jaxmem.data.pixels.images import BadImageError
from jaxmem.data.pp import randaug
from jaxmem.errors import UserError

PLACES = np.stack(np.mgrid[:60, :80], axis=-1)
"""An image in which each pixel holds its own row and column."""


def run(spec, seed=0, **example):
    return pp.parse(spec).host(example, np.random.default_rng(seed))


def image_after(spec, image, seed=0):
    return run(spec, seed, image=image)["image"]


@pytest.mark.parametrize("size", [(7, 9), (40, 31)])
def test_antialiased_bicubic_is_pillows(size):
    expected = Image.fromarray(noise(20, 30)).resize(size[::-1], Image.Resampling.BICUBIC)
    actual = image_after(f"resize({size}, 'bicubic', True)", noise(20, 30))
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("size", [(4, 3), (9, 23)])
def test_plain_bicubic_matches_jax_and_does_not_wrap(size):
    pixels, spec = noise(6, 10) // 128 * 255, f"resize({size}, 'bicubic')"
    expected = np.asarray(jax.image.resize(pixels.astype(np.float32), (*size, 3), "bicubic", False))
    np.testing.assert_allclose(image_after(spec, pixels.astype(np.float32)), expected, atol=1e-2)
    np.testing.assert_allclose(image_after(spec, pixels), expected.clip(0, 255), atol=1)


@pytest.mark.parametrize(("height", "width"), [(4, 3), (9, 23)])
def test_area_resize_averages_what_a_pixel_covers(height, width):
    pixels = noise(6, 10).astype(np.float32)
    fine = pixels.repeat(height, 0).repeat(width, 1).reshape(height, 6, width, 10, 3)
    actual = image_after(f"resize(({height}, {width}), 'area')", pixels)
    np.testing.assert_allclose(actual, fine.mean((1, 3)), atol=1e-2)
    white = np.full((6, 10, 3), 255, np.uint8)
    assert image_after(f"resize(({height}, {width}), 'area')", white).min() == 255


@pytest.mark.parametrize(
    ("spec", "shape"),
    [
        ("resize_small(8)", (8, 11)),
        ("resize_small(8, 'bicubic', True)", (8, 10)),
        ("resize_long(8)", (6, 8)),
        ("central_crop", (60, 60)),
        ("inception_crop((5, 7))", (5, 7)),
    ],
)
def test_shapes(spec, shape):
    assert image_after(spec, noise(60, 80)).shape == (*shape, 3)


@pytest.mark.oracle
@pytest.mark.parametrize("shape", [(37, 50), (61, 33), (9, 14)])
def test_resize_small_and_central_crop_match_clips_processor(shape):
    from transformers import CLIPImageProcessor

    processor = CLIPImageProcessor(size={"shortest_edge": 16}, crop_size=16)
    expected = processor(Image.fromarray(noise(*shape)), return_tensors="np")["pixel_values"][0]
    pipeline = pp.parse("resize_small(16, 'bicubic', True)|central_crop(16)|clip_value_range")
    example = pipeline.device(pipeline.host({"image": noise(*shape)}, np.random.default_rng(0)))
    np.testing.assert_allclose(example["image"], expected.transpose(1, 2, 0), atol=1e-5)


def test_a_sliver_is_not_blown_up():
    with pytest.raises(BadImageError, match="pixels"):
        image_after("resize_small(224)", noise(1, 5000))


def test_central_crop_takes_the_middle():
    np.testing.assert_array_equal(
        image_after("central_crop((9, 20))", PLACES), PLACES[25:34, 30:50]
    )


def test_random_crop_reaches_every_place():
    corners = {tuple(image_after("random_crop((59, 78))", PLACES, s)[0, 0]) for s in range(60)}
    assert corners == {(top, left) for top in range(2) for left in range(3)}


def test_inception_crop_keeps_to_its_areas_and_aspects():
    crops = [image_after("inception_crop(area_min=20, area_max=50)", PLACES, s) for s in range(200)]
    for crop in crops:
        (top, left), (height, width) = crop[0, 0], crop.shape[:2]
        np.testing.assert_array_equal(crop, PLACES[top : top + height, left : left + width])
    heights, widths = np.array([crop.shape[:2] for crop in crops]).T
    for values, ends in ((heights * widths / 4800, (0.2, 0.5)), (widths / heights, (3 / 4, 4 / 3))):
        np.testing.assert_allclose((values.min(), values.max()), ends, rtol=0.05)
    assert len({tuple(crop[0, 0]) for crop in crops}) > 100


def test_inception_crop_falls_back_to_the_middle():
    crop = image_after("inception_crop(area_min=90)", PLACES[:6])
    np.testing.assert_array_equal(crop, PLACES[:6, 36:44])


def test_decoding_with_the_crop_equals_the_two_ops():
    data = encode(Image.fromarray(noise(30, 40)), "JPEG")
    np.testing.assert_array_equal(
        image_after("decode_jpeg_and_inception_crop(8)", data),
        image_after("decode|inception_crop(8)", data),
    )


@pytest.mark.parametrize("index", range(len(randaug.DISTORTIONS)))
def test_each_distortion_changes_a_copy(index):
    pixels = 40 + noise(64, 64) // 2
    image = Image.fromarray(pixels)
    distorted = np.asarray(randaug.DISTORTIONS[index](image, 0.3, np.random.default_rng(0)))
    assert distorted.shape == pixels.shape
    assert not np.array_equal(distorted, pixels)
    np.testing.assert_array_equal(image, pixels)


def test_randaug_depends_only_on_the_generator():
    results = [image_after("randaug(2, 2)", noise(32, 32), s // 2).tobytes() for s in range(40)]
    assert results[::2] == results[1::2]
    assert len(set(results)) > 10


def test_choice():
    assert {run("choice", s, caption=["a", "b"])["caption"] for s in range(20)} == {"a", "b"}
    assert run("choice", caption="whole text")["caption"] == "whole text"
    assert sorted(run("choice(3, True, key='x')", x=np.array([4, 5]))["x"]) == [4, 5]


@pytest.mark.parametrize(
    ("spec", "before", "after"),
    [
        ("drop('a')", {"a": 1, "b": 2}, {"b": 2}),
        ("setdefault('a', 0)|setdefault('b', 0)", {"a": 1}, {"a": 1, "b": 0}),
        ("flatten", {"a": {"b": {"c": 1}}, "d": 2}, {"a/b/c": 1, "d": 2}),
        ("onehot(3, 'a', 'b')", {"a": 1}, {"a": 1, "b": [0, 1, 0]}),
        ("onehot(3)", {"labels": [0, 2]}, {"labels": [1, 0, 1]}),
        ("onehot(2, multi=False)", {"labels": [1, 0]}, {"labels": [[0, 1], [1, 0]]}),
        ("reshape((2, 1), key='a')|squeeze_last_dim(key='a')", {"a": [[1, 2]]}, {"a": [1, 2]}),
        ("grayscale(False)", {"image": np.uint8([[[255, 0, 0]]])}, {"image": [[[76]]]}),
    ],
)
def test_small_ops(spec, before, after):
    assert {key: np.asarray(x).tolist() for key, x in run(spec, **before).items()} == after


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("central_crop(70)", r"resize_small\(70\)"),
        ("value_range|randaug", "before value_range"),
        ("inception_crop(8, area_min=0)", "percentages"),
        ("resize_small((8, 8))", "positive integer"),
        ("decode(1)", "grayscale"),
        ("choice(2)", "needs 2 items"),
        ("onehot(3)", "from 0 to 2"),
    ],
)
def test_mistakes(spec, message):
    with pytest.raises(UserError, match=message):
        run(spec, image=noise(60, 80), caption="a", labels=3)


@pytest.mark.parametrize(
    "spec",
    [
        "resize(open(FILE, 'w'))",
        "open(FILE, 'w').close()",
        "keep(f'{open(FILE, chr(119))}')",
        "keep(*[open(FILE, 'w')])",
        "resize(**{'size': open(FILE, 'w')})",
        "decode; open(FILE, 'w')",
        "decode\0",
        "resize(" + "-" * 5000 + "1)",
    ],
    ids=range(8),
)
def test_a_string_is_never_evaluated(spec, tmp_path):
    with pytest.raises(UserError, match="Cannot read"):
        pp.parse(spec.replace("FILE", f'"{tmp_path}/made"'))
    assert not (tmp_path / "made").exists()


def test_ones_own_op_can_scale_on_the_device():
    register_op("halve_for_test", inkey="image", scales=True)(lambda: lambda image: image / 2)
    pipeline = pp.parse("halve_for_test|drop('caption')")
    example = pipeline.host({"image": np.uint8(8)}, np.random.default_rng(0))
    assert (example, pipeline.device(example)) == ({"image": 8}, {"image": 4})
