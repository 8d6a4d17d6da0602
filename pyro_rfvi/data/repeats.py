"""Finding the rows that must stay on one side of a split: copies of one input, and the user's groups."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, Subset

from ..runtime import distributed
from ..runtime.modes import seeded
from . import copies, inputs
from .batches import Batches, unpack
from .examples import Examples, Rows, Tensors
from .folders import ImageFolder


def blocks(data: Examples) -> Tensor:
    """Each row's block (N,), numbered by first row. Rows share one if they are linked by copies or by groups."""
    joined = copies.blocks(_hashes(data), _columns(data), data.groups)
    return distributed.gather(joined)[0]  # a Dataset may read differently in each process


def are_copies(held_out: Examples, train: Examples) -> Tensor:
    """Whether each held-out row is a copy of a training row's input."""
    keys = _hashes(train)
    return distributed.gather(torch.isin(_hashes(held_out), keys[~copies.is_common(keys, _columns(train))]))[0]


def _columns(data: Examples) -> Iterator[Tensor]:
    """A table's columns, read when they are asked for."""
    if isinstance(data, Tensors):
        yield from (column if data.rows is None else column[data.rows] for column in copies.columns(data.x))
    elif data.shape is not None and len(data.shape) == 1 and None not in data.shape:
        yield from copies.columns(inputs.collect(Batches(data.data).unlabelled()))


def _hashes(data: Examples) -> Tensor:
    """64 bits for each row, (N,), which are equal where the inputs are."""
    with seeded(0, torch.device("cpu")):
        return torch.from_numpy(np.fromiter(_each_hash(data), np.int64))


def _each_hash(data: Examples) -> Iterator[int]:
    if not isinstance(data, Rows):
        return chain.from_iterable(map(copies.hash_rows, Batches(data.data).unlabelled()))
    if (stored := _hash_stored(data.dataset)) is not None:
        return map(stored, data.rows.tolist())
    alone = _Alone(data.dataset, data.options["collate_fn"])
    options: dict[str, Any] = data.options | {"collate_fn": list}
    return chain.from_iterable(DataLoader(alone, 64, sampler=data.rows.tolist(), **options))


def _hash_stored(dataset: Any) -> Callable[[int], int] | None:
    """From a row's number to the hash of its file or array, for data sets that are known to keep such things."""
    if type(dataset) is Subset:
        stored = _hash_stored(dataset.dataset)
        return stored and (lambda row: stored(int(dataset.indices[row])))
    if type(dataset) is ImageFolder:
        return lambda row: copies.hash_bytes(dataset.paths[row].read_bytes())
    if type(dataset).__module__ == "torchvision.datasets.folder":
        return lambda row: copies.hash_bytes(Path(dataset.samples[row][0]).read_bytes())
    if type(dataset).__module__ in ("torchvision.datasets.cifar", "torchvision.datasets.mnist"):
        return lambda row: copies.hash_bytes(np.asarray(dataset.data[row]).tobytes())
    return None


@dataclass(frozen=True)
class _Alone(Dataset[int]):
    """The hash of each example in a batch of its own and from one seed, so that copies are padded and cropped alike."""

    dataset: Any
    collate: Callable[[list[Any]], Any]

    def __getitem__(self, row: int) -> int:
        torch.default_generator.manual_seed(0)
        return next(copies.hash_rows(unpack(self.collate([self.dataset[row]]))[0]))
