"""Dividing the data so that every class, or every bin of a regression's targets, has its share."""

import warnings
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from torch import Tensor

from ..data import Examples, Stream, copies, effective
from ..likelihoods import Likelihood
from ..models import Predictor

MAX_VALIDATION = 5000

OPTIMISM = 5.0
"""A regression's errors on the n rows that chose its state are too small, so its intervals widen by 1 + 5 / n."""
MIN_GROUPS = 19
"""The fewest held-out groups that can set a threshold at 5%. Up to a fifth of the rows are held out to reach them."""
STRETCHES = 4
"""How many groups the held-out rows form if they are in order of time."""


@dataclass(frozen=True)
class Splits:
    """The data of a run. `sample_rows` are rows of `train` that cover the classes, for snapshots and for novelty.

    :param objection: why `validation` must not be calibrated on, if so.
    :param chose_model: whether early stopping chose the model's state by `validation`.
    """

    train: Examples
    validation: Examples | None
    sample_rows: Tensor
    objection: str | None = field(default=None, kw_only=True)
    chose_model: bool = field(default=False, kw_only=True)

    @classmethod
    def of(
        cls,
        data: Examples,
        validation: Examples | float | None,
        likelihood: Likelihood,
        seed: int,
        ordered: bool = False,
    ) -> "Splits":
        """Hold out the given share of `data`, or its last rows if `ordered`, or else the given examples."""
        generator = torch.Generator().manual_seed(seed)
        strata = likelihood.strata(data.targets)
        held_out, objection = None, None
        if isinstance(validation, Examples):
            likelihood.check(validation.targets)
            held_out, objection = _without_copies(validation, data)
            if not isinstance(held_out, Stream):  # whose order may change, so that calibration must look for itself
                held_out = replace(held_out, groups=copies.blocks(held_out))
        elif validation is not None and not 0 <= validation < 1:
            raise ValueError(f"validation must be data, or a share from 0 up to below 1, got {validation}.")
        elif validation != 0:
            size = _default_size(data) if validation is None else round(validation * len(data))
            blocks = copies.blocks(data)
            data = replace(data, groups=blocks)
            kept, held = _split(blocks, strata, max(size, 2), likelihood, ordered, generator)
            data, held_out, strata = data.subset(kept), data.subset(held) if len(held) else None, strata[kept]
            if ordered and held_out is not None:
                held_out = replace(held_out, groups=_stretches(blocks[held]))
        size = min(max(len(data) // 8, 1024), 4096)
        return cls(data, held_out, covering_sample(strata, size, generator), objection=objection)

    @cached_property
    def sample(self) -> Examples:
        return self.train.sample(self.sample_rows)

    def to(self, like: Tensor) -> "Splits":
        return replace(self, train=self.train.to(like), validation=self.validation and self.validation.to(like))

    def check_held_out(self) -> Examples:
        if self.objection is not None:
            raise ValueError(self.objection)
        if self.validation is None or len(self.validation) < 2:
            raise ValueError(
                "Calibration needs at least 2 held-out examples, apart from the training rows' groups and copies: "
                "pass more data, validation=, or calibrate=False."
            )
        return self.validation

    def calibrate(self, model: Predictor) -> None:
        held_out = self.check_held_out()
        size = len(held_out) if held_out.weights is None else effective(held_out.weights).sum().item()
        is_optimistic = self.chose_model and not model.likelihood.is_discrete
        self._fit_calibration(model, held_out, 1 + OPTIMISM / size if is_optimistic else 1.0)

    def _fit_calibration(self, model: Predictor, held_out: Examples, widen: float) -> None:
        own, sample = held_out.own_part, self.sample.shard
        model.calibrate(held_out.shard, familiar=sample, sample_weight=own.weights, groups=own.groups, widen=widen)


def stratified_split(
    strata: Tensor, size: int, generator: torch.Generator, blocks: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The rows to train on, and whole blocks of about `size` rows to hold out. Every stratum keeps a training row."""
    blocks = torch.arange(len(strata), device="cpu") if blocks is None else blocks
    sizes, own = blocks.bincount(), block_strata(blocks, strata)
    before, total = _random_ranks(own, generator, sizes)
    offset = torch.rand(int(strata.max()) + 1, generator=generator, device="cpu")[own]
    order = ((before + offset * sizes) / total).argsort(stable=True)
    last_of_each = _largest(order.argsort()[blocks], strata)[strata.unique()]
    order = order[~torch.isin(order, order[last_of_each])]
    if len(order):  # one outsize block must not be most of what is held out
        order = order[sizes[order] <= sizes[order].median().clamp_min(size // 2)]
    return _hold_out(order, size, blocks)


def ordered_split(size: int, blocks: Tensor) -> tuple[Tensor, Tensor]:
    """The rows to train on, and about `size` rows to hold out: those of the blocks that end last."""
    ends = _largest(torch.arange(len(blocks), device="cpu"), blocks)
    return _hold_out(ends.argsort(descending=True)[:-1], size, blocks)


def stratified_order(strata: Tensor, generator: torch.Generator) -> Tensor:
    """All the indices, stratum after stratum, and at random within each."""
    shuffled = torch.randperm(len(strata), generator=generator, device="cpu")
    return shuffled[strata[shuffled].argsort(stable=True)]


def block_strata(blocks: Tensor, strata: Tensor) -> Tensor:
    """Each block's stratum: the rarest among its rows'."""
    by_rarity = strata.bincount().argsort(descending=True, stable=True)
    return by_rarity[_largest(by_rarity.argsort()[strata], blocks)]


def covering_sample(strata: Tensor, size: int, generator: torch.Generator, at_least: int = 8) -> Tensor:
    """About `size` rows in the strata's proportions, and `at_least` from each stratum that has them."""
    rank, total = _random_ranks(strata, generator, torch.ones_like(strata))
    return (rank < (total * size / len(strata)).clamp_min(at_least)).nonzero().squeeze(1)


def balanced_sample(strata: Tensor, size: int, generator: torch.Generator) -> Tensor:
    """Up to `size` rows, taken from the strata in turn."""
    return _random_ranks(strata, generator, torch.ones_like(strata))[0].argsort(stable=True)[:size]


def _default_size(data: Examples) -> int:
    wanted = 0 if data.groups is None else min(MIN_GROUPS * len(data) // len(data.groups.unique()), len(data) // 5)
    return min(max(len(data) // 10, wanted), MAX_VALIDATION)


def _without_copies(held_out: Examples, train: Examples) -> tuple[Examples, str | None]:
    """The user's validation data less the rows that repeat training inputs, or as they are, with an objection."""
    is_copy = copies.are_copies(held_out, train)
    if not is_copy.any():
        return held_out, None
    if isinstance(held_out, Stream) or (~is_copy).sum() < 2:
        return held_out, (
            f"{int(is_copy.sum()):,} of the {len(is_copy):,} validation rows repeat training inputs, which would make "
            "the model overconfident: pass other rows as validation=, or leave it out to split the training data."
        )
    return held_out.subset((~is_copy).nonzero().squeeze(1)), None


def _split(
    blocks: Tensor, strata: Tensor, size: int, likelihood: Likelihood, ordered: bool, generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    if ordered:
        kept, held = ordered_split(size, blocks)
        if likelihood.is_multiclass and (late := set(strata[held].tolist()) - set(strata[kept].tolist())):
            warnings.warn(
                f"Classes {sorted(late)} occur only in the last rows, which ordered=True holds out, so they will not "
                "be learned. Are the rows in order of time?",
                stacklevel=2,
            )
        return kept, held
    kept, held = stratified_split(strata, size, generator, blocks)
    if len(held) or likelihood.is_multiclass:
        return kept, held
    return stratified_split(torch.zeros_like(strata), size, generator, blocks)  # unlike a class, a bin can be spared


def _stretches(blocks: Tensor) -> Tensor:
    """The blocks joined into a few runs of consecutive ones, since neighbours in time are near copies."""
    ranks = blocks.unique(return_inverse=True)[1]
    return ranks * STRETCHES // (ranks.max() + 1)


def _hold_out(order: Tensor, size: int, blocks: Tensor) -> tuple[Tensor, Tensor]:
    """The other rows, and those of the first blocks in `order` that make up `size` rows."""
    sizes = blocks.bincount()[order]
    is_held = torch.isin(blocks, order[sizes.cumsum(0) - sizes < size])
    return (~is_held).nonzero().squeeze(1), is_held.nonzero().squeeze(1)


def _largest(values: Tensor, kinds: Tensor) -> Tensor:
    """The largest value of each kind."""
    return values.new_zeros(int(kinds.max()) + 1).scatter_reduce_(0, kinds, values, "amax")


def _random_ranks(strata: Tensor, generator: torch.Generator, sizes: Tensor) -> tuple[Tensor, Tensor]:
    """For blocks of these sizes: the rows before each in a random order of its stratum, and that stratum's rows."""
    order = stratified_order(strata, generator)
    totals = strata.repeat_interleave(sizes).bincount()
    before = sizes[order].cumsum(0)[order.argsort()] - sizes
    return before - (totals.cumsum(0) - totals)[strata], totals[strata]
