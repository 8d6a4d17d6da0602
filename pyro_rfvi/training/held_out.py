"""The held-out loss by which a run's states are compared."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from ..calibration.scaling import LOG_SCALE_STD
from ..likelihoods import Likelihood

GRID = 0.2
"""The spacing of the log temperatures that are tried."""


def weighted_nll(
    likelihood: Likelihood, f: Tensor, y: Tensor, weights: Tensor | None, scale: float = 1.0
) -> tuple[Tensor, Tensor]:
    """Σ w · NLL and Σ w for outputs f, where w is a row's weight times its class's."""
    y = likelihood.conform(y, f)
    log_probs = likelihood.distribution(f, scale).log_prob(y)
    w = torch.ones_like(log_probs)
    for factor in (weights, likelihood.example_weights(y)):
        w = w if factor is None else w * factor.to(w)
    return -(w * log_probs).sum(), w.sum()


@dataclass(frozen=True)
class HeldOutOutputs:
    """A network's mean outputs f for held-out targets y.

    :param weights: how much each row counts, apart from its class's weight.
    :param gather: gives what each process that holds some of the rows has found.
    """

    likelihood: Likelihood
    f: Tensor
    y: Tensor
    weights: Tensor | None
    gather: Callable[[list[float]], list[list[float]]] = lambda found: [found]

    def nll(self, scale: float = 1.0) -> float:
        """The weighted mean, at a temperature or a factor on the noise."""
        own = torch.stack(weighted_nll(self.likelihood, self.f, self.y, self.weights, scale)).tolist()
        totals, counts = zip(*self.gather(own), strict=True)
        return sum(totals) / sum(counts)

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
