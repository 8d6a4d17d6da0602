"""The held-out loss by which a run's states are compared."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from ..factors import LOG_SCALE_STD

GRID = 0.2
"""The spacing of the log temperatures that are tried."""


@dataclass(frozen=True)
class HeldOutOutputs:
    """A network's mean outputs f for held-out targets y.

    :param weights: how much each row counts, apart from its class's weight.
    :param gather: gives what each process that holds some of the rows has found.
    """

    likelihood: Any
    f: Tensor
    y: Tensor
    weights: Tensor | None
    gather: Callable[[Any], list[Any]] = lambda found: [found]

    def nll(self, scale: float = 1.0) -> float:
        """The weighted mean, at a temperature or a factor on the noise."""
        y = self.likelihood.conform(self.y, self.f)
        log_probs = self.likelihood.distribution(self.f, scale).log_prob(y)
        weights = torch.ones_like(log_probs)
        for factor in (self.weights, self.likelihood.example_weights(y)):
            weights = weights if factor is None else weights * factor.to(weights)
        totals, counts = zip(*self.gather(((weights * log_probs).sum().item(), weights.sum().item())), strict=True)
        return -sum(totals) / sum(counts)

    def tempered_nll(self, size: int) -> float:
        """The least of nll(scale) + (log scale)² / (2 · size · 0.5²): what calibration minimises on `size` rows."""

        @cache
        def loss(point: int) -> float:
            return self.nll(math.exp(GRID * point)) + (GRID * point / LOG_SCALE_STD) ** 2 / (2 * size)

        point, downhill = 0, 1 if loss(1) < loss(0) else -1
        while loss(point + downhill) < loss(point):
            point += downhill
        below, least, above = loss(point - 1), loss(point), loss(point + 1)
        curvature = above - 2 * least + below
        return least - (above - below) ** 2 / (8 * curvature) if 0 < curvature < math.inf else least
