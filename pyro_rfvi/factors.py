"""The few numbers that make held-out targets most probable, under priors that hold them back when data are few."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cache

from torch import Tensor

from .predictions import Prediction
from .weights import effective

LOG_SCALE_STD, LOG_SPREAD_STD, EVIDENCE_STD = 0.5, 1.0, 0.1
"""Widths of the normal priors, around 0, on the two factors' logarithms and on the evidence's weight."""

MAX_LOG_FACTOR = 14.0
MAX_EXAMPLES, MAX_OUTPUTS = 2**14, 2**22
"""The numbers are fitted on evenly spaced examples: at most this many, with this many outputs in all."""

Pair = tuple[float, float]


def fit_factors(raw: Prediction, y: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """The `scale` and the `spread`."""
    rows = _rows(raw)
    raw, y = raw[rows], y[rows]

    def factors(logs: Pair) -> tuple[Tensor, Tensor]:
        return raw.loc.new_full((), math.exp(logs[0])), raw.loc.new_full((), math.exp(logs[1]))

    stds = (LOG_SCALE_STD, LOG_SPREAD_STD if raw.variance.any() else 0.0)
    return factors(_most_probable(lambda logs: raw.rescaled(*factors(logs)).log_prob(y), weights[rows], stds))


def fit_evidence_weight(raw: Prediction, y: Tensor, weights: Tensor, evidence: Tensor) -> float:
    """The weight with which to add `evidence` (B, Q) to the logits, given the best temperature for their sum."""
    rows = _rows(raw)
    raw, y, evidence = raw[rows], y[rows], evidence[rows]
    raw = replace(raw, variance=raw.variance * 0)

    def log_prob(point: Pair) -> Tensor:
        return replace(raw, loc=(raw.loc + point[1] * EVIDENCE_STD * evidence) / math.exp(point[0])).log_prob(y)

    return max(_most_probable(log_prob, weights[rows], (LOG_SCALE_STD, 1.0))[1], 0.0) * EVIDENCE_STD


def _rows(raw: Prediction) -> slice:
    return slice(None, None, math.ceil(max(len(raw) / MAX_EXAMPLES, raw.loc.numel() / MAX_OUTPUTS)))


def _most_probable(log_prob: Callable[[Pair], Tensor], weights: Tensor, stds: Pair) -> Pair:
    """A pattern search for the mode of two numbers with normal priors. A second std of 0 keeps that number at 0.

    It needs no gradients, which vanish for saturated logits and for a posterior that starts far too narrow.
    """
    weights = effective(weights)

    @cache
    def loss(point: Pair) -> float:
        if max(map(abs, point)) > MAX_LOG_FACTOR:
            return math.inf
        penalty = sum((value / std) ** 2 for value, std in zip(point, stds, strict=True) if std) / 2
        value = penalty - (weights * log_prob(point).cpu().double()).sum().item()
        return math.inf if math.isnan(value) else value

    moves = [(1, 0), (-1, 0), (0, 1), (0, -1), (1, 1), (-1, -1), (1, -1), (-1, 1)][: None if stds[1] else 2]
    best = (0.0, 0.0)
    for step in (2.0**-power for power in range(-1, 8)):
        while True:
            near = [(best[0] + step * a, best[1] + step * b) for a, b in moves]
            if stds[1] and step >= 0.25:  # the loss is flat in a spread that is too small to matter
                near += [(best[0], best[1] + leap) for leap in range(1, 9)]
            candidate = min(near, key=loss)
            if not loss(candidate) < loss(best):
                break
            best = candidate
    return best
