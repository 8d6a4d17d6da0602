"""Predictions of real numbers and of counts."""

import math
from abc import abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import NormalDist
from typing import Any, Self

import torch
from torch import Tensor
from torch.distributions import Distribution, Normal, Poisson

from ..targets import as_columns, check_finite
from .base import Prediction, check_probability


class ValuePrediction(Prediction):
    """A distribution over D values for each input, in the user's units. Summaries are shaped like y."""

    @property
    @abstractmethod
    def _moments(self) -> tuple[Tensor, Tensor, Tensor]:
        """The mean, the epistemic variance and the aleatoric variance of each component, (S, B, D)."""

    @property
    @abstractmethod
    def _quadrature(self) -> tuple[Distribution, Tensor]:
        """Each component as K simple distributions (K, S, B, D) with weights (K, 1, 1, 1)."""

    @abstractmethod
    def crps(self, y: Any) -> Tensor:
        """The continuous ranked probability score of each target, (B, D)."""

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
    def doubt(self) -> Tensor:
        return (self.epistemic / self.std.square()).reshape(len(self), -1).mean(-1)

    def log_prob(self, y: Any) -> Tensor:
        nodes, weights = self._quadrature
        by_component = (nodes.log_prob(self.targets(y)) + weights.log()).logsumexp(0).sum(-1)
        return by_component.logsumexp(0) - math.log(len(by_component))

    def interval(self, level: float = 0.95) -> tuple[Tensor, Tensor]:
        """The central interval (low, high) that holds the share `level` of the predictive distribution."""
        check_probability("level", level)
        return self.quantile((1 - level) / 2), self.quantile((1 + level) / 2)

    def quantile(self, level: float) -> Tensor:
        """Found by bisection, inside the bounds that Chebyshev's inequality gives."""
        check_probability("level", level)
        mean, reach = self.mean, self.std / math.sqrt(min(level, 1 - level))
        low, high = mean - reach, mean + reach
        for _ in range(32):
            middle = (low + high) / 2
            below = self._like_targets(self._cdf(middle.reshape(len(self), -1))) < level
            low, high = torch.where(below, middle, low), torch.where(below, high, middle)
        return high

    def targets(self, y: Any) -> Tensor:
        """y as (B, D), in this prediction's dtype and on its device."""
        y = as_columns(y, self.loc.shape[-1], len(self))
        check_finite(y)
        return y.to(self.loc)

    def _cdf(self, y: Tensor) -> Tensor:
        nodes, weights = self._quadrature
        return (weights * nodes.cdf(y)).sum(0).mean(0)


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

    @cached_property
    def _quadrature(self) -> tuple[Normal, Tensor]:
        if self.df == math.inf:
            precision = weights = self.loc.new_ones(1, 1, 1, 1)
        else:
            # Student's t is a normal whose precision is Gamma(df/2, df/2); the nodes are even in its logarithm.
            grid = torch.linspace(-32, 6, 64, dtype=self.loc.dtype, device=self.loc.device).view(-1, 1, 1, 1)
            precision = (grid / math.sqrt(self.df)).exp()
            weights = (self.df / 2 * (precision.log() - precision)).softmax(0)
        return Normal(self.loc, (self.variance + self.noise / precision).sqrt(), validate_args=False), weights

    def quantile(self, level: float) -> Tensor:
        if len(self.loc) > 1 or self.df < math.inf:
            return super().quantile(level)
        check_probability("level", level)
        return self.mean + NormalDist().inv_cdf(level) * self.std

    def crps(self, y: Any) -> Tensor:
        """E|X - y| - E|X - X'| / 2, which has a closed form for a mixture of normals."""
        nodes, weights = self._quadrature
        weights = (weights / len(self.loc)).expand(-1, len(self.loc), 1, 1).flatten(0, 1)
        loc, variance = nodes.mean.flatten(0, 1), nodes.variance.flatten(0, 1)
        score = (weights * _mean_absolute(loc - self.targets(y), variance)).sum(0)
        for weight, other_loc, other_variance in zip(weights, loc, variance, strict=True):
            score -= weight / 2 * (weights * _mean_absolute(loc - other_loc, variance + other_variance)).sum(0)
        return score


def _mean_absolute(loc: Tensor, variance: Tensor) -> Tensor:
    """E|X| for X ~ N(loc, variance)."""
    z = loc / (2 * variance).sqrt()
    return loc * z.erf() + (2 / math.pi * variance).sqrt() * (-z.square()).exp()


class _Poisson(Poisson):
    def cdf(self, value: Tensor) -> Tensor:
        return torch.where(value < 0, 0.0, torch.special.gammaincc(value.floor().clamp_min(0) + 1, self.rate))


class CountPrediction(ValuePrediction):
    """Poisson counts whose log rate is f."""

    def rescaled(self, scale: Tensor, spread: Tensor) -> Self:
        return replace(self, variance=self.variance * spread.square())

    @cached_property
    def _moments(self) -> tuple[Tensor, Tensor, Tensor]:
        rate = (self.loc + self.variance / 2).exp()
        return rate, rate.square() * self.variance.expm1(), rate

    @cached_property
    def _quadrature(self) -> tuple[Distribution, Tensor]:
        z = torch.linspace(-5, 5, 65, dtype=self.loc.dtype, device=self.loc.device).view(-1, 1, 1, 1)
        std = self.variance.clamp_min(1e-30).sqrt()  # keeps the gradient finite for a point estimate
        return _Poisson((self.loc + std * z).exp(), validate_args=False), (-z.square() / 2).softmax(0)

    def quantile(self, level: float) -> Tensor:
        return super().quantile(level).floor()

    def crps(self, y: Any) -> Tensor:
        """Twice the pinball loss, averaged over 50 quantiles."""
        y = self.targets(y)
        levels = [(index + 0.5) / 50 for index in range(50)]
        errors = ((level, y - self.quantile(level).reshape(y.shape)) for level in levels)
        return 2 * torch.stack([torch.maximum(p * error, (p - 1) * error) for p, error in errors]).mean(0)
