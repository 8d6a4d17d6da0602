"""The few numbers that make held-out targets most probable, under priors that hold them back when data are few."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from itertools import product
from typing import NamedTuple

from torch import Tensor

from ..data.weights import effective
from ..predictions import Prediction

LOG_SCALE_STD, LOG_SPREAD_STD, EVIDENCE_STD, OFFSET_STD = 0.5, 1.0, 0.2, 0.5
"""Widths of the normal priors on the two factors' logarithms, on the discriminant's share and on an offset's size.

The share is the spread of the weighted discriminant over the classes, in units of the logits' own, or of 1 if
that is more.
"""

MAX_LOG_FACTOR = 14.0
MAX_EXAMPLES, MAX_OUTPUTS = 2**14, 2**22
"""The numbers are fitted on evenly spaced examples: at most this many, with this many outputs in all."""

Point = tuple[float, ...]


class Offset(NamedTuple):
    """β · `direction` (Q,) is added to the calibrated logits, and β has the prior N(`expected`, OFFSET_STD²)."""

    direction: Tensor
    expected: float

    def at(self, deviation: float) -> Tensor:
        return (self.expected + deviation) * self.direction


def fit_factors(raw: Prediction, y: Tensor, weights: Tensor, offset: Offset | None = None) -> dict[str, Tensor]:
    """The `scale`, the `spread` and, if one is asked for, the `offset` (Q,) to add to the logits before scaling."""
    rows = _rows(raw)
    raw, y = raw[rows], y[rows]

    def factors(point: Point) -> dict[str, Tensor]:
        scale, spread = (raw.loc.new_full((), math.exp(log)) for log in point[:2])
        return {"scale": scale, "spread": spread} | ({} if offset is None else {"offset": scale * offset.at(point[2])})

    def log_prob(point: Point) -> Tensor:
        at = factors(point)
        shifted = raw if offset is None else replace(raw, loc=raw.loc + at["offset"])
        return shifted.rescaled(at["scale"], at["spread"]).log_prob(y)

    stds = (LOG_SCALE_STD, LOG_SPREAD_STD if raw.variance.any() else 0.0, 0.0 if offset is None else OFFSET_STD)
    return factors(_most_probable(log_prob, weights[rows], stds))


def fit_evidence_weight(raw: Prediction, y: Tensor, weights: Tensor, evidence: Tensor, offset: Offset | None) -> float:
    """The weight with which to add `evidence` (B, Q) to the logits, given the best temperature and offset."""
    rows = _rows(raw)
    loc, evidence = raw.loc[:, rows], evidence[rows]
    labels = y[rows].long().to(loc.device).reshape(1, -1, 1).expand(len(loc), -1, 1)
    unit = EVIDENCE_STD * (loc.std(-1).mean().clamp_min(1) / evidence.std(-1).mean()).nan_to_num(0, 0).item()

    def log_prob(point: Point) -> Tensor:
        logits = (loc + point[1] * unit * evidence) / math.exp(point[0])
        logits = logits if offset is None else logits + offset.at(point[2])
        return logits.log_softmax(-1).gather(-1, labels).logsumexp(0).squeeze(-1)

    stds = (LOG_SCALE_STD, 1.0, 0.0 if offset is None else OFFSET_STD)
    return max(_most_probable(log_prob, weights[rows], stds)[1], 0.0) * unit


def _rows(raw: Prediction) -> slice:
    return slice(None, None, math.ceil(max(len(raw) / MAX_EXAMPLES, raw.loc.numel() / MAX_OUTPUTS)))


def _most_probable(log_prob: Callable[[Point], Tensor], weights: Tensor, stds: Point) -> Point:
    """A pattern search for the mode of three numbers with normal priors around 0. A std of 0 keeps a number at 0.

    It needs no gradients, which vanish for saturated logits and for a posterior that starts far too narrow.
    """
    weights = effective(weights)

    @cache
    def loss(point: Point) -> float:
        if max(map(abs, point)) > MAX_LOG_FACTOR:
            return math.inf
        penalty = sum((value / std) ** 2 for value, std in zip(point, stds, strict=True) if std) / 2
        value = penalty - (weights * log_prob(point).cpu().double()).sum().item()
        return math.inf if math.isnan(value) else value

    # The scale trades against each of the others, so it also moves together with either.
    moves = [move for move in product(*((0, 1, -1) if std else (0,) for std in stds)) if not (move[1] and move[2])]
    best: Point = (0.0, 0.0, 0.0)
    for step in (2.0**-power for power in range(-1, 8)):
        while True:
            near = [tuple(value + step * sign for value, sign in zip(best, move, strict=True)) for move in moves]
            if stds[1] and step >= 0.25:  # the loss is flat in a spread that is too small to matter
                near += [(best[0], best[1] + leap, best[2]) for leap in range(1, 9)]
            candidate = min(near, key=loss)
            if not loss(candidate) < loss(best):
                break
            best = candidate
    return best
