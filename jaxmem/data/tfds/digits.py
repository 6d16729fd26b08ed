"""scikit-learn's handwritten digits, from which the data sets that need no download are made."""

import numpy as np

_TEST_SHARE = 0.2


def digit_pools() -> dict[str, list[np.ndarray]]:
    """Returns the uint8 8×8 images of each digit, for "train" and for "test"."""
    from sklearn.datasets import load_digits  # Slow to import, and only preparing needs it.

    digits = load_digits()
    pixels = np.rint(digits.images * 255 / 16).astype(np.uint8)
    # RandomState, unlike Generator, draws the same numbers in every NumPy version.
    held_out = np.random.RandomState(0).random_sample(len(pixels)) < _TEST_SHARE
    return {
        split: [pixels[chosen & (digits.target == digit)] for digit in range(10)]
        for split, chosen in (("train", ~held_out), ("test", held_out))
    }
