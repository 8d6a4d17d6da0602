from collections.abc import Callable, Sequence

import pyro.distributions as dist
import torch
from torch import Tensor

from ..data.targets import as_columns, check_labels
from ..predictions import ClassPrediction
from .base import Likelihood
from .grouping import Grouping


class Categorical(Likelihood):
    """y ~ Categorical(softmax(f)), for labels from 0 to `num_classes` - 1.

    :param class_weight: a positive weight for each class, by which its examples count in training. That skews the
        probabilities, and calibration restores the true rates.
    """

    recordable = stackable = True
    is_discrete = True
    class_weight: Tensor | None

    def __init__(self, num_classes: int, class_weight: Sequence[float] | Tensor | None = None) -> None:
        if num_classes < 2:
            raise ValueError(f"Categorical needs at least 2 classes, got {num_classes}; for one logit use Bernoulli.")
        super().__init__(1, num_classes, num_classes)
        weight = None if class_weight is None else torch.as_tensor(class_weight).float().clone()
        if weight is not None and (weight.shape != (num_classes,) or not (weight.isfinite() & (weight > 0)).all()):
            raise ValueError(f"class_weight must be {num_classes} positive numbers, got {class_weight}.")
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

    def example_weights(self, y: Tensor) -> Tensor | None:
        return None if self.class_weight is None else self.class_weight[y.long()]

    def skew(self) -> Tensor | None:
        return None if self.class_weight is None else self.class_weight.float().log()

    def grouping(self, targets: Callable[[], Tensor], bins: int) -> Grouping:
        return Grouping(self.num_outputs)
