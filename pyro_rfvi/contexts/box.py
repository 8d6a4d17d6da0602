import math

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from ..data import Inputs, inputs
from .base import InputContext


class Box(InputContext):
    """Inputs drawn uniformly from a box, which suits a few dimensions.

    :param low, high: the corners, as numbers or as tensors that broadcast to one input. By default the box is
        the batch's range, widened by `margin` times its width on each side.
    """

    recordable = True
    low: Tensor | None
    high: Tensor | None

    def __init__(
        self,
        low: ArrayLike | None = None,
        high: ArrayLike | None = None,
        *,
        margin: float = 0.5,
        size: int = 32,
        with_batch: bool = False,
    ) -> None:
        super().__init__(size, with_batch)
        if (low is None) != (high is None):
            raise ValueError("Box needs both corners, low and high, or neither.")
        low, high = (None if corner is None else inputs.as_tensor(corner).clone() for corner in (low, high))
        if low is not None and high is not None and not ((low <= high) & low.isfinite() & high.isfinite()).all():
            raise ValueError(f"Box needs finite corners with low <= high, got {low} and {high}.")
        if not 0 <= margin < math.inf:
            raise ValueError(f"margin must be a number from 0 up, got {margin}.")
        self.margin = margin
        self.register_buffer("low", low)
        self.register_buffer("high", high)

    def new_inputs(self, x: Inputs) -> Inputs:
        if not any(tensor.is_floating_point() for tensor in inputs.tensors(x)):
            raise TypeError("Box needs floating-point inputs; for tokens use Corrupted or External.")
        # Integer entries of a mapping, such as masks, are copied from the batch.
        copied = torch.arange(self.size, device=inputs.tensors(x)[0].device) % inputs.count(x)
        return inputs.apply(lambda tensor: self._uniform(tensor) if tensor.is_floating_point() else tensor[copied], x)

    def _uniform(self, x: Tensor) -> Tensor:
        position = x.new_empty(self.size, *x.shape[1:])
        if self.low is None or self.high is None:
            return torch.lerp(x.amin(0), x.amax(0), position.uniform_(-self.margin, 1 + self.margin))
        try:
            low, high = self.low.expand(x.shape[1:]), self.high.expand(x.shape[1:])
        except RuntimeError:
            raise ValueError(
                f"Box's corners have shapes {tuple(self.low.shape)} and {tuple(self.high.shape)}: give them the shape "
                f"of one input, {tuple(x.shape[1:])}."
            ) from None
        return torch.lerp(low.to(x), high.to(x), position.uniform_())
