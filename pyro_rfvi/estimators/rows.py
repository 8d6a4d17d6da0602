"""The rows' weights, and the order in which training gets the rows."""

import numpy as np
import pandas as pd

from .encoding import without_arrow

MAX_REPEATED = 2000
"""Whole weights become repeated rows if they add up to at most this, up to which more rows take no more steps."""


def as_repeats(weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The numbers of the rows to train on, and their weights.

    In scikit-learn a weight of 0 is a dropped row, and a weight of 2 a repeated one. That holds exactly up to
    `MAX_REPEATED` rows. Beyond it the weights go to `fit_ensemble`, which draws each epoch's rows by them.
    """
    if (weights % 1).any() or weights.sum() > MAX_REPEATED:
        rows = weights.nonzero()[0]
        return rows, weights[rows]
    rows = np.arange(len(weights)).repeat(weights.astype(int))
    return rows, np.ones(len(rows))


def are_copies(table: pd.DataFrame, y: np.ndarray) -> np.ndarray:
    """Whether each row and its target equal an earlier row and its target."""
    parts = [*(without_arrow(values) for _, values in table.items()), pd.Series(y)]
    hashes = [pd.util.hash_pandas_object(values, index=False, categorize=False).to_numpy() for values in parts]
    return pd.DataFrame(np.column_stack(hashes)).duplicated().to_numpy()


def shuffled(x: np.ndarray, y: np.ndarray, weights: np.ndarray, seed: int) -> np.ndarray:
    """A random order of the rows that depends on their contents, and not on the order in which they came."""
    return np.random.default_rng(seed).permutation(np.lexsort([weights, y, *x.T]))
