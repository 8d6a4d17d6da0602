"""Reading the data arguments that users pass: a DataLoader, a Dataset or an (x, y) pair."""

import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from os import PathLike
from typing import Any, NamedTuple, Self, TypeAlias, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, DistributedSampler, Subset, TensorDataset, default_collate

from ..runtime import distributed
from . import inputs, loaders
from .images import is_image
from .inputs import Inputs
from .spec import InputSpec

Data: TypeAlias = Any
"""A DataLoader or list of batches, a Dataset, or an (x, y) pair of tensors, arrays or mappings of them."""

Preprocess: TypeAlias = Callable[[Any], Tensor] | None
Result = TypeVar("Result")


class Shard(NamedTuple):
    """One process's part of a data set, of which the other processes hold the rest."""

    data: Data


class Batches:
    """One view of any data argument: batches (x, y) of tensors, as often as they are asked for.

    :param preprocess: turns a PIL image into a tensor.
    :param batch_size: for data that is not batched yet; the default depends on an example's size, and `on_cpu`.
    :param classes: the model's class names. An ImageFolder's labels are matched to them by name.
    """

    def __init__(
        self,
        data: Data,
        preprocess: Preprocess = None,
        batch_size: int | None = None,
        classes: list[str] | None = None,
        on_cpu: bool = True,
    ) -> None:
        inputs.check_repeatable(data)
        if isinstance(data, str | PathLike | None):
            raise TypeError(f"Expected arrays, a Dataset or a DataLoader, got {data!r}: read the data first.")
        if batch_size is not None and batch_size < 1:
            raise ValueError(f"batch_size must be at least 1, got {batch_size}.")
        self._sampler = loaders.row_sampler(data)
        self.is_shard = isinstance(data, Shard) or isinstance(self._sampler, DistributedSampler)
        self.data = data.data if isinstance(data, Shard) else data
        self.preprocess, self.batch_size, self.classes, self.on_cpu = preprocess, batch_size, classes, on_cpu
        self.whole = in_memory(self.data)

    def __iter__(self) -> Iterator[tuple[Inputs, Tensor]]:
        numbers = self._class_numbers()
        for x, y in self._read():
            if y is None:
                raise TypeError('These data have no targets: pass (x, y) pairs, or mappings with a "labels" key.')
            yield x, y if numbers is None else numbers[y]

    def gather(self, result: Result) -> list[Result]:
        """What each process that holds a part of these data found; just `result` if they are all here."""
        return distributed.gather(result) if self.is_shard else [result]

    def unlabelled(self) -> Iterator[Inputs]:
        """The inputs alone; the data need not have targets."""
        if isinstance(self.data, list) and self.data and hasattr(self.data[0], "shape"):
            raise TypeError("Got a list of arrays: stack the examples into one, or pass an (x, y) tuple.")
        return (x for x, _ in self._read())

    def targets(self) -> Tensor:
        """All the targets, on the CPU."""
        return torch.cat(self.gather(inputs.collect(y for _, y in self).cpu()))

    def _class_numbers(self) -> Tensor | None:
        """The model's number for each of the data's own classes, if both have names and they differ."""
        names = None if self.classes is None else class_names(self.data)
        if self.classes is None or names is None or names == self.classes:
            return None
        if unknown := sorted(set(names) - set(self.classes)):
            raise ValueError(f"The model has no classes named {unknown}: leave them out, or pass them as foreign data.")
        return torch.tensor([self.classes.index(name) for name in names], device="cpu")

    def _read(self) -> Iterator[tuple[Inputs, Tensor | None]]:
        # A DistributedSampler repeats rows to give all ranks as many, and they must not count twice.
        sampler: Any = self._sampler
        is_padded = isinstance(sampler, DistributedSampler)
        limit = len(range(sampler.rank, len(sampler.dataset), sampler.num_replicas)) if is_padded else math.inf
        count = 0
        for x, y in self._source():
            if count + inputs.count(x) > limit:
                rows = slice(int(limit - count))
                x, y = inputs.take(x, rows), None if y is None else y[rows]
            if inputs.count(x):
                count += inputs.count(x)
                yield x, y
        if not count:
            hint = " If they draw on an iterator, it can be read only once: make __iter__ start a new one."
            raise ValueError("The data have no rows." + ("" if self.whole or isinstance(self.data, list) else hint))

    def _source(self) -> Iterator[tuple[Inputs, Tensor | None]]:
        if self.whole is not None:
            x, y = self.whole
            yield from _pieces(x, y, self._size(x))
            return
        loader: Any = [self.data] if is_image(self.data) else self.data
        if is_dataset(loader):
            # With a generator of its own, the loader leaves the caller's random numbers alone.
            collate_fn, generator = partial(collate, preprocess=self.preprocess), torch.Generator()
            with torch.device("cpu"):  # where it draws its seed
                loader = iter(DataLoader(loader, self.batch_size or 64, collate_fn=collate_fn, generator=generator))
        yield from map(unpack, loader)

    def _size(self, x: Inputs) -> int:
        return self.batch_size or chunk_size(x, self.on_cpu)


class EvaluationBatches(Batches):
    """Batches for a model's answers: a DataLoader gives each of its rows once and in order, and large ones are cut up.

    :param spec: what the model takes. `batch_size` overrides its `chunk_size`.
    """

    def __init__(self, *args: Any, spec: InputSpec) -> None:
        super().__init__(*args)
        check_columns(self.data, spec.columns)
        self.shape, self.limit = spec.shape, spec.chunk_size
        self.disorder: loaders.NoFixedOrder | None = None
        if isinstance(self.data, DataLoader):
            try:
                self.data = loaders.unshuffled(self.data)
            except loaders.NoFixedOrder as error:  # its draws can still serve as a sample of the data
                self.disorder = error

    def complete(self) -> Self:
        """These batches, for a reader that needs every row."""
        if self.disorder is not None:
            raise self.disorder
        return self

    def unlabelled(self) -> Iterator[Inputs]:
        return self.complete().drawn()

    def drawn(self) -> Iterator[Inputs]:
        """The inputs, for a reader that a sampler's own draws will serve if it has no fixed order."""
        return super().unlabelled()

    def _source(self) -> Iterator[tuple[Inputs, Tensor | None]]:
        batches = super()._source()
        for x, y in batches if self.whole is not None else self._cut(batches):
            inputs.check_shape(x, self.shape)
            yield x, y

    def _cut(self, batches: Iterator[tuple[Inputs, Tensor | None]]) -> Iterator[tuple[Inputs, Tensor | None]]:
        is_ours = is_dataset(self.data)  # a user's own batches are known to fit, unless the model says otherwise
        for x, y in batches:
            size = self._size(x) if is_ours else self.batch_size or self.limit
            yield from _pieces(x, y, size) if size else [(x, y)]

    def _size(self, x: Inputs) -> int:
        size = super()._size(x)
        return size if self.batch_size or not self.limit else min(size, self.limit)


def _pieces(x: Inputs, y: Tensor | None, size: int) -> Iterator[tuple[Inputs, Tensor | None]]:
    for start in range(0, inputs.count(x), size):
        rows = slice(start, start + size)
        yield inputs.take(x, rows), None if y is None else y[rows]


def chunk_size(x: Inputs, on_cpu: bool) -> int:
    """Rows for one forward pass. On a CPU, activations that outgrow the cache take three times as long.

    A GPU gets at least 256 rows to keep it busy, or as many as 2²⁶ numbers allow: 55 colour images of 224 pixels.
    """

    def cost(tensor: Tensor) -> int:  # a token grows into an embedding, and a pixel into channels
        return tensor.shape[1:].numel() * (64 if not tensor.is_floating_point() else 8 if tensor.ndim > 2 else 1)

    per_row = max(sum(map(cost, inputs.tensors(x))), 1)
    rows = min(max(2**20 // per_row, 8), 4096)
    return min(rows if on_cpu else max(8 * rows, 256), max(2**26 // per_row, 1))


def in_memory(data: Data) -> tuple[Inputs, Tensor | None] | None:
    """All of x and y as tensors, if the data are arrays rather than a stream."""
    if type(data) is TensorDataset:
        return unpack(data.tensors)
    if isinstance(data, list | tuple) and data:
        if _is_pair(data):
            return unpack(data)
        return unpack(inputs.as_tensor(data)) if _depth(data) else None
    return unpack(data) if _is_array(data) else None


def is_dataset(data: Data) -> bool:
    """Whether the items are single examples, rather than batches."""
    if isinstance(data, list | tuple):
        return bool(data) and (is_image(data[0]) or _is_example(data[0]))
    return isinstance(data, Dataset) or (hasattr(data, "__getitem__") and hasattr(data, "__len__"))


def class_names(data: Data) -> list[str] | None:
    """The `classes` of an ImageFolder or the like, also from inside a DataLoader or a Subset."""
    while isinstance(data, DataLoader | Subset):
        data = data.dataset
    names = getattr(data, "classes", None)
    if not isinstance(names, list) or getattr(data, "target_transform", None) is not None:
        return None
    return [str(name) for name in names]


def column_names(data: Data) -> list[str] | None:
    """The names of the columns, if the data are a data frame or a pair whose x is one."""
    x = data[0] if isinstance(data, list | tuple) and data else data
    names = getattr(x, "columns", None) if _is_array(x) else None
    return None if names is None else [str(name) for name in names]


def check_columns(data: Data, expected: list[str] | None) -> None:
    """Raise if the data are a frame whose columns are not those of training. A network reads them by position."""
    names = None if expected is None else column_names(data)
    if names is not None and names != expected:
        raise ValueError(
            f"The model was trained on the columns {expected!s:.200}, got {names!s:.200}: "
            "select them in that order, as frame[model.input_spec.columns] does."
        )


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


def _is_array(data: Data) -> bool:
    return isinstance(data, Mapping) or (hasattr(data, "__array__") and not is_image(data))


def _depth(data: Data) -> int:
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
