"""A batch of inputs: one tensor, or a mapping of tensors that share their first dimension."""

import inspect
import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import islice
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

Inputs: TypeAlias = Tensor | Mapping[str, Tensor]


def as_tensor(values: Any) -> Tensor:
    """Leave a tensor where it is; copy an array, a data frame or a list of numbers to the CPU."""
    if isinstance(values, Tensor):
        return values
    array = np.array(values, order="C")
    if array.dtype == object and all(issubclass(kind, numbers.Real | np.bool_) for kind in set(map(type, array.flat))):
        array = np.array(array.tolist())  # a data frame that mixes booleans with numbers, or has nullable columns
    if array.dtype.kind == "u" and array.itemsize > 1:
        array = array.astype(np.int64)  # torch can do little with these
    if array.dtype.kind not in "biuf":
        raise TypeError(
            f"Expected numbers, got {type(values).__name__} of dtype {array.dtype}; encode them first, "
            "and fill in any that are missing."
        )
    return torch.from_numpy(array)


def apply(function: Callable[[Any], Tensor], x: Any) -> Inputs:
    """Apply `function` to the tensor, or to each tensor of the mapping."""
    if isinstance(x, Mapping):
        return {key: function(value) for key, value in x.items()}
    return function(x)


def tensors(x: Inputs) -> list[Tensor]:
    return list(x.values()) if isinstance(x, Mapping) else [x]


def count(x: Inputs) -> int:
    """The number of examples."""
    return tensors(x)[0].shape[0]


def describe(x: Inputs) -> str:
    return ", ".join(f"{tensor.dtype} of shape {tuple(tensor.shape)}" for tensor in tensors(x))


def take(x: Inputs, rows: Tensor | slice) -> Inputs:
    return apply(lambda tensor: tensor[rows], x)


def concatenate(batches: Sequence[Any]) -> Inputs:
    first = batches[0]
    if len(batches) == 1:
        return first
    if isinstance(first, Mapping):
        return {key: torch.cat([batch[key] for batch in batches]) for key in first}
    return torch.cat(list(batches))


def collect(batches: Iterable[Any]) -> Any:
    """Concatenate a stream as it comes. Many small live tensors would pin the freed memory between them."""
    stream, merged = iter(batches), []
    while group := list(islice(stream, 64)):
        merged.append(concatenate(group))
    return concatenate(merged)


def move(x: Any, like: Tensor) -> Inputs:
    """Put inputs on the device of `like`, and the floating-point ones in its dtype."""

    def convert(values: Any) -> Tensor:
        tensor = as_tensor(values)
        return tensor.to(like.device, like.dtype if tensor.is_floating_point() else None)

    return apply(convert, x)


def call(network: nn.Module, x: Inputs, weights: dict[str, Tensor] | None = None) -> Any:
    """Run a network on a batch, optionally with `weights` in place of its own.

    A mapping goes in as keywords if `forward` takes them, as Hugging Face's do, and whole otherwise.
    """
    args, keywords = ((), dict(x)) if isinstance(x, Mapping) and _takes(network, x) else ((x,), {})
    if weights is None:
        return network(*args, **keywords)
    return torch.func.functional_call(network, weights, args, keywords)


def _takes(network: nn.Module, keywords: Mapping[str, Tensor]) -> bool:
    try:
        inspect.signature(network.forward).bind(**keywords)
    except TypeError:
        return False
    return True
