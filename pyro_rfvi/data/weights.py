"""Examples that count unequally, or that come in blocks of related ones."""

import torch
from torch import Tensor


def effective(weights: Tensor) -> Tensor:
    """The weights, scaled to sum to their effective sample size (Σw)² / Σw². Equal ones become 1."""
    weights = weights / weights.max()
    return weights * (weights.sum() / weights.square().sum())


def quantile_table(scores: Tensor, weights: Tensor, blocks: Tensor | None = None) -> Tensor:
    """The weighted quantiles of the scores at 1/m, 2/m, ..., 1, where m is the effective sample size.

    They stand in for m sorted scores of equal weight, and for equal weights are just the sorted scores.
    A conformal quantile allows for one new example. In `blocks` that weighs as several rows do, and raises the levels.
    """
    scores, order = scores.sort()
    weights = effective(weights)[order.cpu()]
    counted = weights.cumsum(0)
    size = round(counted[-1].item())
    levels = torch.arange(1, size + 1, dtype=counted.dtype, device="cpu") * (counted[-1] / size)
    if blocks is not None:
        rows_as_one = _design_effect(weights * (counted - (weights + counted[-1]) / 2), blocks[order.cpu()])
        levels = (levels * (size + rows_as_one) / (size + 1)).clamp_max(counted[-1])
    return scores[torch.searchsorted(counted, levels - 1e-6).to(scores.device)]


def _design_effect(deviations: Tensor, blocks: Tensor) -> Tensor:
    """How many rows tell as much as an independent one: 1 if a block's are unrelated, and its size if all alike."""
    return (blocks.bincount(deviations).square().sum() / deviations.square().sum()).nan_to_num(1.0).clamp_min(1)
