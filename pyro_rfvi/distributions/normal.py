"""Pyro distributions that are particular to function-space inference, with their KL divergences."""

import math
from collections.abc import Sequence

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import constraints, register_kl

from ..runtime import moved_to


def diagonal_normal(mean: Tensor, variance: Tensor) -> dist.Independent:
    """A normal distribution whose last dimension is one event of independent values."""
    return dist.Independent(dist.Normal(mean, variance.sqrt(), validate_args=False), 1, validate_args=False)


def joint_normal(mean: Tensor, covariance: Tensor, jitter: float) -> dist.MultivariateNormal:
    """N(mean, covariance + jitter·I) for a mean (Q, M) and a covariance (M, M) or (Q, M, M).

    The covariance should be float64: it is singular for repeated points, and for more points than features.
    So it may be on the CPU, while the result has the device and dtype of `mean`.
    """
    identity = torch.eye(covariance.shape[-1], dtype=covariance.dtype, device=covariance.device)
    factor = moved_to(torch.linalg.cholesky(covariance + jitter * identity).to(mean.dtype), mean.device)
    return dist.MultivariateNormal(mean, scale_tril=factor, validate_args=False)


class CorrelatedNormal(dist.TorchDistribution):
    """A random (Q, D) matrix with independent rows: row q is N(loc_q, L diag(scale²_q) Lᵀ).

    The rows share `mixing`, a unit lower-triangular L of shape (D, D), so no Q x D x D tensor exists.
    """

    arg_constraints = {}  # noqa: RUF012
    support = constraints.independent(constraints.real, 2)
    has_rsample = True

    def __init__(self, loc: Tensor, scale: Tensor, mixing: Tensor, batch_shape: Sequence[int] = ()) -> None:
        self.loc, self.scale, self.mixing = loc, scale, mixing
        super().__init__(torch.Size(batch_shape), loc.shape, validate_args=False)

    def expand(self, batch_shape: Sequence[int], _instance: object = None) -> "CorrelatedNormal":
        return CorrelatedNormal(self.loc, self.scale, self.mixing, batch_shape)

    @property
    def mean(self) -> Tensor:
        return self.loc.expand(self.shape())

    @property
    def variance(self) -> Tensor:
        return (self.scale.square() @ self.mixing.square().T).expand(self.shape())

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        noise = self.loc.new_empty(self.shape(torch.Size(sample_shape))).normal_()
        return self.loc + (self.scale * noise) @ self.mixing.T

    def log_prob(self, value: Tensor) -> Tensor:
        unmixed = torch.linalg.solve_triangular(self.mixing.T, value - self.loc, upper=True, left=False)
        terms = (unmixed / self.scale).square() / 2 + self.scale.log() + math.log(2 * math.pi) / 2
        return -terms.sum((-2, -1))


@register_kl(CorrelatedNormal, torch.distributions.Independent)
def _kl_correlated_independent(q: CorrelatedNormal, p: torch.distributions.Independent) -> Tensor:
    if not isinstance(p.base_dist, torch.distributions.Normal):
        raise NotImplementedError
    second_moment = q.variance + (q.loc - p.mean).square()
    return ((p.stddev / q.scale).log() + second_moment / (2 * p.variance) - 0.5).sum((-2, -1))
