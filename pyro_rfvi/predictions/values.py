"""Predictions of real numbers and of counts."""

import math
from abc import abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from statistics import NormalDist
from typing import Any, Self

import torch
from torch import Tensor

from ..data import as_columns, check_counts, check_finite
from ..runtime import in_float64
from .base import Prediction, check_probability

MAX_LOG_RATE = 35.0
"""Rates stop at 1.6e15, where float64 still holds every whole number."""


class ValuePrediction(Prediction):
    """A distribution over D values for each input, in the user's units. Summaries are shaped like y."""

    @property
    @abstractmethod
    def _moments(self) -> tuple[Tensor, Tensor, Tensor]:
        """The mean, the epistemic variance and the aleatoric variance of each component, (S, B, D)."""

    @abstractmethod
    def _log_probs(self, y: Tensor) -> Tensor:
        """The log density of targets (B, D) under each component, (S, B, D)."""

    @abstractmethod
    def _quantile(self, level: float) -> Tensor:
        """(B, D)."""

    @abstractmethod
    def _crps(self, y: Tensor) -> Tensor:
        """(B, D)."""

    @property
    def mean(self) -> Tensor:
        return self._like_targets(self._moments[0].mean(0))

    @property
    def epistemic(self) -> Tensor:
        """The variance that comes from not knowing the weights."""
        means, variances, _ = self._moments
        return self._like_targets(variances.mean(0) + means.var(0, correction=0))

    @property
    def aleatoric(self) -> Tensor:
        """The variance of the noise."""
        return self._like_targets(self._moments[2].mean(0))

    @cached_property
    def std(self) -> Tensor:
        """The square root of `epistemic` plus `aleatoric`."""
        return (self.epistemic + self.aleatoric).sqrt()

    @property
    def _uncalibrated_novelty(self) -> Tensor:
        return (1 + self.aleatoric / self.epistemic).reciprocal().reshape(self.loc.shape[1:]).mean(-1)

    def log_prob(self, y: Any) -> Tensor:
        by_component = self._log_probs(self.targets(y)).sum(-1)
        return by_component.logsumexp(0) - math.log(len(by_component))

    def interval(self, level: float = 0.95) -> tuple[Tensor, Tensor]:
        """The central interval (low, high) that holds the share `level` of the predictive distribution."""
        check_probability("level", level)
        return self.quantile((1 - level) / 2), self.quantile((1 + level) / 2)

    def quantile(self, level: float) -> Tensor:
        """The least value that y stays at or under with probability `level`."""
        check_probability("level", level)
        return self._like_targets(self._quantile(level))

    def crps(self, y: Any) -> Tensor:
        """The continuous ranked probability score of each target."""
        return self._like_targets(self._crps(self.targets(y)))

    def targets(self, y: Any) -> Tensor:
        """y as (B, D), in this prediction's dtype and on its device."""
        y = as_columns(y, self.loc.shape[-1], len(self))
        check_finite(y)
        return y.to(self.loc)


def _grid(low: float, high: float, size: int, like: Tensor) -> Tensor:
    """Quadrature nodes, (size, 1, 1, 1)."""
    return torch.linspace(low, high, size, dtype=like.dtype, device=like.device).view(-1, 1, 1, 1)


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class RealPrediction(ValuePrediction):
    """f plus noise of squared scale `noise` (S, B, D): Gaussian, or Student's t if `df` is finite."""

    noise: Tensor
    df: float = math.inf

    def rescaled(self, scale: Tensor, spread: Tensor) -> Self:
        return replace(self, variance=self.variance * spread.square(), noise=self.noise * scale.square())

    @property
    def _moments(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.loc, self.variance, self.noise / (1 - 2 / self.df)

    def _normals(self, reach: Tensor | float = 0.0) -> tuple[Tensor, Tensor]:
        """Each component as K normals around `loc`: their variances (K, S, B, D) and log weights.

        Student's t is a normal whose precision is Gamma(df/2, df/2). The nodes are even in its logarithm, and go
        `reach` further down to explain an outlier.
        """
        if self.df == math.inf:
            return (self.variance + self.noise).unsqueeze(0), self.loc.new_zeros(1, 1, 1, 1)
        log_precision = _grid(-28, 6, 64, self.loc) / math.sqrt(self.df) - reach * _grid(1, 0, 64, self.loc)
        log_weights = (self.df / 2 * (log_precision - log_precision.expm1())).log_softmax(0)
        return self.variance + self.noise / log_precision.exp(), log_weights

    def _log_probs(self, y: Tensor) -> Tensor:
        squared = (y - self.loc).square()
        variance, log_weights = self._normals((squared / self.noise / self.df).log1p())
        return (log_weights - (squared / variance + (2 * math.pi * variance).log()) / 2).logsumexp(0)

    def _quantile(self, level: float) -> Tensor:
        """By bisection, inside the bounds that Chebyshev's inequality gives."""
        mean, std = self.loc.mean(0), self.std.reshape(len(self), -1)
        if len(self.loc) == 1 and self.df == math.inf:
            return mean + NormalDist().inv_cdf(level) * std
        # Only a small probability is held accurately, so an upper quantile is found as a lower one of -y.
        sign, tail = (1, level) if level < 0.5 else (-1, 1 - level)
        variance, log_weights = self._normals()
        offset, width, weights = sign * (self.loc - mean), (2 * variance).sqrt(), log_weights.exp() / 2
        low, high = -std / math.sqrt(tail), 2 * std
        for _ in range(32):
            middle = (low + high) / 2
            below = (weights * ((offset - middle) / width).erfc()).sum(0).mean(0) < tail
            low, high = torch.where(below, middle, low), torch.where(below, high, middle)
        return mean + sign * high

    def _crps(self, y: Tensor) -> Tensor:
        """E|X - y| - E|X - X'| / 2, which has a closed form for a mixture of normals."""
        variance, log_weights = self._normals()
        weights = (log_weights.exp() / len(self.loc)).expand(-1, len(self.loc), 1, 1).flatten(0, 1)
        loc, variance = self.loc.expand_as(variance).flatten(0, 1), variance.flatten(0, 1)
        score = (weights * _mean_absolute(loc - y, variance)).sum(0)
        for weight, other_loc, other_variance in zip(weights, loc, variance, strict=True):
            score -= weight / 2 * (weights * _mean_absolute(loc - other_loc, variance + other_variance)).sum(0)
        return score


def _mean_absolute(loc: Tensor, variance: Tensor) -> Tensor:
    """E|X| for X ~ N(loc, variance)."""
    z = loc / (2 * variance).sqrt()
    return loc * z.erf() + (2 / math.pi * variance).sqrt() * (-z.square()).exp()


class CountPrediction(ValuePrediction):
    """Poisson counts whose log rate is f. The integrals are in float64, where y·f - exp(f) does not cancel."""

    def rescaled(self, scale: Tensor, spread: Tensor) -> Self:
        return replace(self, variance=self.variance * spread.square())

    def targets(self, y: Any) -> Tensor:
        check_counts(as_columns(y, self.loc.shape[-1], len(self)))
        return super().targets(y)

    @cached_property
    def _moments(self) -> tuple[Tensor, Tensor, Tensor]:
        rate = (self.loc + self.variance / 2).clamp(-MAX_LOG_RATE, MAX_LOG_RATE).exp()
        return rate, rate.square() * self.variance.expm1(), rate

    @cached_property
    def _log_rate(self) -> tuple[Tensor, Tensor]:
        """The mean and standard deviation of f."""
        return in_float64(self.loc).clamp_max(MAX_LOG_RATE), in_float64(self.variance).clamp_min(1e-30).sqrt()

    def _log_probs(self, y: Tensor) -> Tensor:
        """The nodes lie around the most probable f given y: a large count allows only a narrow range of rates."""
        (loc, std), y = self._log_rate, in_float64(y)
        pull = std.square() * y
        w = _lambert_of_exp(2 * std.log() + loc + pull)  # Var[f] · exp(f) at the mode
        to_mode = torch.where(w < 1, pull - w, w.log() - 2 * std.log() - loc)  # equal, but for rounding
        z = to_mode / std + _grid(-14, 7, 64, y) * (1 + w).rsqrt()
        f = loc + std * z
        log_step = math.log(21 / 63) - (2 * math.pi * (1 + w)).log() / 2
        return ((y * f - f.exp() - z.square() / 2).logsumexp(0) + log_step - (y + 1).lgamma()).to(self.loc)

    def _cdf(self, y: Tensor) -> Tensor:
        """P(count <= y) = P(f < log G) for G ~ Gamma(y + 1). The nodes go over the narrower of f and log G."""
        (loc, std), shape = self._log_rate, y + 1
        z = _grid(-6, 6, 17, y)
        over_f = (-z.square() / 2).softmax(0) * torch.special.gammaincc(shape, (loc + std * z).exp())
        u = _grid(-14, 5.5, 40, y) * shape.rsqrt()
        over_g = (shape * (u - u.expm1())).softmax(0) * torch.special.ndtr((shape.log() + u - loc) / std)
        return torch.where(std * shape.sqrt() < 0.8, over_f.sum(0), over_g.sum(0)).mean(0)

    def _quantile(self, level: float) -> Tensor:
        """By bisection on whole numbers, below a count that neither the rate nor its noise is likely to reach."""
        (loc, std), z = self._log_rate, -NormalDist().inv_cdf((1 - level) / 2)
        rate = (loc + z * std).amax(0).clamp_max(MAX_LOG_RATE).exp()
        high = (rate + z * rate.sqrt() + z * z + 1).ceil()
        low = torch.full_like(high, -1)
        while (high - low > 1).any():
            middle = ((low + high) / 2).ceil()
            below = (self._cdf(middle) < level) & (middle < high)
            low, high = torch.where(below, middle, low), torch.where(below, high, middle)
        return high.to(self.loc)

    def _crps(self, y: Tensor) -> Tensor:
        """Σ_k (P(count <= k) - [y <= k])², taken in 64 blocks of k, between which y falls."""
        y, low, high = in_float64(y), in_float64(self._quantile(1e-5)), in_float64(self._quantile(1 - 1e-4)) + 1
        edges = torch.lerp(low.log1p(), high.log1p(), _grid(0, 1, 64, y)[:, 0]).expm1().round()
        edges = torch.cat([edges, y.clamp(low, high).unsqueeze(0)]).sort(0).values
        score = (low - y).clamp_min(0) + (y - high).clamp_min(0)
        for start, stop in pairwise(edges):
            if (stop > start).any():
                score += (stop - start) * (self._cdf((start + stop - 1) / 2) - (y <= start).double()).square()
        return score.to(self.loc)


def _lambert_of_exp(a: Tensor) -> Tensor:
    """The w for which w + log w = a, by Newton's method on log w."""
    u = torch.where(a > 1, a.log(), a)
    for _ in range(5):
        u = u - (u.exp() + u - a) / (u.exp() + 1)
    return u.exp()
