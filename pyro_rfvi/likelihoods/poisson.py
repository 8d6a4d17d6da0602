import pyro.distributions as dist
from torch import Tensor

from ..data import as_columns, check_counts, check_limit
from ..data.limits import MAX_COUNT
from ..predictions import CountPrediction
from .base import Likelihood


class Poisson(Likelihood):
    """y_d ~ Poisson(exp(f_d)), for `num_outputs` counts. It has no noise level for calibration to scale."""

    recordable = stackable = True

    def __init__(self, num_outputs: int = 1) -> None:
        super().__init__(num_outputs, num_outputs, num_outputs)

    def distribution(self, f: Tensor, scale: Tensor | float = 1.0) -> dist.TorchDistribution:
        return self._per_example(dist.Poisson(self._like_targets(f).exp()))

    def prediction(self, loc: Tensor, variance: Tensor, features: Tensor) -> CountPrediction:
        return CountPrediction(loc=loc, variance=variance, features=features, flat=self.flat)

    def ideal_outputs(self, y: Tensor) -> Tensor:
        return (as_columns(y, self.width) + 0.5).log()

    def check(self, y: Tensor) -> None:
        check_counts(as_columns(y, self.width))

    def check_learnable(self, y: Tensor) -> None:
        super().check_learnable(y)
        check_limit(int(y.max().item()), MAX_COUNT, "as a count", "use Gaussian for such amounts")

    def initial_bias(self, y: Tensor) -> Tensor:
        """The log of the mean count. From a rate of 1, large counts would throw the first steps far off."""
        return as_columns(y, self.width).double().mean(0).clamp_min(1e-3).log()
