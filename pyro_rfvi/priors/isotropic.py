import pyro.distributions as dist

from ..contexts import Context, Corrupted, Points
from ..data import check_positive
from ..distributions import Head, diagonal_normal
from .base import KLWeight, Prior


class IsotropicPrior(Prior):
    """f ~ N(0, std²) for each output and point alone: "I don't know" at the context, by default `Corrupted`.

    It is the T-FVI baseline of the R-FVI paper. Gradients reach the backbone through the mean only.
    """

    recordable = True

    def __init__(
        self,
        context: Context | None = None,
        kl_weight: KLWeight = 0.01,
        *,
        std: float = 10.0,
        relative: bool = False,
        subsets: tuple[int, int] | None = None,
    ) -> None:
        check_positive(std=std)
        super().__init__(context or Corrupted(), kl_weight, relative=relative, subsets=subsets)
        self.std = std

    def distribution(self, points: Points) -> dist.Independent:
        zeros = points.features.new_zeros(len(points), points.num_outputs)
        return diagonal_normal(zeros, zeros + self.std**2)

    def pair(self, head: Head, points: Points) -> tuple[dist.TorchDistribution, dist.TorchDistribution]:
        return head.at(points.features, variance_at=points.features.detach()), self.distribution(points)
