"""The one type that any data argument becomes."""

import copy
import math
from collections.abc import Iterator
from functools import partial
from os import PathLike
from typing import Any, Self, TypeAlias, TypeVar

import torch
from torch import Tensor
from torch.utils.data import DataLoader, DistributedSampler

from ..runtime import distributed
from . import forms, inputs, loaders
from .forms import Data, Preprocess
from .images import is_image
from .inputs import Inputs
from .spec import InputSpec

Batch: TypeAlias = tuple[Inputs, Tensor | None]
Result = TypeVar("Result")


class Batches:
    """Batches (x, y) of tensors, as often as they are asked for. A DataLoader's come in its own order.

    :param preprocess: turns a PIL image into a tensor.
    :param batch_size: for data that is not batched yet; the default depends on an example's size.
    :param classes: the model's class names. An ImageFolder's labels are matched to them by name.
    """

    def __init__(
        self, data: Data, preprocess: Preprocess = None, batch_size: int | None = None, classes: list[str] | None = None
    ) -> None:
        inputs.check_repeatable(data)
        if isinstance(data, str | PathLike | None):
            raise TypeError(f"Expected arrays, a Dataset or a DataLoader, got {data!r}: read the data first.")
        self.source: Any = data
        self.preprocess, self.batch_size, self.classes = preprocess, _checked(batch_size), classes
        self.whole, self.columns = forms.in_memory(data), forms.column_names(data)
        self._sampler = loaders.row_sampler(data)
        self.is_shard = isinstance(self._sampler, DistributedSampler)  # whether other processes hold the other rows
        self.keeps_order = False  # whether a model too reads them in their own order
        self._spec: InputSpec | None = None
        self._on_cpu = True
        self._disorder: loaders.NoFixedOrder | None = None

    def for_model(self, spec: InputSpec, batch_size: int | None, classes: list[str] | None, on_cpu: bool) -> Self:
        """These data as a model reads them: checked, in batches that fit, and a DataLoader's rows once and in order."""
        spec.check_columns(self.columns)
        batches = copy.copy(self)
        batches._spec, batches._on_cpu = spec, on_cpu
        batches.batch_size, batches.classes = _checked(batch_size), classes or self.classes
        if isinstance(self.source, DataLoader) and not self.keeps_order:
            try:
                batches.source = loaders.unshuffled(self.source)
            except loaders.NoFixedOrder as error:  # its draws can still serve as a sample of the data
                batches._disorder = error
        return batches

    def __iter__(self) -> Iterator[tuple[Inputs, Tensor]]:
        numbers = self.class_numbers()
        for x, y in self._read():
            if y is None:
                raise TypeError('These data have no targets: pass (x, y) pairs, or mappings with a "labels" key.')
            yield x, y if numbers is None else numbers[y]

    def complete(self) -> Self:
        """These batches, for a reader that needs every row."""
        if self._disorder is not None:
            raise self._disorder
        return self

    def unlabelled(self) -> Iterator[Inputs]:
        """Every row's inputs. The data need not have targets."""
        return self.complete().drawn()

    def drawn(self) -> Iterator[Inputs]:
        """The inputs, for a reader that a sampler's own draws will serve if it has no fixed order."""
        if isinstance(self.source, list) and self.source and hasattr(self.source[0], "shape"):
            raise TypeError("Got a list of arrays: stack the examples into one, or pass an (x, y) tuple.")
        return (x for x, _ in self._read())

    def targets(self) -> Tensor:
        """All the targets, on the CPU."""
        return torch.cat(self.gather(inputs.collect(y for _, y in self).cpu()))

    def gather(self, result: Result) -> list[Result]:
        """What each process that holds a part of these data found; just `result` if they are all here."""
        return distributed.gather(result) if self.is_shard else [result]

    def class_numbers(self) -> Tensor | None:
        """The model's number for each of the data's own classes, if both have names and they differ."""
        names = None if self.classes is None else forms.class_names(self.source)
        if self.classes is None or names is None or names == self.classes:
            return None
        if unknown := sorted(set(names) - set(self.classes)):
            raise ValueError(f"The model has no classes named {unknown}: leave them out, or pass them as OOD data.")
        return torch.tensor([self.classes.index(name) for name in names], device="cpu")

    def _read(self) -> Iterator[Batch]:
        # A DistributedSampler repeats rows to give all ranks as many, and they must not count twice.
        sampler = self._sampler
        is_padded = isinstance(sampler, DistributedSampler)
        limit = len(range(sampler.rank, len(sampler.dataset), sampler.num_replicas)) if is_padded else math.inf
        count = 0
        for x, y in self._given():
            total = int(min(inputs.count(x), limit - count))
            size = self._size(x) or max(total, 1)
            for start in range(0, total, size):
                inputs.check_shape(x, None if self._spec is None else self._spec.shape)
                rows = slice(start, min(start + size, total))
                yield inputs.take(x, rows), None if y is None else y[rows]
            count += total
        if not count:
            hint = " If they draw on an iterator, it can be read only once: make __iter__ start a new one."
            raise ValueError("The data have no rows." + ("" if self.whole or isinstance(self.source, list) else hint))

    def _given(self) -> Iterator[Batch]:
        if self.whole is not None:
            return iter([self.whole])
        loader: Any = [self.source] if is_image(self.source) else self.source
        if forms.is_dataset(loader):
            # With a generator of its own, the loader leaves the caller's random numbers alone.
            collate_fn, generator = partial(forms.collate, preprocess=self.preprocess), torch.Generator()
            with torch.device("cpu"):  # where it draws its seed
                loader = iter(DataLoader(loader, self.batch_size or 64, collate_fn=collate_fn, generator=generator))
        return map(forms.unpack, loader)

    def _size(self, x: Inputs) -> int | None:
        """The most rows for a batch. A user's own batches are known to fit, unless the model says otherwise."""
        if self._spec is None:
            return self.whole and (self.batch_size or chunk_size(x, self._on_cpu))
        if self.batch_size or not (self.whole or forms.is_dataset(self.source)):
            return self.batch_size or self._spec.chunk_size
        size = chunk_size(x, self._on_cpu)
        return min(size, self._spec.chunk_size or size)


def _checked(batch_size: int | None) -> int | None:
    if batch_size is not None and batch_size < 1:
        raise ValueError(f"batch_size must be at least 1, got {batch_size}.")
    return batch_size


def chunk_size(x: Inputs, on_cpu: bool) -> int:
    """Rows for one forward pass. On a CPU, activations that outgrow the cache take three times as long.

    A GPU gets at least 256 rows to keep it busy, or as many as 2²⁶ numbers allow: 55 colour images of 224 pixels.
    """

    def cost(tensor: Tensor) -> int:  # a token grows into an embedding, and a pixel into channels
        return tensor.shape[1:].numel() * (64 if not tensor.is_floating_point() else 8 if tensor.ndim > 2 else 1)

    per_row = max(sum(map(cost, inputs.tensors(x))), 1)
    rows = min(max(2**20 // per_row, 8), 4096)
    return min(rows if on_cpu else max(8 * rows, 256), max(2**26 // per_row, 1))
