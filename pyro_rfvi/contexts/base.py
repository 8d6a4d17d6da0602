from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor, nn

from ..data import Inputs, inputs
from ..trajectory import Prototypes


@dataclass(frozen=True)
class Points:
    """M points at which a prior is evaluated.

    :param features: shape (M, H).
    :param inputs: the inputs that gave them, or None for a context that works on features.
    :param num_outputs: Q, the number of outputs that the prior is over.
    """

    features: Tensor
    inputs: Inputs | None
    num_outputs: int

    def __len__(self) -> int:
        return self.features.shape[-2]

    def __getitem__(self, rows: slice) -> Self:
        x = None if self.inputs is None else inputs.take(self.inputs, rows)
        return replace(self, features=self.features[rows], inputs=x)


class Context(nn.Module, ABC):
    """Chooses a step's context points. Subclass this to move features, or `InputContext` to make inputs."""

    has_inputs = False

    def new_inputs(self, x: Inputs) -> Inputs | None:
        """Further inputs to send through the backbone, in the same pass as the training batch x."""
        return None

    @abstractmethod
    def points(self, batch: Points, new: Points | None) -> Points:
        """The context points, from the training batch and from the `new_inputs`, if there were any."""

    def guided_by(self, prototypes: Prototypes | None) -> Self:
        """This context as a prior should use it, given that prior's class means if it has any."""
        return self

    def check(self, num_features: int) -> None:
        """Raise if this context cannot work on features of this width."""


class InputContext(Context):
    """A context of new inputs, through which gradients reach the backbone.

    :param size: how many to draw at each step.
    :param with_batch: whether the training batch joins them.
    """

    has_inputs = True

    def __init__(self, size: int = 32, with_batch: bool = False) -> None:
        super().__init__()
        if size < 1:
            raise ValueError(f"size must be at least 1, got {size}.")
        self.size, self.with_batch = size, with_batch

    @abstractmethod
    def new_inputs(self, x: Inputs) -> Inputs:
        """`size` inputs of the same form as the training batch x."""

    def points(self, batch: Points, new: Points | None) -> Points:
        assert new is not None
        if not self.with_batch:
            return new
        features = torch.cat([batch.features, new.features])
        return replace(new, features=features, inputs=inputs.concatenate([batch.inputs, new.inputs]))


def random_rows(x: Inputs, size: int) -> Inputs:
    """`size` random examples, with no more repeats than a small batch forces."""
    order = torch.randperm(max(size, inputs.count(x)), device=inputs.tensors(x)[0].device)
    return inputs.take(x, order[:size] % inputs.count(x))
