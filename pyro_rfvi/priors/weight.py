from collections.abc import Callable, Iterable
from typing import cast

import pyro.distributions as dist
from torch import Tensor

from ..contexts import Points
from ..data import check_positive
from ..distributions import Head, joint_normal, with_bias
from ..runtime import in_float64, moved_to
from .base import KLWeight, Prior, Term


class WeightPrior(Prior):
    """Ψ ~ N(0, std²) for each weight and bias of the last layer: weight-space variational inference, with no context.

    :param kl_weight: "elbo" is the true ELBO, and a number λ gives N · [mean NLL + λ · KL].
    """

    recordable = in_weight_space = True

    def __init__(self, std: float = 1.0, kl_weight: KLWeight = "elbo") -> None:
        check_positive(std=std)
        super().__init__(kl_weight=kl_weight)
        self.std = std

    def weights(self, like: Tensor) -> dist.TorchDistribution:
        """p(Ψ), with the shape of `like` as its event."""
        return dist.Normal(like.new_zeros(()), self.std, validate_args=False).expand(like.shape).to_event(2)

    def distribution(self, points: Points) -> dist.MultivariateNormal:
        """The distribution over functions that this prior induces. Training does not need it."""
        h = with_bias(in_float64(points.features))
        mean = moved_to(h.new_zeros(points.num_outputs, len(points)), points.features.device)
        return joint_normal(mean, self.std**2 * h @ h.T, self.jitter)

    def term(self, head: Head, points: Points, num_data: int, misfit: Callable[[], Tensor] | None = None) -> Term:
        return Term(head.weights(), self.weights(head.loc), self.site_scale(num_data))

    def site_scale(self, num_data: int) -> float:
        return 1.0 if self.kl_weight == "elbo" else self.kl_weight * num_data


def weight_prior_among(priors: Iterable[Prior]) -> WeightPrior:
    """The one in weight space, or else N(0, 1): what a model draws Ψ from when nothing supplies it."""
    return cast(WeightPrior, next((prior for prior in priors if prior.in_weight_space), None) or WeightPrior())
