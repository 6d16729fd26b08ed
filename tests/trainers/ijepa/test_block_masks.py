import numpy as np
import pytest
from jaxmem.trainers.ijepa.block_masks import BlockMasks, Caps

from jaxmem.errors import UserError

PUBLISHED = BlockMasks((16, 16))
GROUP = np.arange(128)


def steps(masks, count):
    return [masks.sample(0, step, GROUP) for step in range(count)]


@pytest.mark.slow
@pytest.mark.parametrize(("scale", "context"), [((0.85, 1.0), 68.6), ((0.7, 0.8), 45.7)])
def test_lengths_are_the_originals(scale, context):
    drawn = steps(BlockMasks((16, 16), enc_mask_scale=scale), 2000)
    assert np.mean([(x["context"][0] >= 0).sum() for x in drawn]) == pytest.approx(context, abs=1)
    assert np.mean([(x["targets"][0, 0] >= 0).sum() for x in drawn]) == pytest.approx(44.2, abs=0.5)
    assert not any(x["overflow"].any() for x in drawn)


def test_caps_of_the_published_masks():
    assert PUBLISHED.caps.target == 54
    assert 100 <= PUBLISHED.caps.context <= 108
    assert 136 < PUBLISHED.caps.packed <= 144  # 136 comes about once in 3,000 groups.


@pytest.mark.parametrize(
    "masks", [PUBLISHED, BlockMasks((7, 9), min_keep=4, num_pred_masks=6, group_size=1)]
)
def test_targets_are_rectangles_apart_from_the_context(masks):
    for drawn in steps(masks, 3):
        for context, targets in zip(drawn["context"], drawn["targets"], strict=True):
            context = context[context >= 0]
            assert len(context) > masks.min_keep
            assert (np.diff(context) > 0).all()
            assert not np.isin(context, targets).any()
            for block in targets:
                rows, columns = np.divmod(block[block >= 0], masks.grid[1])
                assert len(set(block) - {-1}) == (np.ptp(rows) + 1) * (np.ptp(columns) + 1)
                assert len(context) + len(rows) <= masks.caps.packed


@pytest.mark.parametrize(("reach_edges", "last"), [(False, 14), (True, 15)])
def test_only_an_option_reaches_the_last_row_and_column(reach_edges, last):
    drawn = BlockMasks((16, 16), reach_edges=reach_edges).sample(0, 0, GROUP)
    patches = np.concatenate([drawn["context"].ravel(), drawn["targets"].ravel()])
    assert [x.max() for x in np.divmod(patches[patches >= 0], 16)] == [last, last]


def test_a_hosts_rows_are_those_of_the_global_batch():
    whole, part = (PUBLISHED.sample(3, 7, np.arange(*ends)) for ends in ((0, 300), (100, 200)))
    for name, x in whole.items():
        np.testing.assert_array_equal(part[name], x[100:200])
    assert (whole["targets"][0] != whole["targets"][128]).any()
    assert (whole["targets"][0] != PUBLISHED.sample(4, 7, GROUP)["targets"][0]).any()


def test_overflow_is_cut_and_flagged():
    tight = BlockMasks((16, 16))
    tight.__dict__["caps"] = Caps(20, 54, 144)
    cut, whole = (masks.sample(0, 0, GROUP) for masks in (tight, PUBLISHED))
    np.testing.assert_array_equal(cut["context"], whole["context"][:, :20])
    assert cut["overflow"].all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(grid=(7, 7)), "targets of 6 patches. Lower mask.min_keep"),
        (dict(pred_mask_scale=(0.9, 1.0)), "leaves at most"),
        (dict(enc_mask_scale=(0.01, 0.02)), "leaves at most"),
        (dict(num_pred_masks=10, pred_mask_scale=(0.4, 0.5), min_keep=40), "rarely leave"),
        (dict(aspect_ratio=(1.5, 0.75)), "mask.aspect_ratio must be"),
        (dict(enc_mask_scale=(0.5,)), "mask.enc_mask_scale must be"),
    ],
)
def test_masks_that_cannot_be_met_are_refused(options, message):
    with pytest.raises(UserError, match=message):
        BlockMasks(**dict(grid=(16, 16)) | options).sample(0, 0, GROUP)
