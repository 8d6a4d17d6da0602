"""Training data that can be split and shuffled."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils import data as torch_data

from ..runtime import distributed
from . import inputs
from .batches import Batches, chunk_size
from .inputs import Inputs


@dataclass(frozen=True)
class Examples(ABC):
    """Labelled examples, with all their `targets` at hand on the CPU.

    :param batch_size: that of the user's DataLoader, if they passed one.
    :param shape: that of one example's inputs, if it is known.
    :param columns: their names, if they came in a data frame; and `classes`, those of an ImageFolder's or the like.
    :param weights: how much each example counts, (N,) and positive; None if all count alike.
    :param groups: the number of each example's group, (N,), if the user gave groups. Splitting joins copies too.
    """

    targets: Tensor
    batch_size: int | None
    shape: inputs.Shape | None = field(default=None, kw_only=True)
    columns: list[str] | None = field(default=None, kw_only=True)
    classes: list[str] | None = field(default=None, kw_only=True)
    weights: Tensor | None = field(default=None, kw_only=True)
    groups: Tensor | None = field(default=None, kw_only=True)

    @property
    @abstractmethod
    def data(self) -> Batches:
        """The examples in order, for a model to read."""

    @abstractmethod
    def subset(self, rows: Tensor) -> Self: ...

    def sample(self, rows: Tensor) -> Self:
        """These rows, or as many others if the order cannot be chosen. They are read, and never trained on."""
        return self.subset(rows)

    @abstractmethod
    def load(self, batches: Iterable[Tensor]) -> Iterable[tuple[Inputs, Tensor]]:
        """The examples in each batch of row numbers."""

    def num_batches(self, batch_size: int) -> int:
        """Full batches, or one more of a smaller size if that leaves fewer rows over. BatchNorm needs two rows."""
        full, left_over = divmod(len(self), batch_size)
        return full + 1 if not full or (len(self) % (full + 1) < left_over and len(self) > 2 * full + 1) else full

    def epoch_order(self) -> Tensor:
        """The N row numbers of one epoch: each row once, or as often as its weight says."""
        order = torch.randperm(len(self), device="cpu")
        if self.weights is None:
            return order
        drawn = order[_resample(self.weights[order], torch.rand((), device="cpu").item())]
        return drawn[torch.randperm(len(self), device="cpu")]

    @property
    def weighted_targets(self) -> Tensor:
        """N targets, among which each row's occurs as often as its weight says."""
        if self.weights is None:
            return self.targets
        order = torch.randperm(len(self), generator=torch.Generator().manual_seed(0), device="cpu")
        order = order[self.targets.reshape(len(self), -1)[order, 0].argsort(stable=True)]  # rounding then evens out
        return self.targets[order[_resample(self.weights[order], 0.5)]]

    def shuffled(self, batch_size: int) -> Iterable[tuple[Inputs, Tensor]]:
        """One epoch."""
        return self.load(self._random_batches(batch_size))

    def shuffled_parts(self, batch_size: int) -> Iterator[tuple[tuple[Inputs, Tensor], float]]:
        """One epoch: this process's part of each batch, and the share of the batch that the part is."""
        batches = self._random_batches(batch_size)
        rank, world = distributed.rank(), distributed.world_size()
        parts = [rows[rank::world] for rows in batches] if world > 1 else batches
        shares = [len(part) / len(rows) for part, rows in zip(parts, batches, strict=True)]
        return zip(self.load(parts), shares, strict=True)

    @property
    def own_part(self) -> Self:
        """This process's part of the examples, or all of them if they are too few to share out."""
        rank, world = distributed.rank(), distributed.world_size()
        if world == 1 or len(self) < world:
            return self
        return self.subset(torch.arange(rank, len(self), world, device="cpu"))

    @property
    def shard(self) -> Batches:
        """The `data` of `own_part`."""
        part = self.own_part
        batches = part.data
        batches.is_shard |= part is not self
        return batches

    def first_batch(self) -> tuple[Inputs, Tensor]:
        """Up to 64 examples from all over the data."""
        return next(iter(self.load([torch.arange(0, len(self), -(-len(self) // 64), device="cpu")])))

    def to(self, like: Tensor) -> Self:
        """These examples made ready for a network whose weights are like `like`."""
        return self

    def _random_batches(self, batch_size: int) -> tuple[Tensor, ...]:
        # Batches of one size need one recording or compilation. The few rows left over differ in each epoch.
        number = self.num_batches(batch_size)
        return self.epoch_order().split(min(len(self) // number, batch_size))[:number]

    def _taking(self, chosen: Tensor, **changes: Any) -> Self:
        """A copy with the targets, weights and groups of the `chosen` rows."""
        columns = {"targets": self.targets, "weights": self.weights, "groups": self.groups}
        taken: dict[str, Any] = {name: values[chosen] for name, values in columns.items() if values is not None}
        return replace(self, **taken | changes)

    def __len__(self) -> int:
        return len(self.targets)

    def __deepcopy__(self, memo: Any) -> Self:
        return self


@dataclass(frozen=True)
class Tensors(Examples):
    """Examples in memory, which are batched by one indexing operation. A subset shares x, and lists its `rows`."""

    x: Inputs
    rows: Tensor | None = None

    @property
    def data(self) -> Batches:
        if self.rows is None:
            return Batches((self.x, self.targets))
        size = chunk_size(self.x, on_cpu=inputs.tensors(self.x)[0].is_cpu)
        return Batches(_Repeatable(partial(self.load, torch.arange(len(self), device="cpu").split(size))))

    def subset(self, rows: Tensor) -> Self:
        return self._taking(rows, rows=rows if self.rows is None else self.rows[rows])

    def to(self, like: Tensor) -> Self:
        tensors = inputs.tensors(self.x)
        if all(t.device == like.device and (t.dtype == like.dtype or not t.is_floating_point()) for t in tensors):
            return self
        if like.is_cuda and sum(tensor.nbytes for tensor in tensors) > torch.cuda.mem_get_info(like.device)[0] / 4:
            return self
        x = self.x if self.rows is None else inputs.take(self.x, self.rows)
        return replace(self, x=inputs.move(x, like), rows=None)

    def load(self, batches: Iterable[Tensor]) -> Iterator[tuple[Inputs, Tensor]]:
        device = inputs.tensors(self.x)[0].device
        batches = list(batches)
        order = torch.cat(batches)
        sizes = [len(rows) for rows in batches]
        narrow = device.type == "mps" and self.targets.dtype == torch.float64  # which that device lacks
        targets = self.targets[order].to(device, torch.float32 if narrow else None)
        order = order if self.rows is None else self.rows[order]
        for rows, y in zip(order.to(device).split(sizes), targets.split(sizes), strict=True):
            yield inputs.apply(partial(torch.index_select, dim=0, index=rows), self.x), y


@dataclass(frozen=True)
class Rows(Examples):
    """Some `rows` of a map-style Dataset, read by a DataLoader with the given `options`."""

    dataset: Any
    rows: Tensor
    options: dict[str, Any]

    @property
    def data(self) -> Batches:
        return self.load(torch.arange(len(self), device="cpu").split(self.batch_size or 64))

    def subset(self, rows: Tensor) -> Self:
        return self._taking(rows, rows=self.rows[rows])

    def load(self, batches: Iterable[Tensor]) -> Batches:
        sampler = [self.rows[batch].tolist() for batch in batches]
        return Batches(torch_data.DataLoader(self.dataset, batch_sampler=sampler, **self.options))


@dataclass(frozen=True)
class Stream(Examples):
    """Batches that come in the user's own order, as from a custom sampler or an iterable Dataset."""

    batches: Batches
    length: int

    @property
    def data(self) -> Batches:
        return self.batches

    def subset(self, rows: Tensor) -> Self:
        raise ValueError(
            "Data with their own sampler or order cannot be split: pass held-out data as validation=, "
            "or validation=0 with calibrate=False."
        )

    def sample(self, rows: Tensor) -> Self:
        chosen = torch.zeros(len(self), dtype=torch.bool, device="cpu").index_fill_(0, rows, True)
        return self._taking(rows, batches=Batches(_Repeatable(partial(self._sieve, chosen))))

    def num_batches(self, batch_size: int) -> int:
        return self.length

    def load(self, batches: Iterable[Tensor]) -> Iterable[tuple[Inputs, Tensor]]:
        return self.batches

    def _sieve(self, chosen: Tensor) -> Iterator[tuple[Inputs, Tensor]]:
        start = 0
        for x, y in self.batches:
            rows = chosen[start : start + len(y)].nonzero().squeeze(1)
            start += len(y)
            yield inputs.take(x, rows), y[rows]


@dataclass(frozen=True)
class _Repeatable:
    start: Callable[[], Iterator[tuple[Inputs, Tensor]]]

    def __iter__(self) -> Iterator[tuple[Inputs, Tensor]]:
        return self.start()


def _resample(weights: Tensor, offset: float) -> Tensor:
    """Systematic resampling: N rows, of which each comes its expected number of times, rounded up or down."""
    size, ends = len(weights), weights.double().cumsum(0)
    points = (torch.arange(size, dtype=ends.dtype, device="cpu") + offset) * ends[-1] / size
    return torch.searchsorted(ends, points, right=True).clamp_max(size - 1)
