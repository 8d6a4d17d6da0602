"""Dividing the data so that every class, or every bin of a regression's targets, has its share."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from ..likelihoods import Likelihood
from ..models import Predictor
from .examples import Examples

MAX_VALIDATION = 5000


@dataclass(frozen=True)
class Splits:
    """The data of a run. `sample_rows` are rows of `train` that cover the classes, for snapshots and for novelty."""

    train: Examples
    validation: Examples | None
    sample_rows: Tensor

    @classmethod
    def of(cls, data: Examples, validation: Examples | float | None, likelihood: Likelihood, seed: int) -> "Splits":
        generator = torch.Generator().manual_seed(seed)
        groups = likelihood.grouping(lambda: data.targets, bins=10)(data.targets)
        held_out = None
        if isinstance(validation, Examples):
            likelihood.check(validation.targets)
            held_out = validation
        elif validation is not None and not 0 <= validation < 1:
            raise ValueError(f"validation must be data, or a share from 0 up to below 1, got {validation}.")
        elif validation != 0:
            size = min(len(data) // 10, MAX_VALIDATION) if validation is None else round(validation * len(data))
            kept, held = stratified_split(groups, max(size, 2), generator)
            data, held_out, groups = data.subset(kept), data.subset(held) if len(held) else None, groups[kept]
        size = min(max(len(data) // 8, 1024), 4096)
        return cls(data, held_out, covering_sample(groups, size, generator))

    @cached_property
    def sample(self) -> Examples:
        return self.train.sample(self.sample_rows)

    def map(self, function: Callable[[Examples], Examples]) -> "Splits":
        validation = None if self.validation is None else function(self.validation)
        return Splits(function(self.train), validation, self.sample_rows)

    def check_held_out(self) -> Examples:
        if self.validation is None or len(self.validation) < 2:
            raise ValueError(
                "Calibration needs at least 2 held-out examples: pass more data, validation=, or calibrate=False."
            )
        return self.validation

    def calibrate(self, model: Predictor) -> None:
        model.calibrate(self.check_held_out().shard, familiar=self.sample.shard)


def stratified_split(groups: Tensor, size: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """The rows to train on, and `size` rows to hold out. Every group keeps at least one row for training."""
    rank, group_size = _random_ranks(groups, generator)
    offset = torch.rand(int(groups.max()) + 1, generator=generator, device="cpu")[groups]
    is_last = rank == group_size - 1
    order = torch.where(is_last, torch.inf, (rank + offset) / group_size).argsort(stable=True)
    size = min(size, int((~is_last).sum()))
    return order[size:].sort().values, order[:size].sort().values


def covering_sample(groups: Tensor, size: int, generator: torch.Generator, at_least: int = 8) -> Tensor:
    """About `size` rows in the groups' proportions, and `at_least` from each group that has them."""
    rank, group_size = _random_ranks(groups, generator)
    return (rank < (group_size * size / len(groups)).clamp_min(at_least)).nonzero().squeeze(1)


def _random_ranks(groups: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Each row's place in a random order of its group, and the size of that group."""
    shuffled = torch.randperm(len(groups), generator=generator, device="cpu")
    order = shuffled[groups[shuffled].argsort(stable=True)]
    counts = groups.bincount()
    return order.argsort() - (counts.cumsum(0) - counts)[groups], counts[groups]
