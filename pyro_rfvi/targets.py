"""Checks on the shapes and values of targets."""

from typing import Any

from torch import Tensor

from .inputs import as_tensor


def as_columns(y: Any, width: int, length: int | None = None) -> Tensor:
    """Targets as (N, width), also from (N,) if `width` is 1. No other shape broadcasts by accident."""
    y = as_tensor(y)
    columns = y.unsqueeze(1) if y.dim() == 1 else y
    if columns.shape[1:] != (width,) or length not in (None, len(columns)):
        rows = "N" if length is None else length
        expected = f"({rows},) or ({rows}, 1)" if width == 1 else f"({rows}, {width})"
        raise ValueError(f"Expected targets of shape {expected}, got {tuple(y.shape)}.")
    return columns


def check_finite(y: Tensor) -> None:
    if not y.isfinite().all():
        raise ValueError(f"The targets hold {int((~y.isfinite()).sum())} NaN or infinite values: drop those rows.")


def check_counts(y: Tensor) -> None:
    check_finite(y)
    wrong = (y < 0) | (y != y.long())
    if wrong.any():
        raise ValueError(f"Counts must be whole numbers from 0 up, got {y[wrong][0].item()}; for amounts use Gaussian.")


def check_labels(y: Tensor, num_classes: int) -> None:
    whole = y.long()  # a narrow dtype such as uint8 cannot hold num_classes
    wrong = (whole < 0) | (whole >= num_classes) | (y != whole)
    if wrong.any():
        raise ValueError(
            f"Labels must be whole numbers from 0 to {num_classes - 1}, got {y[wrong][0].item()}: renumber them "
            "from 0, and give the network one output for each class."
        )
