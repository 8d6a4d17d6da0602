from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Literal, Self, TypeAlias

import pyro.distributions as dist
import torch
from torch import Tensor, nn

from ..data import as_columns, check_finite, check_limit
from ..data.inputs import is_validating
from ..data.limits import MAX_OUTPUTS
from ..predictions import Prediction
from .grouping import Grouping

ClassWeight: TypeAlias = Literal["balanced"] | Sequence[float] | Tensor


class Likelihood(nn.Module, ABC):
    """p(y | f), for targets of `width` columns. With one column, y may be shaped (N,) or (N, 1).

    :param num_functions: how many of the network's outputs priors act on. They come first.
    :param num_outputs: how many outputs the network needs; those after the functions describe noise.
    """

    is_discrete = False
    """Whether the targets are classes or labels, rather than amounts."""
    is_multiclass = False
    """Whether each target is one of several classes, which the outputs' softmax chooses among."""
    has_additive_noise = False
    """Whether `ideal_outputs(y)` is f plus noise, so that ridge regression can fit a last layer."""
    log_noise: Tensor | None
    """With additive noise, the parameter that is its log σ in the units of f, or None if it has none."""

    def __init__(self, width: int, num_functions: int, num_outputs: int) -> None:
        super().__init__()
        if min(width, num_functions) < 1:
            raise ValueError(f"{type(self).__name__} needs at least one output, got {num_functions}.")
        check_limit(num_functions, MAX_OUTPUTS, "classes or outputs", "if labels are identifiers, renumber them from 0")
        self.width, self.num_functions, self.num_outputs = width, num_functions, num_outputs
        self.flat = width == 1

    @abstractmethod
    def distribution(self, f: Tensor, scale: Tensor | float = 1.0) -> dist.TorchDistribution:
        """The distribution of y, with batch (..., B), for outputs f (..., B, Q) and calibration's `scale`."""

    @abstractmethod
    def prediction(self, loc: Tensor, variance: Tensor, features: Tensor) -> Prediction:
        """The predictive distribution when f is a mixture of N(loc, variance), both (S, B, Q)."""

    @abstractmethod
    def ideal_outputs(self, y: Tensor) -> Tensor:
        """Values of the functions, (N, `num_functions`), that would explain y well: what a GP prior is fitted to."""

    def in_user_units(self, f: Tensor, scale: Tensor | float = 1.0) -> Tensor:
        """The functions among the outputs f as users read them: calibrated, and in the targets' units."""
        return f

    def conform(self, y: Tensor, f: Tensor) -> Tensor:
        """Targets as `distribution(f)` scores them. Answers take the shape that they had in training."""
        columns = self._columns(y, f)
        if torch.is_grad_enabled() and self.flat != (y.ndim == 1):  # scoring is not training
            self.flat = y.ndim == 1
        return self._like_targets(columns).to(f)

    def check(self, y: Tensor) -> None:
        """Raise unless y holds valid targets."""
        check_finite(as_columns(y, self.width))

    def check_learnable(self, y: Tensor) -> None:
        """Raise if the valid training targets y (N, `width`) leave nothing to learn, or are beyond the arithmetic."""
        is_constant = (y == y[0]).all(0)
        if self.is_discrete and is_constant.all():
            label = y[0].squeeze().tolist()
            raise ValueError(f"Every label is {label}: a classifier needs examples of at least 2 classes.")
        if not self.is_discrete and is_constant.any():
            column = int(is_constant.nonzero()[0])
            raise ValueError(
                f"Target column {column} is constant, at {y[0, column].item():g}, so there is nothing to learn from "
                "it: check the targets, or drop that column."
            )

    def with_class_weight(self, class_weight: ClassWeight, y: Tensor, sample_weight: Tensor | None) -> Self:
        """Take `fit`'s `class_weight` for the training targets y, in place."""
        raise ValueError(f"class_weight needs class labels, and the likelihood is {type(self).__name__}.")

    def adapt(self, y: Tensor, layer: Tensor) -> Tensor:
        """Take any units from the training targets y, and give the last layer (Q, H + 1) converted to them."""
        return layer

    def initial_bias(self, y: Tensor) -> Tensor | None:
        """A new last layer's bias (Q,) for the training targets y, if outputs near 0 would be far off."""
        return None

    def config(self) -> dict[str, float | str]:
        """The arguments for `type(self)(num_functions, **config)`, which a model file stores beside the tensors."""
        return {}

    def curvature(self, f: Tensor) -> Tensor:
        """The diagonal of the NLL's Hessian in f, (B, ...). It is Var[y] where f is the natural parameter."""
        return self.distribution(f).variance

    def example_weights(self, y: Tensor) -> Tensor | None:
        """How much each example counts in training, (B,); None if all count alike."""
        return None

    def misfit(self, f: Tensor, y: Tensor) -> Tensor:
        """The mean negative log-likelihood, free of the targets' units: what a relative λ is relative to."""
        y = self.conform(y, f)
        log_probs, weights = self.distribution(f).log_prob(y), self.example_weights(y)
        return -(log_probs if weights is None else weights * log_probs).mean(-1, keepdim=True)

    def grouping(self, targets: Callable[[], Tensor], bins: int) -> Grouping:
        """How targets group for the trajectory. `targets` reads them all, if that is needed."""
        y = targets()
        self.check(y)
        return Grouping.of_values(as_columns(y, self.width), bins)

    def strata(self, y: Tensor) -> Tensor:
        """Each target's class, or its bin among ten, (N,) on the CPU."""
        return self.grouping(lambda: y, bins=10)(y)

    def skew(self) -> Tensor | None:
        """What `example_weights` add to the trained logits in theory, (Q,), if anything."""
        return None

    def get_extra_state(self) -> Tensor:
        return torch.tensor(self.flat, device="cpu")

    def set_extra_state(self, state: Tensor) -> None:
        self.flat = bool(state)

    def _columns(self, y: Tensor, f: Tensor) -> Tensor:
        """Targets as (B, `width`)."""
        columns = as_columns(y, self.width, f.shape[-2])
        if is_validating():
            self.check(columns)
        return columns

    def _like_targets(self, values: Tensor) -> Tensor:
        return values.squeeze(-1) if self.flat else values

    def _per_example(self, elementwise: dist.TorchDistribution) -> dist.TorchDistribution:
        return elementwise if self.flat else elementwise.to_event(1)
