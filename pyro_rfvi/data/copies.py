"""Rows that are not independent: copies of one input, and the user's groups."""

import hashlib
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from . import inputs
from .inputs import Inputs

MIN_COMMON = 5
"""The fewest rows of a common input, which is Cochran's rule for a cell of a contingency table."""


def blocks(keys: Tensor, table: Iterable[Tensor], groups: Tensor | None = None) -> Tensor:
    """Each row's block (N,), numbered by first row. Rows share one if they are linked by copies or by groups.

    :param keys: the hashes of the inputs, and `table` their `columns`.
    """
    size = len(keys)
    rows = torch.arange(size, device="cpu")
    copies = torch.where(is_common(keys, table), size + rows, keys.unique(return_inverse=True)[1])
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


def is_common(keys: Tensor, table: Iterable[Tensor]) -> Tensor:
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


def columns(x: Inputs) -> Iterator[Tensor]:
    """A table's columns, one by one and on the CPU. Other inputs have none."""
    if all(tensor.ndim <= 2 for tensor in inputs.tensors(x)):
        for tensor in inputs.tensors(x):
            yield from (column.cpu() for column in tensor.reshape(len(tensor), -1).T)


class Tally:
    """Finds the copies among batches as they are read, since a second pass might give other rows or another order."""

    def __init__(self) -> None:
        self.keys: list[int] = []
        self.tables: list[Tensor] = []

    def add(self, x: Inputs) -> None:
        self.keys += hash_rows(x)
        if all(tensor.ndim <= 2 for tensor in inputs.tensors(x)):
            self.tables.append(torch.column_stack([tensor.detach().cpu() for tensor in inputs.tensors(x)]))

    @staticmethod
    def blocks(parts: list["Tally"]) -> Tensor:
        """The blocks of all the processes' rows."""
        keys = torch.tensor([key for part in parts for key in part.keys], device="cpu")
        tables = [table for part in parts for table in part.tables]
        is_table = len({table.shape[1] for table in tables}) == 1
        return blocks(keys, columns(torch.cat(tables)) if is_table else ())


def hash_rows(x: Inputs) -> Iterator[int]:
    """64 bits for each row, which are equal where the inputs are."""

    def as_bytes(tensor: Tensor) -> np.ndarray:
        values = tensor.detach().cpu()
        values = values + 0.0 if values.is_floating_point() else values  # -0.0 becomes 0.0
        return values.contiguous().view(-1).view(torch.uint8).numpy().reshape(len(values), -1)

    parts = [x] if isinstance(x, Tensor) else [x[key] for key in sorted(x)]
    return map(hash_bytes, np.concatenate([as_bytes(part) for part in parts], axis=1))


def hash_bytes(content: Any) -> int:
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest(), signed=True)
