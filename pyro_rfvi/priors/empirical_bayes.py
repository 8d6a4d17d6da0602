from collections.abc import Iterable

import pyro.distributions as dist
import torch
from torch import Tensor, nn

from ..contexts import Context, Corrupted, Points
from ..data import check_positive
from ..distributions import joint_normal
from .base import KLWeight, Prior
from .frozen_network import Reference


class EmpiricalBayesPrior(Prior):
    """FS-EB's prior (Rudner et al. 2023): small outputs, as a reference network's features measure them.

    With a `Point` posterior, the loss over N is FS-EB's objective up to a constant::

        mean NLL + (1/N) [½ Σ_k F_kᵀ C⁻¹ F_k + ½ τ ‖θ‖²],     C = a (H₀H₀ᵀ + 11ᵀ) + d I

    where F holds the outputs at the points and H₀ the reference's features. That is EB-MAP, and
    `BNN(weight_noise=σ)` makes it EB-VI. a and d default to the authors' Fashion-MNIST settings.

    :param reference: a `BNN`, or a network that ends in a Linear layer: the untrained or the pretrained one. It is
        copied and frozen.
    :param context: of inputs; by default `Corrupted` with the training batch.
    :param kernel_scale: a.
    :param diagonal: d.
    :param weight_precision: τ, over all the trainable weights θ. It does weight decay's job.
    :param batch_statistics: whether the reference's BatchNorm uses the points' own statistics.
    """

    recordable = needs_inputs = True

    def __init__(
        self,
        reference: nn.Module,
        context: Context | None = None,
        kl_weight: KLWeight = "elbo",
        *,
        kernel_scale: float = 0.01,
        diagonal: float = 1.0,
        weight_precision: float = 0.0,
        batch_statistics: bool = True,
    ) -> None:
        check_positive(kernel_scale=kernel_scale, diagonal=diagonal, weight_precision=weight_precision or 1)
        super().__init__(context or Corrupted(with_batch=True), kl_weight)
        self.reference = Reference(reference, batch_statistics)
        self.kernel_scale, self.diagonal, self.weight_precision = kernel_scale, diagonal, weight_precision

    def distribution(self, points: Points) -> dist.MultivariateNormal:
        outputs, gram = self.reference(points.inputs)
        mean = outputs.new_zeros(points.num_outputs, len(points))
        return joint_normal(mean, self.kernel_scale * gram, self.diagonal)

    def weight_factor(self, weights: Iterable[Tensor]) -> Tensor | None:
        if not self.weight_precision:
            return None
        return -self.weight_precision / 2 * torch.stack([weight.square().sum() for weight in weights]).sum()
