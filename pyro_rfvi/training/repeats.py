"""Finding the rows that must stay on one side of a split: copies of one input, and the user's groups."""

import hashlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, Subset

from .. import distributed, inputs
from ..data import Batches, unpack
from ..folders import ImageFolder
from ..inputs import Inputs
from ..modes import seeded
from .examples import Examples, Rows, Tensors

MIN_COMMON = 5
"""The fewest rows of a common input, which is Cochran's rule for a cell of a contingency table."""


def blocks(data: Examples) -> Tensor:
    """Each row's block (N,), numbered by first row. Rows share one if they are linked by copies or by groups."""
    size, keys = len(data), _hashes(data)
    rows = torch.arange(size, device="cpu")
    copies = torch.where(_is_common(data, keys), size + rows, keys.unique(return_inverse=True)[1])
    joined = _components(copies, rows if data.groups is None else data.groups)
    if data.groups is not None and 2 * joined.bincount().max() > size + data.groups.bincount().max():
        joined = _components(rows, data.groups)  # groups that share this many inputs will share them with new ones
    return distributed.gather(joined)[0]  # a Dataset may read differently in each process


def are_copies(held_out: Examples, train: Examples) -> Tensor:
    """Whether each held-out row is a copy of a training row's input."""
    keys = _hashes(train)
    return distributed.gather(torch.isin(_hashes(held_out), keys[~_is_common(train, keys)]))[0]


def _components(first: Tensor, second: Tensor) -> Tensor:
    """The connected components of rows that share an id of either kind. scipy numbers them by their first node."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    size = len(first)
    ids = torch.cat([first, second + first.max() + 1]).numpy() + size
    graph = coo_array((np.ones(2 * size, bool), (np.tile(np.arange(size), 2), ids)), shape=(ids.max() + 1,) * 2)
    return torch.from_numpy(connected_components(graph, directed=False)[1][:size]).long()


def _is_common(data: Examples, keys: Tensor) -> Tensor:
    """Whether each row's input is one that new data will repeat too, so that its rows are no copies.

    That is so if it makes up over a tenth of the data, or if a table of categories would repeat it by chance.
    """
    counts = _counts(keys)
    if counts.max() < MIN_COMMON:
        return counts >= MIN_COMMON
    return ((counts >= MIN_COMMON) & (10 * counts > len(data))) | _recurs_by_chance(data)


def _recurs_by_chance(data: Examples) -> Tensor:
    """Whether independent columns would give each row's input `MIN_COMMON` times. Amounts never coincide."""
    size = len(data)
    expected = torch.full((size,), float(size), device="cpu")
    never = expected < 0
    for column in _columns(data):
        is_amount = column.is_floating_point() and len(column.unique()) ** 2 > size
        expected *= _counts(column) / size
        if is_amount or expected.max() < MIN_COMMON:
            return never
    return (expected >= MIN_COMMON) & (expected < size)


def _counts(values: Tensor) -> Tensor:
    """How often each value occurs, (N,)."""
    _, kinds, counts = values.unique(return_inverse=True, return_counts=True)
    return counts[kinds]


def _columns(data: Examples) -> Iterator[Tensor]:
    """A table's columns, one by one. Other inputs have none."""
    if isinstance(data, Tensors):
        x, rows = data.x, slice(None) if data.rows is None else data.rows
    elif data.shape is not None and len(data.shape) == 1 and None not in data.shape:
        x, rows = inputs.collect(Batches(data.data).unlabelled()), slice(None)
    else:
        return
    if all(tensor.ndim <= 2 for tensor in inputs.tensors(x)):
        for tensor in inputs.tensors(x):
            yield from (column.cpu()[rows] for column in tensor.reshape(len(tensor), -1).T)


def _hashes(data: Examples) -> Tensor:
    """64 bits for each row, (N,), which are equal where the inputs are."""
    with seeded(0, torch.device("cpu")):
        return torch.from_numpy(np.fromiter(_each_hash(data), np.int64))


def _each_hash(data: Examples) -> Iterator[int]:
    if not isinstance(data, Rows):
        return chain.from_iterable(map(_hash_batch, Batches(data.data).unlabelled()))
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
        return lambda row: _hash(dataset.paths[row].read_bytes())
    if type(dataset).__module__ == "torchvision.datasets.folder":
        return lambda row: _hash(Path(dataset.samples[row][0]).read_bytes())
    if type(dataset).__module__ in ("torchvision.datasets.cifar", "torchvision.datasets.mnist"):
        return lambda row: _hash(np.asarray(dataset.data[row]).tobytes())
    return None


@dataclass(frozen=True)
class _Alone(Dataset[int]):
    """The hash of each example in a batch of its own and from one seed, so that copies are padded and cropped alike."""

    dataset: Any
    collate: Callable[[list[Any]], Any]

    def __getitem__(self, row: int) -> int:
        torch.default_generator.manual_seed(0)
        return next(_hash_batch(unpack(self.collate([self.dataset[row]]))[0]))


def _hash_batch(x: Inputs) -> Iterator[int]:
    def as_bytes(tensor: Tensor) -> np.ndarray:
        values = tensor.detach().cpu()
        values = values + 0.0 if values.is_floating_point() else values  # -0.0 becomes 0.0
        return values.contiguous().view(-1).view(torch.uint8).numpy().reshape(len(values), -1)

    parts = [x] if isinstance(x, Tensor) else [x[key] for key in sorted(x)]
    return map(_hash, np.concatenate([as_bytes(part) for part in parts], axis=1))


def _hash(content: Any) -> int:
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest(), signed=True)
