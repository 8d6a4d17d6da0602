"""Reading and checking a data argument, once."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils import data as torch_data
from torch.utils.data import DistributedSampler, SequentialSampler, SubsetRandomSampler

from ..runtime import distributed
from . import forms, inputs
from .batches import Batches
from .examples import Examples, Rows, Stream, Tensors
from .forms import Data, PerRow, Preprocess
from .per_row import as_groups, as_weights
from .spec import InputSpec


def as_batches(data: Data, preprocess: Preprocess = None) -> Batches:
    return data if isinstance(data, Batches) else Batches(data, preprocess)


def read(
    data: Data, preprocess: Preprocess = None, batch_size: int | None = None, like: Examples | None = None
) -> Examples:
    """Labelled data as `Examples`, with every input checked.

    :param like: training examples, whose columns these must have and whose classes theirs are matched to by name.
    """
    columns, classes = (None, None) if like is None else (like.columns, like.classes)
    batches = Batches(data, preprocess, batch_size, classes)
    InputSpec(columns=columns).check_columns(batches.columns)
    examples = _examples(batches) if batches.class_numbers() is None else _stream(batches)
    return replace(examples, columns=batches.columns, classes=classes or forms.class_names(data))


def annotate(data: Examples, groups: PerRow | None, sample_weight: PerRow | None) -> Examples:
    """The examples with the user's groups and weights. Those of weight 0 are left out."""
    if groups is None and sample_weight is None:
        return data
    if isinstance(data, Stream):
        raise ValueError(
            "groups= and sample_weight= need rows in a fixed order, and these data have their own sampler or order: "
            "pass arrays or a Dataset."
        )
    if groups is not None:
        data = replace(data, groups=as_groups(groups, len(data)))
    if sample_weight is None:
        return data
    weights = as_weights(sample_weight, len(data))
    weights = (weights / weights.max()).float()
    if not weights.all():
        data, weights = data.subset(weights.nonzero().squeeze(1)), weights[weights > 0]
    return data if (weights == 1).all() else replace(data, weights=weights / weights.mean())


def _examples(batches: Batches) -> Examples:
    data, collate = batches.source, partial(forms.collate, preprocess=batches.preprocess)
    if batches.whole is not None:
        targets, shape, _ = _scan(batches)
        return Tensors(targets, None, inputs.apply(Tensor.detach, batches.whole[0]), shape=shape)
    if isinstance(data, torch_data.DataLoader) and _reads_every_row_once(data):
        sampler, has_default_collate = data.sampler, data.collate_fn is torch_data.default_collate
        rows = torch.as_tensor(sampler.indices, device="cpu") if hasattr(sampler, "indices") else None
        size = (data.batch_size or 1) * getattr(sampler, "num_replicas", 1)
        if type(data.dataset) is torch_data.TensorDataset and has_default_collate:
            examples = replace(read(data.dataset), batch_size=size)
            return examples if rows is None else examples.subset(rows)
        names = ("collate_fn", "num_workers", "pin_memory", "worker_init_fn", "multiprocessing_context")
        options = {name: getattr(data, name) for name in names}
        return _rows(data.dataset, rows, size, options | {"collate_fn": collate} if has_default_collate else options)
    if forms.is_dataset(data) and not isinstance(data, torch_data.IterableDataset):
        return _rows(data, None, None, {"collate_fn": collate})
    return _stream(batches)


def _stream(batches: Batches) -> Stream:
    if distributed.world_size() > 1:
        raise ValueError("Several processes cannot share out data with their own sampler or order: pass a Dataset.")
    targets, shape, sizes = _scan(batches)
    batches.keeps_order = True
    return Stream(targets, sizes[0], batches, len(sizes), shape=shape)


def _scan(batches: Batches) -> tuple[Tensor, inputs.Shape | None, list[int]]:
    """One pass that checks every input. It gives the targets, the inputs' shape, and each batch's size."""
    shapes: list[inputs.Shape | None] = []
    sizes = []

    def targets() -> Iterator[Tensor]:
        row = 0
        for x, y in batches:
            inputs.check_values(x, first_row=row)
            row += len(y)
            sizes.append(len(y))
            if (shape := inputs.shape_of(x)) not in shapes:
                shapes.append(shape)
            yield y.detach().cpu()

    return inputs.collect(targets()), inputs.common_shape(shapes), sizes


def _reads_every_row_once(loader: torch_data.DataLoader[Any]) -> bool:
    sampler = loader.sampler
    if loader.batch_size is None:
        return False
    if type(sampler) is torch_data.RandomSampler:
        return not sampler.replacement and sampler.num_samples == len(sampler.data_source)
    return type(sampler) in (SequentialSampler, SubsetRandomSampler, DistributedSampler)


def _rows(dataset: Any, rows: Tensor | None, batch_size: int | None, options: dict[str, Any]) -> Rows:
    rows = torch.arange(len(dataset), device="cpu") if rows is None else rows
    examples = Rows(rows, batch_size, dataset, rows, options)
    if not len(rows):
        raise ValueError("The data have no rows.")
    listed = _listed_targets(dataset)
    if listed is not None:
        examples = replace(examples, targets=listed[rows])
        return replace(examples, shape=_scan(examples.load(torch.arange(len(rows), device="cpu")[:8].split(1)))[1])
    targets, shape, _ = _scan(examples.data)
    return replace(examples, targets=targets, shape=shape)


def _listed_targets(data: Any) -> Tensor | None:
    """The labels of one of torchvision's own data sets, without opening every image."""
    dataset, rows = forms.unwrapped(data)
    if not forms.torchvision_name(dataset) or getattr(dataset, "target_transform", True) is not None:
        return None
    if len(getattr(dataset, "targets", ())) != len(dataset):  # people filter `samples` and leave these
        return None
    return inputs.as_tensor(dataset.targets)[slice(None) if rows is None else rows]
