"""Keeping the digits that a result needs, in half-precision models and on devices that lack float64."""

from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor, nn


def has_float64(device: torch.device) -> bool:
    return device.type != "mps"


def in_float64(values: Tensor) -> Tensor:
    """The values in float64: on their own device, or on the CPU if that one has no float64. Gradients flow back."""
    return (values if has_float64(values.device) else values.cpu()).double()


def needs_float64(values: Tensor) -> bool:
    """Whether float32 would round away a column's differences, as in 1e9 ± 100, or could not hold its variance."""
    std, mean = torch.std_mean(values.cpu().double(), 0, correction=0)
    unit = torch.where(std > 0, std, torch.where(mean != 0, mean.abs(), 1.0))
    return bool(((mean.abs() > 1e5 * unit) | (unit.log10().abs() > 8)).any())


class FullPrecision(nn.Module):
    """A module that `.half()` and `.bfloat16()` leave alone. On a device without float64, its float64 becomes float32.

    Half precision is for the backbone: it could not hold a variance above 65,504, or tell 5,000 from 5,002.
    """

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def convert(tensor: Tensor) -> Tensor:
            if not tensor.is_floating_point():
                return fn(tensor)
            target = fn(tensor.new_empty(0, dtype=torch.float32))
            tensor = tensor if has_float64(target.device) else tensor.float()
            return tensor.to(target.device) if target.dtype.itemsize < 4 else fn(tensor)

        return super()._apply(convert, recurse)
