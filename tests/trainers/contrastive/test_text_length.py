"""A `max_len` other than the pretrained model's."""

import numpy as np
import pytest
from jaxmem.trainers.contrastive import text_length

NAME = "txt/pos_embedding"
COSINE = dict(decay_type="cosine")


def fitted(table, max_len, pools_last, frozen=False):
    arrays = {NAME: table[None]}
    text_length.fit(arrays, max_len, len(table), pools_last, frozen)
    return arrays[NAME][0]


def test_clips_positions_are_long_clips(caplog):
    old = np.random.default_rng(0).normal(size=(77, 3))
    expected = list(old[:20])
    for i in range(20, 76):
        expected += [((4 - j) * old[i] + j * old[i + 1]) / 4 for j in range(4)]
    expected += [old[-1] + j * (old[-1] - old[-2]) / 4 for j in range(4)]
    np.testing.assert_allclose(fitted(old, 248, pools_last=False), expected, atol=1e-6)
    assert "retrained" not in caplog.text


@pytest.mark.parametrize("max_len", [16, 64, 256])
@pytest.mark.parametrize("frozen", [False, True])
def test_siglip_keeps_its_pooled_position_and_must_be_retrained(max_len, frozen, caplog):
    old = np.random.default_rng(0).normal(size=(64, 3)).astype("f4")
    new = fitted(old, max_len, pools_last=True, frozen=frozen)
    np.testing.assert_array_equal(new[[*range(15), max_len - 1]], old[[*range(15), 63]])
    assert ("must be retrained" in caplog.text) == (max_len != 64)
    assert ("FREEZES" in caplog.text) == (frozen and max_len != 64)


def test_an_export_with_spare_positions_keeps_the_one_that_it_pooled():
    arrays = {NAME: np.arange(64.0).reshape(1, 64, 1)}
    text_length.fit(arrays, max_len=12, trained=8, pools_last=True, frozen=False)
    assert arrays[NAME].ravel().tolist() == [*range(11), 7]


@pytest.mark.parametrize(
    ("schedule", "frozen"),
    [
        (COSINE, False),
        ([("img/.*", None), (".*", COSINE)], False),
        ([("txt/.*", None), (".*", COSINE)], True),
        ([("txt/.*/encoderblock_1/.*", COSINE), (".*", None)], False),
    ],
)
def test_whether_the_tower_is_frozen(schedule, frozen):
    names = [NAME, "txt/Encoder_0/encoderblock/LayerNorm_0/scale"]
    assert text_length.is_frozen(schedule, names, depth=2) == frozen
