import torch
from torch import Tensor
from torch.nn.functional import normalize, softplus

from ..predictions import Classification, Prediction
from .base import InDistribution, Score, descriptor
from .density import FeatureDensity, log_nearest


class Joint(Score):
    """The default: four terms, each in standard deviations of the held-out examples'::

        ambiguity + near_weight · (direction + relative) + far_weight · softplus(far - far_threshold)

    - ambiguity: log(‖h - mean h‖ / (1 + margin)), where the margin is the top logit less the mean one.
    - direction: the log Mahalanobis distance of h / ‖h‖ from the nearest class.
    - relative: that, less the one from the data as a whole.
    - far: the log Mahalanobis distance of the input's `descriptor` from the nearest class.

    The first three find near OOD inputs, such as new classes. The last is poor at that, so it counts only where it is
    unusual, and then it outweighs them. A regression's score is the last alone, with bins in place of classes.

    :param far_sharpness: the softplus's β.
    """

    reads_channel_stats = True

    def __init__(
        self, near_weight: float = 0.5, far_weight: float = 4.0, far_threshold: float = 2.0, far_sharpness: float = 1.5
    ) -> None:
        super().__init__()
        self.near_weight, self.far_weight = float(near_weight), float(far_weight)
        self.far_threshold, self.far_sharpness = float(far_threshold), float(far_sharpness)
        self.far, self.by_class, self.pooled = FeatureDensity(), FeatureDensity(), FeatureDensity()
        self.mean_features = torch.empty(0)
        self.moments = torch.empty(0)  # each term's mean and standard deviation, (2, 4)

    def fit(self, p: Prediction, data: InDistribution) -> Tensor:
        self.far, far = data.descriptor_density
        if not isinstance(p, Classification):
            return log_nearest(far)
        direction, self.mean_features = normalize(data.features, dim=-1), data.features.mean(0)
        self.by_class, by_class = data.density(direction)
        self.pooled, pooled = data.density(direction, pooled=True)
        terms = self._terms(p, *map(log_nearest, (by_class, pooled, far)))
        self.moments = torch.stack([terms.mean(0), terms.std(0).clamp_min(0.05)])
        return self._sum(terms)

    def forward(self, p: Prediction) -> Tensor:
        far = self.far.log_distance(descriptor(p))
        if not isinstance(p, Classification):
            return far
        direction = normalize(p.features, dim=-1)
        by_class, pooled = self.by_class.log_distance(direction), self.pooled.log_distance(direction)
        return self._sum(self._terms(p, by_class, pooled, far))

    def _terms(self, p: Classification, by_class: Tensor, pooled: Tensor, far: Tensor) -> Tensor:
        logits, size = p.outcome_logits, torch.linalg.vector_norm(p.features - self.mean_features, dim=-1)
        margin = (logits.amax(-1) - logits.mean(-1)).mean(-1)
        ambiguity = size.clamp_min(1e-12).log() - margin.to(size).log1p()
        return torch.stack([ambiguity, by_class, by_class - pooled, far], dim=-1)

    def _sum(self, terms: Tensor) -> Tensor:
        mean, std = self.moments
        ambiguity, direction, relative, far = ((terms - mean) / std).unbind(-1)
        near = ambiguity + self.near_weight * (direction + relative)
        return near + self.far_weight * softplus(far - self.far_threshold, self.far_sharpness)
