"""Dense float64 losses with hand-derived gradients, in NumPy and SciPy alone."""

import numpy as np
from scipy import special


def embeddings(n, width, seed=0, noise=1.0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(n, width))
    y = x + noise * rng.normal(size=(n, width))
    return [(z / np.linalg.norm(z, axis=1, keepdims=True)).astype(np.float32) for z in (x, y)]


def dense(kind, x, y, t, b, ids=(), negative_ids=None):
    """Returns the loss, its gradients for (x, y, t, b), and the statistics.

    Rows of `y` beyond those of `x` are hard negatives. Each of `ids` has a value for each example,
    and each of `negative_ids` one for each negative, or is None. Equal ones make no wrong pair.
    """
    x, y = np.asarray(x, np.float64), np.asarray(y, np.float64)
    n, cosine = len(x), x @ y.T
    eye = np.eye(n, len(y), dtype=bool)
    out = np.zeros(eye.shape, bool)
    for values, more in zip(ids, negative_ids or [None] * len(ids), strict=True):
        theirs = [*values, *([None] * (len(y) - n) if more is None else more)]
        out |= np.array([[np.array_equal(i, j) for j in theirs] for i in values]) & ~eye
    if kind == "sigmoid":
        logits, sign = np.where(out, -np.inf, t * cosine + b), np.where(eye, 1, -1)
        loss = -special.log_expit(sign * logits).sum() / n
        g = -sign * special.expit(-sign * logits) / n
    else:
        logits = np.where(out, -np.inf, t * cosine)
        by_image, by_text = special.log_softmax(logits, 1), special.log_softmax(logits[:, :n], 0)
        loss = -(np.trace(by_image) + np.trace(by_text)) / (2 * n)
        g = (np.exp(by_image) + np.pad(np.exp(by_text), [(0, 0), (0, len(y) - n)])) / (2 * n)
        g -= eye / n
    gradients = t * g @ y, t * g.T @ x, (g * cosine).sum(), g.sum() if kind == "sigmoid" else 0.0
    negative = ~eye & ~out
    stats = {
        "positive_logit": logits[eye].mean(),
        "negative_logit": logits[negative].mean() if negative.any() else None,
        "accuracy": np.mean(logits.argmax(1) == np.arange(n)),
        "ignored_pairs": out[~eye].mean() if ids and len(y) > 1 else None,
    }
    return loss, gradients, stats


def dense_distillation(x, y, t, teacher_x, teacher_y, teacher_t):
    """Returns the loss, and its gradients for (x, y, t)."""
    x, y, teacher_x, teacher_y = (np.asarray(z, np.float64) for z in (x, y, teacher_x, teacher_y))
    cosine, taught = x @ y.T, teacher_t * teacher_x @ teacher_y.T
    loss, g = 0, 0
    for axis in 0, 1:
        target = special.softmax(taught, axis)
        loss -= (target * special.log_softmax(t * cosine, axis)).sum() / (2 * len(x))
        g += (special.softmax(t * cosine, axis) - target) / (2 * len(x))
    return loss, (t * g @ y, t * g.T @ x, (g * cosine).sum())
