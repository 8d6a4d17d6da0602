"""The shapes, sizes and valid values of targets."""

import math
from typing import Any

import torch
from torch import Tensor

from .inputs import as_tensor, is_validating


def as_columns(y: Any, width: int, length: int | None = None) -> Tensor:
    """Targets as (N, width), also from (N,) if `width` is 1. No other shape broadcasts by accident."""
    y = as_tensor(y)
    columns = y.unsqueeze(1) if y.dim() == 1 else y
    if columns.shape[1:] != (width,) or length not in (None, len(columns)):
        rows = "N" if length is None else length
        expected = f"({rows},) or ({rows}, 1)" if width == 1 else f"({rows}, {width})"
        raise ValueError(f"Expected targets of shape {expected}, got {tuple(y.shape)}.")
    return columns


def units_of(y: Tensor) -> tuple[Tensor, Tensor]:
    """The shift and the unit that standardise each column of y, in float64 on the CPU."""
    std, mean = torch.std_mean(y.cpu().double(), 0, correction=0)
    return mean, torch.where(std > 0, std, torch.where(mean != 0, mean.abs(), 1.0))


def needs_float64(shift: Tensor, unit: Tensor, max_offset: float = 1e5) -> bool:
    """Whether float32 would round away the differences between targets such as 1e9 ± 100, or lose their variance.

    :param max_offset: how many units the targets may lie from 0. At the default, float32 rounds by 0.6% of one.
    """
    return bool(((shift.abs() > max_offset * unit) | (unit.log10().abs() > 8)).any())


def check_finite(y: Tensor) -> None:
    if not y.isfinite().all():
        rows = torch.atleast_1d(~y.isfinite()).nonzero()[:, 0]
        raise ValueError(
            f"The targets hold {len(rows)} NaN or infinite values, the first in row {int(rows[0])}: drop those rows."
        )


def check_reachable(y: Tensor, f: Tensor, shift: Tensor, unit: Tensor) -> None:
    """In a training step, raise if unstandardised targets y are of a size that the outputs f are nowhere near."""
    if not (f.requires_grad and is_validating()) or y.numel() < 2:
        return
    size = y.abs().max().item()
    if not (0 < size < 1e-4 or 1e4 < size < math.inf) or shift.any() or (unit != 1).any():
        return
    if not 1e-3 < f.abs().max().item() / size < 1e3:
        raise ValueError(
            f"The targets are of size {size:.3g} and the network's outputs are nowhere near, so it would not learn: "
            "call bnn.likelihood.standardize(all_targets) before training. Answers stay in the targets' units."
        )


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
