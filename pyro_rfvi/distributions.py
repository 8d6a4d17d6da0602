"""Pyro distributions that are particular to function-space inference, with their KL divergences."""

import math
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import constraints, register_kl

from .precision import moved_to
from .prototypes import rows_of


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


class TrajectoryNormal(dist.Independent):
    """R-FVI's prior over the outputs at M points (Eq. 6), with batch (M,) and event (Q,)::

        mean_k     = μ_k · ĥ,                                    ĥ = Σ_j w_j m_j  (Eq. 10)
        variance_k = max(2 ‖m_q‖²_k - ‖ĥ‖²_k, ‖m_q‖²_k),         q = argmax_j w_j

    where ‖v‖²_k = Σ_h σ²_kh v²_h. The paper has no floor, and its variance can then be negative.

    :param responsibilities: w, of shape (M, K).
    :param means: the class means m with the bias's constant feature, (K, H + 1).
    :param weight_mean: μ, (Q, H + 1).
    :param weight_variance: σ², (Q, H + 1).
    :param mean_features: if given, (M, H + 1) features that take ĥ's place in the mean.
    :param top_k: keep only the k outputs with the largest mean at each point; `outputs` (M, k) names them.
    """

    def __init__(
        self,
        responsibilities: Tensor,
        means: Tensor,
        weight_mean: Tensor,
        weight_variance: Tensor,
        mean_features: Tensor | None = None,
        top_k: int | None = None,
    ) -> None:
        smoothed = responsibilities @ means
        nearest = rows_of(means, responsibilities.argmax(-1))
        mean = (smoothed if mean_features is None else mean_features) @ weight_mean.mT
        floor = nearest.square() @ weight_variance.mT
        variance = torch.maximum(2 * floor - smoothed.square() @ weight_variance.mT, floor)
        self.outputs: Tensor | None = None
        if top_k is not None and top_k < mean.shape[-1]:
            mean, self.outputs = mean.topk(top_k)
            variance = variance.gather(-1, self.outputs)
        super().__init__(dist.Normal(mean, variance.sqrt(), validate_args=False), 1, validate_args=False)

    def expand(self, batch_shape: Any, _instance: Any = None) -> "TrajectoryNormal":
        new = self._get_checked_instance(TrajectoryNormal, _instance)
        new.outputs = self.outputs
        return super().expand(batch_shape, new)


class CorrelatedNormal(dist.TorchDistribution):
    """A random (Q, D) matrix with independent rows: row q is N(loc_q, L diag(scale²_q) Lᵀ).

    The rows share `mixing`, a unit lower-triangular L of shape (D, D), so no Q x D x D tensor exists.
    """

    arg_constraints = {}  # noqa: RUF012
    support = constraints.independent(constraints.real, 2)
    has_rsample = True

    def __init__(self, loc: Tensor, scale: Tensor, mixing: Tensor, batch_shape: Any = ()) -> None:
        self.loc, self.scale, self.mixing = loc, scale, mixing
        super().__init__(torch.Size(batch_shape), loc.shape, validate_args=False)

    def expand(self, batch_shape: Any, _instance: Any = None) -> "CorrelatedNormal":
        return CorrelatedNormal(self.loc, self.scale, self.mixing, batch_shape)

    @property
    def mean(self) -> Tensor:
        return self.loc.expand(self.shape())

    @property
    def variance(self) -> Tensor:
        return (self.scale.square() @ self.mixing.square().T).expand(self.shape())

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        noise = self.loc.new_empty(self._extended_shape(sample_shape)).normal_()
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
