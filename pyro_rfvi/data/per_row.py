"""Reading the arguments that have a value for each row: `sample_weight` and `groups`."""

import math
import numbers
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

import numpy as np
import torch
from torch import Tensor


def as_weights(sample_weight: Any, size: int) -> Tensor:
    """A weight for each of `size` rows, in float64 on the CPU."""
    values = listed("sample_weight", sample_weight, size)
    for row, value in enumerate(values):
        if not (isinstance(value, numbers.Real | Decimal) and 0 <= float(value) < math.inf):
            raise ValueError(f"sample_weight must be finite numbers from 0 up, got {value!r:.50} in row {row}.")
    if not any(values):
        raise ValueError("Every sample_weight is zero: give some rows a positive weight.")
    return torch.tensor(values, dtype=torch.float64, device="cpu")


def effective(weights: Tensor) -> Tensor:
    """The weights, scaled to sum to their effective sample size (Σw)² / Σw². Equal ones become 1."""
    weights = weights / weights.max()
    return weights * (weights.sum() / weights.square().sum())


def as_groups(groups: Any, size: int) -> Tensor:
    """The number of each of `size` rows' group, on the CPU. Groups are numbered by their first row."""
    import pandas as pd

    ids = listed("groups", groups, size)
    try:
        codes = torch.from_numpy(pd.Series(ids, dtype=object).factorize()[0])
    except TypeError as error:
        raise TypeError("groups must have one id a row, such as a number, a string or a tuple of them.") from error
    if (codes < 0).any():
        raise ValueError(f"groups has no id in row {int(codes.argmin())}: give each such row an id of its own.")
    return codes


def listed(name: str, values: Any, size: int | None = None) -> list[Any]:
    """The values by position, whatever their index, and in Python's types."""
    array = np.asarray(values) if hasattr(values, "__array__") and not hasattr(values, "tolist") else values
    items = array.tolist() if hasattr(array, "tolist") else array
    if isinstance(items, str) or not isinstance(items, Sequence):
        raise TypeError(f"{name} must be a list or a 1-D array with a value for each row, got {values!r:.50}.")
    if size not in (None, len(items)):
        raise ValueError(f"{name} must have a value for each of the {size:,} rows, got {len(items):,}.")
    return [item.tolist() if isinstance(item, Tensor | np.bool_) else item for item in items]
