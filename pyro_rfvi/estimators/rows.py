"""The rows' weights and groups, and the order in which training gets the rows."""

from typing import Any

import numpy as np
import pandas as pd

from .columns import without_arrow

MAX_REPEATED = 2000
"""Whole weights become repeated rows if they add up to at most this, up to which more rows take no more steps."""


def read_weights(sample_weight: Any, size: int) -> np.ndarray:
    """The weights (N,) in float64, which are ones if none are given."""
    if sample_weight is None:
        return np.ones(size)
    values = _one_a_row("sample_weight", sample_weight, size)
    weights = pd.to_numeric(values, errors="coerce").to_numpy(np.float64, na_value=np.nan)
    if len(bad := values[~(np.isfinite(weights) & (weights >= 0))]):
        raise ValueError(f"sample_weight must be finite numbers from 0 up, got {bad.iloc[0]} in row {bad.index[0]}.")
    if not weights.any():
        raise ValueError("Every sample_weight is zero: give some rows a positive weight.")
    return weights


def read_groups(groups: Any, size: int) -> np.ndarray:
    """A number for each row's group, (N,)."""
    numbers = _one_a_row("groups", groups, size).factorize()[0]
    if (numbers < 0).any():
        raise ValueError(f"groups has no id in row {numbers.argmin()}: give each such row an id of its own.")
    return numbers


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


def _one_a_row(name: str, values: Any, size: int) -> pd.Series:
    """The values by position, whatever their index. Those of a list may be tuples."""
    values = values if isinstance(values, list | tuple) else np.asarray(without_arrow(values))
    if (shape := values.shape if isinstance(values, np.ndarray) else (len(values),)) != (size,):
        raise ValueError(f"{name} must have one value for each of the {size:,} rows, got shape {shape}.")
    return pd.Series(values)
