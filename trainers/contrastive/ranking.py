"""Where each query's best true match ranks among all candidates.

It runs on the host, and holds one block of scores at a time.
"""

import numpy as np

_TIE = 1e-6
"""Cosines this close are equal: rounding alone must not tell identical embeddings apart."""


def match_ranks(
    queries: np.ndarray, candidates: np.ndarray, matches: np.ndarray, block: int = 2**22
) -> np.ndarray:
    """Returns, for each query, how many wrong candidates come before its first true match.

    Of candidates that tie, the earlier comes first, as with `argmax` and a stable sort. A score of
    NaN earns nothing: a wrong candidate with it comes first, and a true one never.

    Args:
        queries: Normalised embeddings, one a row.
        candidates: Like `queries`.
        matches: A row for each true match, with the places of the query and of the candidate.
        block: The most scores to hold at once.
    """
    queries, candidates = (np.asarray(z, np.float32) for z in (queries, candidates))
    matches = matches[np.argsort(matches[:, 0])]
    rows = max(block // len(candidates), 1)
    starts = np.arange(0, len(queries), rows)
    by_block = np.split(matches, np.searchsorted(matches[:, 0], starts[1:]))
    ranks = []
    for start, pairs in zip(starts, by_block, strict=True):
        scores = queries[start : start + rows] @ candidates.T
        is_true = np.zeros(scores.shape, bool)
        is_true[pairs[:, 0] - start, pairs[:, 1]] = True
        ranks.append(_ranks(scores, is_true))
    return np.concatenate(ranks)


def _ranks(scores: np.ndarray, is_true: np.ndarray) -> np.ndarray:
    is_nan = np.isnan(scores)
    best = scores.max(axis=1, keepdims=True, where=is_true & ~is_nan, initial=-np.inf)
    level_or_better = scores >= best - _TIE
    first_true = (is_true & level_or_better).argmax(axis=1, keepdims=True)
    is_earlier = np.arange(scores.shape[1]) < first_true
    is_ahead = (scores > best + _TIE) | (level_or_better & is_earlier) | (is_nan & ~is_true)
    return np.where(np.isfinite(best[:, 0]), np.count_nonzero(is_ahead, axis=1), np.inf)
