import pyro.distributions as dist
from torch import nn

from ..contexts import Context, Corrupted, Points
from ..data import check_positive
from ..distributions import Head, joint_normal
from .base import KLWeight, Prior
from .frozen_network import Reference


class LinearizedPrior(Prior):
    """T-FVI's prior (Rudner et al. 2022): a reference network with Gaussian noise on its last layer.

    For each output, jointly across the points::

        f_k ~ N(f₀_k, weight_variance · (H₀H₀ᵀ + 11ᵀ) + jitter · I)

    where f₀ and H₀ are the reference's outputs and features. The posterior's covariance gets the same jitter.

    :param reference: a `BNN`, or a network that ends in a Linear layer; usually the untrained one. It is copied
        and frozen. It needs the same outputs as the network, since they are the prior's mean.
    :param context: of inputs; by default `Corrupted`.
    :param batch_statistics: whether the reference's BatchNorm uses the points' own statistics.
    """

    recordable = needs_inputs = True

    def __init__(
        self,
        reference: nn.Module,
        context: Context | None = None,
        kl_weight: KLWeight = "elbo",
        *,
        weight_variance: float = 1.0,
        jitter: float = 1e-2,
        batch_statistics: bool = True,
        relative: bool = False,
    ) -> None:
        check_positive(weight_variance=weight_variance, jitter=jitter)
        super().__init__(context or Corrupted(), kl_weight, relative=relative)
        self.reference = Reference(reference, batch_statistics)
        self.weight_variance, self.jitter = weight_variance, jitter

    def distribution(self, points: Points) -> dist.MultivariateNormal:
        outputs, gram = self.reference(points.inputs)
        _check_outputs(outputs.shape[1], points.num_outputs)
        return joint_normal(outputs[:, : points.num_outputs].T, self.weight_variance * gram, self.jitter)

    def check(self, head: Head) -> None:
        if self.reference.weight is not None:  # a plain network's outputs are unknown until it sees an input
            _check_outputs(len(self.reference.weight), len(head.loc))
        super().check(head)


def _check_outputs(found: int, expected: int) -> None:
    if found not in (expected, 2 * expected):  # a second half describes noise
        raise ValueError(
            f"The reference has {found} outputs, and the prior is over {expected}: "
            "pass the BNN itself, before training."
        )
