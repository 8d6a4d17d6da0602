from torch import Tensor

from ..predictions import Prediction
from .base import InDistribution, Score
from .density import FeatureDensity, log_nearest


class Mahalanobis(Score):
    """log(1 + d²), for the Mahalanobis distance d from the features to the nearest class's mean (Lee et al., 2018).

    The classes share one covariance. In a regression, ten bins of the targets take their place.
    """

    def __init__(self) -> None:
        super().__init__()
        self.density = FeatureDensity()

    def fit(self, p: Prediction, data: InDistribution) -> Tensor:
        self.density, squared = data.density(data.features)
        return log_nearest(squared)

    def forward(self, p: Prediction) -> Tensor:
        return self.density.log_distance(p.features)
