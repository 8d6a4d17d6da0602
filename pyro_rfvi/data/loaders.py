"""A DataLoader as prediction and scoring read it: each of its rows once, in a fixed order."""

import copy
from collections.abc import Iterable, Sequence
from statistics import median_high
from typing import Any

import torch
from torch.utils import data as torch_data
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

from ..runtime import seeded
from . import inputs


class NoFixedOrder(ValueError):
    """A sampler's rows cannot be told from what it draws."""


def row_sampler(data: Any) -> Any:
    """What picks a DataLoader's rows, also from inside a `BatchSampler`; None for other data."""
    batches = getattr(data, "batch_sampler", None)
    sampler = getattr(data, "sampler", None) if batches is None else batches
    return getattr(sampler, "sampler", sampler)


def unshuffled(loader: DataLoader[Any]) -> DataLoader[Any]:
    """The loader without shuffling, resampling or `drop_last`. It keeps its class, collate function and workers."""
    changes: dict[str, Any] = {"drop_last": False, "in_order": True}
    if isinstance(loader.dataset, torch_data.IterableDataset):
        changes["num_workers"] = min(loader.num_workers, 1)  # several take turns, or each repeat the whole stream
    else:
        name = "sampler" if loader.batch_sampler is None else "batch_sampler"
        any_shapes = loader.collate_fn is not torch_data.default_collate
        if (sampler := _fixed(getattr(loader, name), len(loader.dataset), any_shapes)) is not getattr(loader, name):  # type: ignore[arg-type]
            changes[name] = sampler
    if loader.persistent_workers and all(getattr(loader, name, None) == value for name, value in changes.items()):
        return loader
    ordered = copy.copy(loader)
    # Each pass draws a seed, which must not come from the caller's random numbers.
    vars(ordered).update(
        changes, generator=torch.Generator(torch.get_default_device()), persistent_workers=False, _iterator=None
    )
    return ordered


def _fixed(sampler: Any, size: int, any_shapes: bool) -> Any:
    """The rows, or batches of rows, that a sampler draws from a data set of this `size`: itself if it is fixed."""
    kind = type(sampler)
    if kind is torch_data.SequentialSampler or isinstance(sampler, Sequence) or hasattr(sampler, "__array__"):
        return sampler
    if kind is BatchSampler:
        rows = _fixed(sampler.sampler, size, any_shapes)
        return (
            sampler
            if rows is sampler.sampler and not sampler.drop_last
            else BatchSampler(rows, sampler.batch_size, False)
        )
    if kind is torch_data.RandomSampler:
        return range(len(sampler.data_source))
    if kind is torch_data.SubsetRandomSampler:
        return sampler.indices
    if kind is torch_data.WeightedRandomSampler:
        return sampler.weights.nonzero().flatten().tolist()
    if kind is DistributedSampler:
        return range(sampler.rank, len(sampler.dataset), sampler.num_replicas)
    return _observed(sampler, size, any_shapes)


def _observed(sampler: Iterable[Any], size: int, any_shapes: bool) -> list[Any]:
    """`_fixed` for a sampler of the user's own, from two of its passes."""
    with seeded(0, torch.device("cpu")):
        first, second = ([_plain(item) for item in sampler] for _ in range(2))
    are_batches = bool(first) and isinstance(first[0], list)
    rows, again = ({row for item in drawn for row in (item if are_batches else [item])} for drawn in (first, second))
    is_part = rows != set(range(size))
    if rows != again or (is_part and getattr(sampler, "drop_last", False)):
        raise NoFixedOrder(
            f"The DataLoader's {type(sampler).__name__} drops rows, or draws others in each pass, so answers could "
            "not be matched to rows: pass loader.dataset, or a DataLoader of it without that sampler."
        )
    if is_part and first == second:
        return first
    return _rebatched(first, any_shapes) if are_batches else sorted(rows)


def _rebatched(batches: list[list[int]], any_shapes: bool) -> list[list[int]]:
    """The batches' rows in ascending order. Unless `any_shapes` collate, only rows that shared a batch share one."""
    home = {row: number for number, batch in enumerate(batches) for row in batch}
    size = median_high(map(len, batches))
    ordered: list[list[int]] = []
    for row in sorted(home):
        if ordered and len(ordered[-1]) < size and (any_shapes or home[ordered[-1][0]] == home[row]):
            ordered[-1].append(row)
        else:
            ordered.append([row])
    return ordered


def _plain(item: Any) -> Any:
    """A row's number or a batch of them in Python's types, and any other key as it is."""
    return inputs.as_tensor(item).tolist() if isinstance(item, list) or hasattr(item, "__array__") else item
