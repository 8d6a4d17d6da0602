"""Rows that are not independent: copies of one input, and the user's groups."""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain, count
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, get_worker_info

from ..runtime import distributed, seeded
from . import forms, inputs
from .examples import Examples, Rows, Tensors
from .folders import ImageFolder
from .inputs import Inputs

MIN_COMMON = 5
"""The fewest rows of a common input, which is Cochran's rule for a cell of a contingency table."""
MAX_CELLS = 2**23


def blocks(data: Examples) -> Tensor:
    """Each row's block (N,), numbered by first row. Rows share one if they are linked by copies or by groups."""
    joined = _blocks(_hashes(data), _columns(data), data.groups)
    return distributed.gather(joined)[0]  # a Dataset may read differently in each process


def are_copies(held_out: Examples, train: Examples) -> Tensor:
    """Whether each held-out row is a copy of a training row's input."""
    keys = _hashes(train)
    return distributed.gather(torch.isin(_hashes(held_out), keys[~_is_common(keys, _columns(train))]))[0]


def _blocks(keys: Tensor, table: Iterable[Tensor], groups: Tensor | None = None) -> Tensor:
    """`blocks`, from the hashes of the inputs and a table's columns."""
    size = len(keys)
    rows = torch.arange(size, device="cpu")
    copies = torch.where(_is_common(keys, table), size + rows, keys.unique(return_inverse=True)[1])
    joined = _components(copies, rows if groups is None else groups)
    if groups is not None and 2 * joined.bincount().max() > size + groups.bincount().max():
        return _components(rows, groups)  # groups that share this many inputs will share them with new ones
    return joined


def _components(first: Tensor, second: Tensor) -> Tensor:
    """The connected components of rows that share an id of either kind. scipy numbers them by their first node."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    size = len(first)
    ids = torch.cat([first, second + first.max() + 1]).numpy() + size
    graph = coo_array((np.ones(2 * size, bool), (np.tile(np.arange(size), 2), ids)), shape=(ids.max() + 1,) * 2)
    return torch.from_numpy(connected_components(graph, directed=False)[1][:size]).long()


def _is_common(keys: Tensor, table: Iterable[Tensor]) -> Tensor:
    """Whether each row's input is one that new data will repeat too, so that its rows are no copies.

    That is so if it makes up over a tenth of the data, or if a table of categories would repeat it by chance.
    """
    counts = _counts(keys)
    if counts.max() < MIN_COMMON:
        return counts >= MIN_COMMON
    return ((counts >= MIN_COMMON) & (10 * counts > len(keys))) | _recurs_by_chance(table, len(keys))


def _recurs_by_chance(table: Iterable[Tensor], size: int) -> Tensor:
    """Whether independent columns would give each row's input `MIN_COMMON` times. Amounts never coincide."""
    expected = torch.full((size,), float(size), device="cpu")
    never = expected < 0
    for column in table:
        is_amount = column.is_floating_point() and len(column.unique()) ** 2 > size
        expected *= _counts(column) / size
        if is_amount or expected.max() < MIN_COMMON:
            return never
    return (expected >= MIN_COMMON) & (expected < size)


def _counts(values: Tensor) -> Tensor:
    """How often each value occurs, (N,)."""
    _, kinds, counts = values.unique(return_inverse=True, return_counts=True)
    return counts[kinds]


def _as_table(x: Inputs) -> Tensor:
    """The inputs' columns side by side on the CPU, (N, D). Images and the like have none."""
    tensors = inputs.tensors(x)
    if any(tensor.ndim > 2 for tensor in tensors):
        return torch.empty(len(tensors[0]), 0, device="cpu")
    return torch.column_stack([tensor.detach().cpu() for tensor in tensors])


def _columns(data: Examples) -> Iterator[Tensor]:
    """A table's columns, read when they are asked for, as many in a pass as make `MAX_CELLS`."""
    is_table = data.shape is not None and len(data.shape) == 1 and None not in data.shape
    width = max(MAX_CELLS // len(data), 1)
    for start in count(0, width) if is_table or isinstance(data, Tensors) else ():
        table = inputs.collect(_as_table(x)[:, start : start + width].clone() for x in data.data.unlabelled())
        yield from table.T
        if table.shape[1] < width:
            return


class Tally:
    """Finds the copies among batches as they are read, since a second pass might give other rows or another order."""

    def __init__(self) -> None:
        self.keys: list[int] = []
        self.tables: list[Tensor] = []

    def add(self, x: Inputs) -> None:
        self.keys += _hash_rows(x)
        self.tables.append(_as_table(x))

    @staticmethod
    def blocks(parts: list["Tally"]) -> Tensor:
        """The blocks of all the processes' rows."""
        keys = torch.tensor([key for part in parts for key in part.keys], device="cpu")
        tables = [table for part in parts for table in part.tables]
        is_table = len({table.shape[1] for table in tables}) == 1
        return _blocks(keys, torch.cat(tables).T if is_table else ())


def _hash_rows(x: Inputs) -> Iterator[int]:
    """64 bits for each row, which are equal where the inputs are."""

    def as_bytes(tensor: Tensor) -> np.ndarray:
        values = tensor.detach().cpu()
        values = values + 0.0 if values.is_floating_point() else values  # -0.0 becomes 0.0
        return values.contiguous().view(-1).view(torch.uint8).numpy().reshape(len(values), -1)

    parts = [x] if isinstance(x, Tensor) else [x[key] for key in sorted(x)]
    return map(_hash_bytes, np.concatenate([as_bytes(part) for part in parts], axis=1))


def _hash_bytes(content: Any) -> int:
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest(), signed=True)


def _hashes(data: Examples) -> Tensor:
    """64 bits for each row, (N,), which are equal where the inputs are."""
    with seeded(0, torch.device("cpu")):
        return torch.from_numpy(np.fromiter(_each_hash(data), np.int64))


def _each_hash(data: Examples) -> Iterator[int]:
    if not isinstance(data, Rows):
        return chain.from_iterable(map(_hash_rows, data.data.unlabelled()))
    dataset, rows = forms.unwrapped(data.dataset)
    if (stored := _stored(dataset)) is not None:
        return (_hash_bytes(stored(row)) for row in (data.rows if rows is None else rows[data.rows]).tolist())
    options: dict[str, Any] = data.options | {"collate_fn": partial(_hash_examples, data)}
    if options.get("worker_init_fn"):
        options["worker_init_fn"] = partial(_init_worker, data)
    return chain.from_iterable(DataLoader(data.rows.tolist(), data.batch_size or 64, **options))  # type: ignore[arg-type]


def _init_worker(data: Rows, worker: int) -> None:
    """The user's function may open a file on `get_worker_info().dataset`, which must be theirs and not row numbers."""
    object.__setattr__(get_worker_info(), "dataset", data.dataset)
    data.options["worker_init_fn"](worker)


def _hash_examples(data: Rows, rows: list[int]) -> list[int]:
    """Copies must be cropped and padded alike. So each is read from one seed, and a user's collate gets it alone."""

    def example(row: int) -> Any:
        torch.default_generator.manual_seed(0)
        return data.dataset[row]

    collate = data.options["collate_fn"]
    batches = [rows] if getattr(collate, "func", None) is forms.collate else [[row] for row in rows]
    return [key for batch in batches for key in _hash_rows(forms.unpack(collate([*map(example, batch)]))[0])]


def _stored(dataset: Any) -> Callable[[int], bytes] | None:
    """From a row's number to its file or array, for data sets that are known to keep such things."""
    name = forms.torchvision_name(dataset) or ""
    if type(dataset) is ImageFolder:
        return lambda row: dataset.paths[row].read_bytes()
    if name.endswith("Folder"):
        return lambda row: Path(dataset.samples[row][0]).read_bytes()
    if name in ("CIFAR10", "CIFAR100", "MNIST", "FashionMNIST", "KMNIST", "EMNIST", "QMNIST"):
        return lambda row: np.asarray(dataset.data[row]).tobytes()
    return None
