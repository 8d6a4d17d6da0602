"""Examples that count unequally."""

from typing import Any

import torch
from torch import Tensor

from . import inputs


def as_weights(sample_weight: Any, size: int) -> Tensor:
    """One weight for each of `size` rows, in float64 on the CPU."""
    weights = inputs.as_tensor(sample_weight).detach().cpu().double()
    if weights.shape != (size,):
        raise ValueError(f"sample_weight needs one number for each of the {size} rows, got {tuple(weights.shape)}.")
    if not (weights.isfinite() & (weights >= 0)).all():
        raise ValueError("sample_weight must be finite and not negative: give a row that should not count 0.")
    return weights


def effective(weights: Tensor) -> Tensor:
    """The weights, scaled to sum to their effective sample size (Σw)² / Σw². Equal ones become 1."""
    weights = weights / weights.max()
    return weights * (weights.sum() / weights.square().sum())


def quantile_table(scores: Tensor, weights: Tensor) -> Tensor:
    """The weighted quantiles of the scores at 1/m, 2/m, ..., 1, where m is the effective sample size.

    They stand in for m sorted scores of equal weight, and for equal weights are just the sorted scores.
    """
    scores, order = scores.sort()
    counted = effective(weights)[order.cpu()].cumsum(0)
    size = round(counted[-1].item())
    levels = torch.arange(1, size + 1, dtype=counted.dtype, device="cpu") * (counted[-1] / size)
    return scores[torch.searchsorted(counted, levels - 1e-6).to(scores.device)]
