"""Hard negatives, against the dense float64 losses."""

import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P
from loss_reference import dense, embeddings
from support import make_mesh, only_in_full, relative_error

from jaxmem.losses import sigmoid_loss, softmax_loss
from jaxmem.trainer import AXIS


def check(kind, devices, n, count, *, masked=False, with_ids=False, **options):
    rng = np.random.default_rng(count)
    x, y = embeddings(devices * n, 8)
    negatives, _ = embeddings(devices * count, 8, seed=1)
    mask = rng.random(len(negatives)) < (0.6 if masked else 2)
    negatives[~mask] = np.nan  # As when a row of zeros is normalised.
    ids, negative_ids, more = (), None, {"negative_mask": mask} if masked else {}
    if with_ids:
        ids = rng.integers(4, size=len(x)), rng.integers(2, size=(len(x), 2))
        captions = rng.integers(4, size=len(negatives))
        more |= dict(ids=ids, negative_ids=(captions, None))
        negative_ids = captions[mask], None

    def local(x, y, negatives, t, b, more):
        loss, scalars = (sigmoid_loss, (t, b)) if kind == "sigmoid" else (softmax_loss, (t,))
        shared = dict(axis_name=AXIS, with_stats=True, **more, **options)
        return loss(x, y, *scalars, negatives=negatives, **shared)

    specs = P(AXIS), P(AXIS), P(AXIS), P(), P(), P(AXIS)
    mapped = jax.shard_map(local, mesh=make_mesh(devices), in_specs=specs, out_specs=P())
    differentiated = jax.jit(jax.value_and_grad(mapped, (0, 1, 2, 3, 4), has_aux=True))
    result = differentiated(x, y, negatives, 7.0, -3.0, more)
    (loss, stats), (dx, dy, d_negatives, dt, db) = jax.device_get(result)

    texts = np.concatenate([y, negatives[mask]])
    expected_loss, expected, expected_stats = dense(kind, x, texts, 7.0, -3.0, ids, negative_ids)
    assert relative_error(loss, expected_loss) < 1e-4
    assert not d_negatives[~mask].any()
    gradients = dx, np.concatenate([dy, d_negatives[mask]]), dt, db
    for actual, wanted in zip(gradients, expected, strict=True):
        assert relative_error(actual, wanted, 1e-12) < 1e-4
    wanted = {name: x for name, x in expected_stats.items() if x is not None}
    assert stats == pytest.approx(wanted, abs=1e-4)


@pytest.mark.parametrize("backward", ["fused", only_in_full("autodiff")])
@pytest.mark.parametrize("collective", ["ppermute", "psum", only_in_full("all_gather")])
@pytest.mark.parametrize("kind", ["sigmoid", "softmax"])
def test_uneven_counts_with_duplicates(kind, collective, backward):
    options = dict(collective=collective, backward=backward, tile=4)
    check(kind, 4, 3, 8, masked=True, with_ids=True, **options)


@pytest.mark.parametrize(
    ("kind", "devices", "n", "count", "options"),
    [
        ("softmax", 1, 5, 2, dict(backward="autodiff")),
        ("sigmoid", 1, 4, 0, {}),
        only_in_full("sigmoid", 3, 7, 1, dict(tile=3)),
        only_in_full("softmax", 3, 7, 2, dict(tile=3, masked=True)),
        only_in_full("softmax", 8, 1, 5, dict(with_ids=True)),
    ],
)
def test_any_count(kind, devices, n, count, options):
    check(kind, devices, n, count, **options)
