"""Keeping the digits that a result needs, in half-precision models and on devices that lack float64."""

from collections.abc import Callable
from functools import partial
from typing import Self

import torch
from torch import Tensor, nn


def has_float64(device: torch.device) -> bool:
    return device.type != "mps"


def in_float64(values: Tensor) -> Tensor:
    """The values in float64: on their own device, or on the CPU if that one has no float64. Gradients flow back."""
    return (values if has_float64(values.device) else values.cpu()).double()


def moved_to(values: Tensor, device: torch.device) -> Tensor:
    """The values on `device`, with float64 narrowed to float32 if that device has none. Gradients flow back."""
    return (values.float() if values.dtype == torch.float64 and not has_float64(device) else values).to(device)


def converted(fn: Callable[[Tensor], Tensor], like: Tensor) -> Tensor:
    """An empty tensor with the device and dtype that a module's `_apply(fn)` would give a float32 one beside `like`."""
    return fn(like.new_empty(0, dtype=torch.float32))


class FullPrecision(nn.Module):
    """A module that `.half()` and `.bfloat16()` leave alone. On a device without float64, its float64 becomes float32.

    Half precision is for the backbone: it could not hold a variance above 65,504, or tell 5,000 from 5,002.
    """

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        return super()._apply(keeping_precision(fn), recurse)


def keeping_precision(fn: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """`fn` as a `FullPrecision` module applies it. Nested modules wrap it once, since each wrapper calls it twice."""
    return fn if isinstance(fn, partial) and fn.func is _convert else partial(_convert, fn)


def _convert(fn: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
    if not tensor.is_floating_point():
        return fn(tensor)
    target = converted(fn, tensor)
    tensor = tensor if has_float64(target.device) else tensor.float()
    return tensor.to(target.device) if target.dtype.itemsize < 4 else fn(tensor)
