from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor

from .prototypes import rows_of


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
