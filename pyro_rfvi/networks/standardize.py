"""A fixed first layer for inputs of awkward sizes."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn


class Standardize(nn.Module):
    """x → (x - shift) / unit, with buffers of a `shape` that broadcasts to one example."""

    shift: Tensor
    unit: Tensor

    def __init__(self, shape: Sequence[int]) -> None:
        super().__init__()
        self.shape = tuple(shape)
        self.register_buffer("shift", torch.zeros(self.shape))
        self.register_buffer("unit", torch.ones(self.shape))

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.shift) / self.unit
