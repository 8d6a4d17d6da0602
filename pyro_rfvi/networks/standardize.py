"""A fixed first layer for inputs of awkward sizes."""

from collections.abc import Callable, Sequence
from typing import Self

import torch
from torch import Tensor, nn

from ..runtime import FullPrecision, converted


class Standardize(FullPrecision):
    """x → (x - shift) / unit, with buffers of a `shape` that broadcasts to one example.

    In a half-precision network it takes float32, in which inputs such as 2000 ± 1 or 1e6 survive, and rounds after.
    """

    recordable = stackable = True
    shift: Tensor
    unit: Tensor
    rounded: Tensor | None
    """In a half-precision network, an empty tensor of its dtype."""

    def __init__(self, shape: Sequence[int]) -> None:
        super().__init__()
        self.shape = tuple(shape)
        self.register_buffer("shift", torch.zeros(self.shape))
        self.register_buffer("unit", torch.ones(self.shape))
        self.register_buffer("rounded", None, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        x = (x - self.shift) / self.unit
        return x if self.rounded is None else x.to(self.rounded.dtype)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        like = converted(fn, self.shift) if self.rounded is None else fn(self.rounded)
        super()._apply(fn, recurse)
        self.rounded = like if like.dtype.itemsize < 4 else None
        return self


def input_like(network: nn.Module) -> Tensor | None:
    """A tensor with the device and the dtype that the network's inputs need, unless it has no weights."""
    for layer in network.modules():
        if isinstance(layer, Standardize):
            return layer.shift
        for weight in layer._parameters.values():
            if weight is not None:
                return weight
    return None
