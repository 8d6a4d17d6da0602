"""One score for how strange an input is, from four signs of it."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor
from torch.nn.functional import normalize, softplus

from .density import FeatureDensity, log_nearest

DIRECTION_WEIGHT, FAR_WEIGHT, FAR_THRESHOLD, FAR_SHARPNESS = 0.5, 4.0, 2.0, 1.5


class Signs(Protocol):
    """What novelty reads from a `Prediction`."""

    @property
    def features(self) -> Tensor: ...

    @property
    def appearance(self) -> Tensor: ...

    @property
    def margin(self) -> Tensor | None: ...


@dataclass(frozen=True)
class Novelty:
    """ambiguity + (direction + relative) / 2 + 4 · softplus(far - 2), each in standard deviations of held-out data.

    - ambiguity, log(‖h - mean h‖ / (1 + margin)): the features are large, and yet favour no class.
    - direction: the distance of h / ‖h‖ from the nearest class.
    - relative: that distance, less the one from the data as a whole.
    - far: the distance of the input's `appearance` from familiar ones.

    The first three find new classes that look like the known ones. The last is poor at that, so it counts only where
    it is unusual, and then it outweighs them. A regression has no classes, and its novelty is the last alone.

    :param of_classes: the density of h's direction for each class, and `of_all` that for all the data.
    :param usual: (2, 4), the mean and the standard deviation of each sign.
    """

    of_appearance: FeatureDensity
    of_classes: FeatureDensity | None = None
    of_all: FeatureDensity | None = None
    mean_features: Tensor | None = None
    usual: Tensor | None = None

    def __call__(self, p: Signs) -> Tensor:
        far = self.of_appearance.log_distance(p.appearance)
        if self.of_classes is None or self.of_all is None:
            return far
        direction = normalize(p.features, dim=-1)
        to_classes, to_all = self.of_classes.log_distance(direction), self.of_all.log_distance(direction)
        return self._joined(_signs(p, self.mean_features, to_classes, to_all, far))

    @classmethod
    def fit(
        cls,
        p: Signs,
        features: Tensor,
        groups: Tensor,
        of_appearance: FeatureDensity,
        far: Tensor,
        blocks: Tensor | None,
    ) -> tuple["Novelty", Tensor]:
        """The score, and its value for the held-out examples of p, each left out of the densities with its block.

        :param features: those of p, followed by any other familiar ones; `groups` are their groups.
        :param far: the held-out examples' distances under `of_appearance`.
        """
        if p.margin is None:
            return cls(of_appearance), far
        direction, mean = normalize(features, dim=-1), features.mean(0)
        of_classes, to_classes = FeatureDensity.fit(direction, groups, len(far), blocks)
        of_all, to_all = FeatureDensity.fit(direction, torch.zeros_like(groups), len(far), blocks)
        signs = _signs(p, mean, log_nearest(to_classes), log_nearest(to_all), far)
        usual = torch.stack([signs.mean(0), signs.std(0).clamp_min(0.05)])
        novelty = cls(of_appearance, of_classes, of_all, mean, usual)
        return novelty, novelty._joined(signs)

    def _joined(self, signs: Tensor) -> Tensor:
        assert self.usual is not None
        ambiguity, direction, relative, far = ((signs - self.usual[0]) / self.usual[1]).unbind(-1)
        near = ambiguity + DIRECTION_WEIGHT * (direction + relative)
        return near + FAR_WEIGHT * softplus(far - FAR_THRESHOLD, FAR_SHARPNESS)


def _signs(p: Signs, mean_features: Tensor | None, to_classes: Tensor, to_all: Tensor, far: Tensor) -> Tensor:
    assert p.margin is not None and mean_features is not None
    size = torch.linalg.vector_norm(p.features - mean_features, dim=-1)
    ambiguity = size.clamp_min(1e-12).log() - p.margin.to(size).log1p()
    return torch.stack([ambiguity, to_classes, to_classes - to_all, far], dim=-1)
