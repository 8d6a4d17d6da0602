"""Scores for classification and novelty detection. They take tensors on any device, and work in float64."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..data import check_labels, check_positive


class Reliability(NamedTuple):
    """Means and counts per bin, each (bins,). The means of an empty bin are NaN."""

    confidence: Tensor
    accuracy: Tensor
    counts: Tensor


def reliability(confidence: Tensor, correct: Tensor, bins: int = 15) -> Reliability:
    """Group predictions (N,) by confidence, into equal bins (low, high] of the unit interval."""
    confidence, correct = _paired(confidence=confidence, correct=correct)
    index = _bin_of(confidence, bins)
    counts = index.bincount(minlength=bins)
    return Reliability(index.bincount(confidence, bins) / counts, index.bincount(correct, bins) / counts, counts)


def ece(confidence: Tensor, correct: Tensor, bins: int = 15) -> float:
    """Expected calibration error: Σ_bins (share of examples) · |mean confidence - accuracy|."""
    table = reliability(confidence, correct, bins)
    return ((table.counts * (table.confidence - table.accuracy).abs()).nansum() / table.counts.sum()).item()


def classwise_gaps(probs: Tensor, labels: Tensor, bins: int = 15) -> Tensor:
    """Σ (p_k - [label is k]) over the examples in each bin of p_k: from (N, ..., K) and (N, ...) to (..., K, bins).

    The gaps of several batches add up.
    """
    probs, labels = _finite("probs", probs), labels.cpu().long()
    if labels.shape != probs.shape[:-1]:
        raise ValueError(f"probs of shape {tuple(probs.shape)} need labels of shape {tuple(probs.shape[:-1])}.")
    check_labels(labels, probs.shape[-1])
    gaps = (probs - (labels.unsqueeze(-1) == torch.arange(probs.shape[-1], device="cpu")).double()).movedim(0, -1)
    return gaps.new_zeros(*gaps.shape[:-1], bins).scatter_add_(-1, _bin_of(probs, bins).movedim(0, -1), gaps)


def classwise_ece(gaps: Tensor, size: int) -> float:
    """The mean over the classes of each one's own calibration error, from the `classwise_gaps` of `size` examples.

    Unlike `ece`, it also sees the probabilities of the classes that are not the answer.
    """
    return gaps.abs().sum(-1).mean().item() / size


def coverage_curve(correct: Tensor, uncertainty: Tensor) -> tuple[Tensor, Tensor]:
    """The shares 1/N, 2/N, ..., 1 of the examples (N,), most certain first, and the accuracy on each.

    Equally uncertain examples share their mean accuracy, so the order of the rows never matters.
    """
    correct, uncertainty = _paired(correct=correct, uncertainty=uncertainty)
    _, tie, sizes = uncertainty.unique(return_inverse=True, return_counts=True)
    hits = (tie.bincount(correct) / sizes).repeat_interleave(sizes).cumsum(0)
    admitted = torch.ones_like(hits).cumsum(0)
    return admitted / len(hits), hits / admitted


def selective_auc(correct: Tensor, uncertainty: Tensor) -> float:
    """The area under `coverage_curve`, as N steps of width 1/N: 1 if every answer is correct."""
    _, accuracy = coverage_curve(correct, uncertainty)
    return accuracy.mean().item()


def auroc(in_distribution: Tensor, ood: Tensor) -> float:
    """The chance that an OOD input (M,) scores higher than an in-distribution one (N,); a tie counts half."""
    from sklearn.metrics import roc_auc_score

    in_distribution, ood = _vector("in_distribution", in_distribution), _vector("ood", ood)
    is_ood = torch.cat([torch.zeros_like(in_distribution), torch.ones_like(ood)])
    return float(roc_auc_score(is_ood.numpy(), torch.cat([in_distribution, ood]).numpy()))


def fpr95(in_distribution: Tensor, ood: Tensor) -> float:
    """The share of `ood` (M,) accepted by the lowest threshold that accepts 95% of `in_distribution` (N,).

    Higher scores are more novel, and a score at the threshold is accepted.
    """
    in_distribution, ood = _vector("in_distribution", in_distribution), _vector("ood", ood)
    threshold = in_distribution.kthvalue(math.ceil(95 * len(in_distribution) / 100)).values
    return (ood <= threshold).double().mean().item()


def _bin_of(probabilities: Tensor, bins: int) -> Tensor:
    check_positive(bins=bins)
    low, high = probabilities.aminmax()
    if low < 0 or high > 1 + 1e-4:  # a mean of probabilities can round to above 1
        raise ValueError(f"confidence spans {low:g} to {high:g}; pass probabilities, not logits.")
    return ((probabilities * bins).ceil().long() - 1).clamp(0, bins - 1)


def _finite(name: str, values: Tensor) -> Tensor:
    """A float64 copy on the CPU, of values that a score can be computed from."""
    values = values.detach().cpu().double()
    if not values.numel():
        raise ValueError(f"{name} is empty; a score needs at least one example.")
    if not values.isfinite().all():
        raise ValueError(f"{name} holds NaN or infinity; check the inputs, and that training did not diverge.")
    return values


def _vector(name: str, values: Tensor) -> Tensor:
    if values.dim() == 0 or values.numel() != len(values):
        raise ValueError(f"{name} has shape {tuple(values.shape)}; pass one value per example, (N,).")
    return _finite(name, values).flatten()


def _paired(**named: Tensor) -> tuple[Tensor, Tensor]:
    first, second = (_vector(name, values) for name, values in named.items())
    if len(first) != len(second):
        raise ValueError(f"{' and '.join(named)} must be equally long; got {len(first)} and {len(second)}.")
    return first, second
