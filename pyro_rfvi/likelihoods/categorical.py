import warnings
from collections.abc import Callable, Sequence
from typing import Self

import pyro.distributions as dist
import torch
from torch import Tensor

from ..data import as_columns, check_labels
from ..predictions import ClassPrediction
from .base import ClassWeight, Likelihood
from .grouping import Grouping


class RareClassWarning(UserWarning):
    """Some classes have one example each."""


def warn_of_rare_classes(labels: Tensor, names: Sequence[object] | None = None) -> None:
    """Warn of the classes that occur once among the integer `labels`, by their `names` if there are any."""
    classes, counts = labels.unique(return_counts=True)
    if rare := [label if names is None else names[label] for label in classes[counts == 1].long().tolist()]:
        warnings.warn(f"Classes {rare} have one example each, too few to learn.", RareClassWarning, stacklevel=3)


class Categorical(Likelihood):
    """y ~ Categorical(softmax(f)), for labels from 0 to `num_classes` - 1.

    :param class_weight: a positive weight for each class, by which its examples count in training. That skews the
        probabilities, and calibration restores the true rates.
    """

    recordable = stackable = True
    is_discrete = is_multiclass = True
    class_weight: Tensor | None

    def __init__(self, num_classes: int, class_weight: Sequence[float] | Tensor | None = None) -> None:
        if num_classes < 2:
            raise ValueError(f"Categorical needs at least 2 classes, got {num_classes}; for one logit use Bernoulli.")
        super().__init__(1, num_classes, num_classes)
        weight = None if class_weight is None else _checked_weights(class_weight, num_classes)
        self.register_buffer("class_weight", weight, persistent=False)

    def distribution(self, f: Tensor, scale: Tensor | float = 1.0) -> dist.Categorical:
        return dist.Categorical(logits=self.in_user_units(f, scale))

    def prediction(self, loc: Tensor, variance: Tensor, features: Tensor) -> ClassPrediction:
        return ClassPrediction(loc=loc, variance=variance, features=features)

    def ideal_outputs(self, y: Tensor) -> Tensor:
        return 6 * (torch.nn.functional.one_hot(y.reshape(-1).long(), self.num_outputs) - 1 / self.num_outputs)

    def in_user_units(self, f: Tensor, scale: Tensor | float = 1.0) -> Tensor:
        return f / scale if isinstance(scale, Tensor) or scale != 1 else f

    def conform(self, y: Tensor, f: Tensor) -> Tensor:
        return self._columns(y, f).squeeze(1).to(f.device, torch.int64)

    def check(self, y: Tensor) -> None:
        check_labels(as_columns(y, 1), self.num_outputs)

    def check_learnable(self, y: Tensor) -> None:
        super().check_learnable(y)
        warn_of_rare_classes(y)

    def with_class_weight(self, class_weight: ClassWeight, y: Tensor, sample_weight: Tensor | None) -> Self:
        """Balanced weights are N / (K · N_k), for the K classes that occur. They average 1 over the examples."""
        if isinstance(class_weight, str) and class_weight == "balanced":
            totals = y.reshape(-1).long().bincount(sample_weight, minlength=self.num_outputs)
            class_weight = totals.sum() / (totals.count_nonzero() * totals.where(totals > 0, 1))
        self.class_weight = _checked_weights(class_weight, self.num_outputs)
        return self

    def curvature(self, f: Tensor) -> Tensor:
        probs = self.distribution(f).probs
        return probs * (1 - probs)

    def example_weights(self, y: Tensor) -> Tensor | None:
        return None if self.class_weight is None else self.class_weight[y.long()]

    def skew(self) -> Tensor | None:
        return None if self.class_weight is None else self.class_weight.float().log()

    def grouping(self, targets: Callable[[], Tensor], bins: int) -> Grouping:
        return Grouping(self.num_outputs)


def _checked_weights(class_weight: Sequence[float] | Tensor, num_classes: int) -> Tensor:
    weight = torch.as_tensor(class_weight).float().clone()
    if weight.shape != (num_classes,) or not (weight.isfinite() & (weight > 0)).all():
        raise ValueError(f"class_weight must be {num_classes} positive numbers, got {class_weight}.")
    return weight
