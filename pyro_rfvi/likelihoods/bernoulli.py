from collections.abc import Callable

import pyro.distributions as dist
from torch import Tensor

from ..data import as_columns, check_labels
from ..predictions import LabelPrediction
from .base import Likelihood
from .grouping import Grouping


class Bernoulli(Likelihood):
    """y_d ~ Bernoulli(sigmoid(f_d)), for `num_labels` independent labels that are each 0 or 1."""

    recordable = stackable = True
    is_discrete = True

    def __init__(self, num_labels: int = 1) -> None:
        super().__init__(num_labels, num_labels, num_labels)

    def distribution(self, f: Tensor, scale: Tensor | float = 1.0) -> dist.TorchDistribution:
        return self._per_example(dist.Bernoulli(logits=self._like_targets(self.in_user_units(f, scale))))

    def prediction(self, loc: Tensor, variance: Tensor, features: Tensor) -> LabelPrediction:
        return LabelPrediction(loc=loc, variance=variance, features=features, flat=self.flat)

    def ideal_outputs(self, y: Tensor) -> Tensor:
        return 12 * (as_columns(y, self.width).float() - 0.5)

    def in_user_units(self, f: Tensor, scale: Tensor | float = 1.0) -> Tensor:
        return f / scale

    def check(self, y: Tensor) -> None:
        check_labels(as_columns(y, self.width), 2)

    def grouping(self, targets: Callable[[], Tensor], bins: int) -> Grouping:
        return Grouping(2) if self.width == 1 else super().grouping(targets, bins)
