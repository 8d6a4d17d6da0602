from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ..likelihoods import Likelihood
from ..predictions import Classification, Prediction
from ..runtime import Configured, attributes_of, settings_of
from ..runtime.fitted import encode
from .density import FeatureDensity


@dataclass(frozen=True)
class InDistribution:
    """The N examples that a score is fitted to: the B held-out ones, and then any that were passed as `familiar=`.

    :param raw: their uncalibrated predictions, with `features` and `channel_stats`.
    :param classes: each one's class, or the bin of its targets, (N,) on the CPU.
    :param blocks: a number for each held-out one, (B,) on the CPU, which related ones share; or None.
    """

    raw: Prediction
    classes: Tensor
    num_held_out: int
    blocks: Tensor | None = None

    @property
    def features(self) -> Tensor:
        return self.raw.features

    def density(self, values: Tensor, pooled: bool = False, standardize: bool = False) -> tuple[FeatureDensity, Tensor]:
        """A Gaussian on values (N, D) for each class, or one if `pooled`, and the leave-one-out d² to each, (B, K)."""
        classes = torch.zeros_like(self.classes) if pooled else self.classes
        return FeatureDensity.fit(values, classes, self.num_held_out, self.blocks, standardize=standardize)

    @cached_property
    def descriptor_density(self) -> tuple[FeatureDensity, Tensor]:
        """The `density` of their `descriptor`s, which `Joint` and the linear discriminant share."""
        return self.density(descriptor(self.raw), standardize=True)


def descriptor(p: Prediction) -> Tensor:
    """A convolutional classifier's channel statistics, and otherwise the features followed by any such statistics."""
    if p.channel_stats is None:
        return p.features
    return p.channel_stats if isinstance(p, Classification) else torch.cat([p.features, p.channel_stats], dim=1)


class Score(Configured, ABC):
    """A number for each input that is higher the further it is out of distribution. Subclass it and write `forward`::

        class Distance(novelty.Score):
            def fit(self, p, data):
                self.centre = data.features.mean(0)
                return self(p)

            def forward(self, p):
                return (p.features - self.centre).norm(dim=1)

        bnn.calibrate(held_out, novelty=Distance())

    Calibration fits a copy of it. That runs in eval mode, and all that it keeps is in the model's `state_dict`.
    """

    reads_channel_stats = False
    """Whether it reads `p.channel_stats`, which cost a hook on each of a few inner layers."""

    @abstractmethod
    def forward(self, p: Prediction) -> Tensor:
        """The score of each input of the calibrated prediction p, (B,)."""

    def fit(self, p: Prediction, data: InDistribution) -> Tensor:
        """Learn from `data`, and return the scores (B,) of its held-out examples, whose calibrated prediction is p.

        They set `is_novel`'s thresholds. So a score that can memorise must leave each example out, with its block.
        """
        return self(p)

    def check(self, likelihood: Likelihood) -> None:
        """Raise if this score cannot read that likelihood's predictions."""

    def get_extra_state(self) -> Tensor:
        return encode(settings_of(self, private=True))

    def pickled(self) -> dict[str, Any]:
        """The attributes that only pickle can hold, such as an estimator from scikit-learn."""
        settings = settings_of(self, private=True)
        return {name: value for name, value in attributes_of(self, private=True).items() if name not in settings}


def checked_score(novelty: Score, likelihood: Likelihood) -> Score:
    if not isinstance(novelty, Score):
        raise TypeError(f"novelty must be an instance such as novelty.Mahalanobis(), got {novelty!r:.50}.")
    novelty.check(likelihood)
    return novelty
