"""A batch of inputs: one tensor, or a mapping of tensors that share their first dimension."""

import inspect
import numbers
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, TypeAlias

import numpy as np
import pyro
import torch
from torch import Tensor, nn

from ..runtime import in_float64
from .limits import MAX_INPUT

Inputs: TypeAlias = Tensor | Mapping[str, Tensor]
Shape: TypeAlias = list[int | None]
"""The shape of one example, with None for a size that may vary."""

_ENCODE = (
    "encode labels as 0, 1, 2..., as np.unique(y, return_inverse=True) does, and other columns as numbers. "
    "RFVIClassifier and RFVIRegressor take tables as they are."
)


def as_tensor(values: Any) -> Tensor:
    """Leave a tensor where it is; copy an array, a data frame or a list of numbers to the CPU."""
    if isinstance(values, Tensor):
        return values
    check_repeatable(values)
    try:
        array = np.array(values, order="C")
    except ValueError as error:
        raise ValueError("The rows differ in length or shape: pad or crop them to one.") from error
    if array.dtype == object:  # a data frame that mixes booleans with numbers, or has nullable columns
        array = _from_objects(array)
    if array.dtype.kind == "u" and array.itemsize > 1:
        array = array.astype(np.int64)  # torch can do little with these
    if array.dtype.kind not in "biuf":
        example = f", such as {array.item(0)!r}" if array.size else ""
        raise TypeError(f"Expected numbers, got {array.dtype} values{example}: {_ENCODE}")
    return torch.from_numpy(array)


def _from_objects(array: np.ndarray) -> np.ndarray:
    kinds = {kind for kind in set(map(type, array.flat)) if not issubclass(kind, numbers.Real | np.bool_)}
    if not kinds:
        return np.array(array.tolist()).reshape(array.shape)
    index, value = next((index, value) for index, value in enumerate(array.flat) if type(value) in kinds)
    is_missing = value is None or value is getattr(sys.modules.get("pandas"), "NA", None)
    remedy = "fill in missing values, or drop those rows." if is_missing else _ENCODE
    row = index // np.atleast_1d(array)[:1].size
    raise TypeError(f"Expected numbers, got {value!r:.50} in row {row}: {remedy}")


def check_repeatable(data: Any) -> None:
    if isinstance(data, Iterator):
        raise TypeError(
            f"A {type(data).__name__} can be read only once: pass a list, an array, a Dataset or a DataLoader."
        )


def check_values(x: Inputs, first_row: int | None = None) -> None:
    """Raise unless the batch has rows, and all its values are finite and of a size that can be squared.

    :param first_row: the batch's place in the data, if known.
    """
    if not count(x):
        raise ValueError("The data have no rows.")
    for tensor in tensors(x):
        if not tensor.is_floating_point() or torch.linalg.vector_norm(tensor).item() <= MAX_INPUT:
            continue
        tensor = in_float64(tensor)
        wrong = ~(tensor.abs() <= MAX_INPUT)
        if wrong.any():
            row = int(wrong.nonzero()[0, 0])
            place = f"row {row} of a batch" if first_row is None else f"row {first_row + row}"
            raise ValueError(
                f"The inputs hold {tensor[wrong][0].item():g} in {place}, which is not finite or is beyond "
                f"±{MAX_INPUT:g}: fill in NaN and infinite values, rescale huge ones, or drop those rows."
            )


def shape_of(x: Inputs) -> Shape | None:
    """What later inputs must be like. Tokens may come in any number, and a mapping is the network's affair."""
    if not isinstance(x, Tensor):
        return None
    return [None] if x.ndim == 2 and not x.is_floating_point() else list(x.shape[1:])


def common_shape(shapes: Sequence[Any]) -> Shape | None:
    """The narrowest shape that admits all of these."""
    if None in shapes or len(set(map(len, shapes))) > 1:
        return None
    return [sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*shapes, strict=True)]


def check_shape(x: Inputs, shape: Shape | None) -> None:
    """Raise unless a model that was trained on examples of this `shape` can take the batch x.

    Many networks run on the wrong shape without a word. Of a sequence's two sizes, one may change: its length.
    """
    if isinstance(x, Tensor) and shape is not None:
        changes = sum(size not in (None, got) for size, got in zip(shape, x.shape[1:], strict=False))
        if x.ndim != len(shape) + 1 or changes > (len(shape) == 2):
            expected = ", ".join(["N", *("any" if size is None else str(size) for size in shape)])
            raise ValueError(
                f"The model was trained on inputs of shape ({expected}), got a batch of {tuple(x.shape)}: give them "
                "that size and order of dimensions, and a single example a first dimension of 1."
            )


def is_validating() -> bool:
    """Whether a training step may read values to check them. That waits for the GPU, so it follows Pyro's switch."""
    return pyro.distributions.is_validation_enabled() and not torch.jit.is_tracing()


def check_step(x: Any) -> None:
    """Check a batch in the user's own loop, before it reaches the weights or BatchNorm's statistics."""
    if is_validating():
        check_values(apply(as_tensor, x))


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


def call(network: nn.Module, x: Inputs) -> Any:
    """Run a network on a batch.

    A mapping goes in as keywords if `forward` takes them, as Hugging Face's do, and whole otherwise.
    """
    return network(**x) if isinstance(x, Mapping) and _takes(network, x) else network(x)


def _takes(network: nn.Module, keywords: Mapping[str, Tensor]) -> bool:
    try:
        inspect.signature(network.forward).bind(**keywords)
    except TypeError:
        return False
    return True
