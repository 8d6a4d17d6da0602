"""The forms that a data argument may have, and how to tell them apart."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset, default_collate

from . import inputs
from .images import is_image
from .inputs import Inputs


class Picture(Protocol):
    """A PIL image."""

    def tobytes(self) -> bytes: ...


class Array(Protocol):
    """A tensor, a NumPy array, a data frame or a series."""

    def __array__(self) -> np.ndarray: ...


PerRow: TypeAlias = Array | Sequence[Any]
Data: TypeAlias = Array | Mapping[str, PerRow] | Dataset[Any] | Iterable[Any] | Picture
"""Inputs x, a pair (x, y), a Dataset or list of examples, a DataLoader or list of batches, or PIL images."""

Preprocess: TypeAlias = Callable[[Any], Tensor] | None


def in_memory(data: Any) -> tuple[Inputs, Tensor | None] | None:
    """All of x and y as tensors, if the data are arrays rather than a stream."""
    if type(data) is TensorDataset:
        return unpack(data.tensors)
    if isinstance(data, list | tuple) and data:
        if _is_pair(data):
            return unpack(data)
        return unpack(inputs.as_tensor(data)) if _depth(data) else None
    return unpack(data) if _is_array(data) else None


def is_dataset(data: Any) -> bool:
    """Whether the items are single examples, rather than batches."""
    if isinstance(data, list | tuple):
        return bool(data) and (is_image(data[0]) or _is_example(data[0]))
    return isinstance(data, Dataset) or (hasattr(data, "__getitem__") and hasattr(data, "__len__"))


def unwrapped(data: Any) -> tuple[Any, Tensor | None]:
    """The Dataset inside any plain Subsets, and the rows of it that they pick. A subclass may change the items."""
    if type(data) is not Subset:
        return data, None
    (dataset, rows), picked = unwrapped(data.dataset), torch.as_tensor(data.indices, device="cpu")
    return dataset, picked if rows is None else rows[picked]


def innermost(data: Any) -> Any:
    """The Dataset inside any DataLoader and Subsets."""
    return innermost(data.dataset) if isinstance(data, DataLoader | Subset) else data


def torchvision_name(dataset: Any) -> str | None:
    """Its class's name if that is one of torchvision's own, whose attributes are known to match its items."""
    name = type(dataset).__name__
    return name if getattr(sys.modules.get("torchvision.datasets"), name, None) is type(dataset) else None


def class_names(data: Any) -> list[str] | None:
    """The `classes` of an ImageFolder or the like, also from inside a DataLoader or a Subset."""
    names = getattr(dataset := innermost(data), "classes", None)
    if not isinstance(names, list) or getattr(dataset, "target_transform", None) is not None:
        return None
    return [str(name) for name in names]


def column_names(data: Any) -> list[str] | None:
    """The names of the columns, if the data are a data frame or a pair whose x is one."""
    x = data[0] if isinstance(data, list | tuple) and data else data
    names = getattr(x, "columns", None) if _is_array(x) else None
    return None if names is None else [str(name) for name in names]


def unpack(batch: Any) -> tuple[Inputs, Tensor | None]:
    """Split (x, y), (x,), x or a Hugging Face batch into inputs and targets, as tensors of one length."""
    if isinstance(batch, list | tuple):
        if len(batch) not in (1, 2):
            raise ValueError(f"Expected a batch to be (x, y), got {len(batch)} items; put several inputs in a mapping.")
        x, y = (*batch, None)[:2]
    elif isinstance(batch, Mapping):
        x = dict(batch)
        y = x.pop("labels" if "labels" in x else "label", None)
    else:
        x, y = batch, None
    x = inputs.apply(inputs.as_tensor, x)
    y = None if y is None else inputs.as_tensor(y)
    shapes = [tuple(t.shape) for t in [*inputs.tensors(x), y] if t is not None]
    if () in shapes or len({shape[0] for shape in shapes}) != 1:
        raise ValueError(f"Inputs and targets must have the same number of rows, got shapes {shapes}.")
    return x, y


def collate(examples: list[Any], preprocess: Preprocess) -> Any:
    """Stack examples into a batch, turning PIL images into tensors first."""

    def convert(item: Any) -> Any:
        if isinstance(item, tuple):
            return tuple(map(convert, item))
        if not is_image(item):
            return item
        if preprocess is None:
            raise TypeError(
                "Got PIL images, but the model has no preprocessing: convert them, or fit from a timm name."
            )
        return preprocess(item)

    return default_collate([convert(example) for example in examples])


def _is_example(item: Any) -> bool:
    """Whether the item is a pair (x, y) whose y is a single number, which no batch's is."""
    if not (isinstance(item, tuple) and len(item) == 2):
        return False
    return isinstance(item[1], int | float | str) or getattr(item[1], "ndim", None) == 0


def _is_array(data: Any) -> bool:
    return isinstance(data, Mapping) or (hasattr(data, "__array__") and not is_image(data))


def _depth(data: Any) -> int:
    """The dimensions of a list of numbers, or of such lists; 0 for anything else."""
    if not (isinstance(data, list) and data):
        return 0
    if isinstance(data[0], list):
        return _depth(data[0]) and 1 + _depth(data[0])
    return int(isinstance(data[0], int | float | np.generic))


def _is_pair(data: list[Any] | tuple[Any, ...]) -> bool:
    """Whether these are x and y, rather than two batches or two rows."""
    if len(data) != 2 or isinstance(data[1], Mapping):
        return False
    x, y = data
    if not isinstance(x, list):
        return _is_array(x) or isinstance(x, Iterator)
    if isinstance(data, list):
        return _depth(x) > max(_depth(y), 1)
    return not x or _depth(x) > 0 or (_is_array(x[0]) and not isinstance(x[0], Mapping))
