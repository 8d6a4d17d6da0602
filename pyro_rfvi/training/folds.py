"""A held-out fold for each member of an ensemble, so that every row serves both to train and to calibrate."""

import heapq
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ..data import Batches, Examples, copies
from ..models import Ensemble
from ..predictions import Prediction, RealPrediction
from .splits import MAX_VALIDATION, Splits, block_strata, stratified_order
from .trainer import Trainer

MIN_FOLDS = 5


def on_fold(run: Trainer, member: int, members: int, seed: int) -> Trainer:
    """A fresh `run` that has no validation data, with the member's fold held out.

    If the run's rows are ordered, that is the last fold for every member.
    """
    data, bnn = run.splits.train, run.bnn
    count = max(MIN_FOLDS, members, len(data) * members // MAX_VALIDATION)
    if len(data) < 2 * count:
        raise ValueError(f"{count} folds need at least {2 * count} rows, got {len(data)}: use fewer members.")
    if run.info.ordered:
        splits = Splits.of(data, min(1 / MIN_FOLDS, MAX_VALIDATION / len(data)), bnn.likelihood, seed, ordered=True)
    else:
        generator = torch.Generator().manual_seed(seed)
        blocks = copies.blocks(data)
        data = replace(data, groups=blocks)
        kept, held = fold(bnn.likelihood.strata(data.targets), blocks, member, count, generator)
        splits = replace(Splits.of(data.subset(kept), 0, bnn.likelihood, seed), validation=data.subset(held))
    bnn.num_data = len(splits.train)
    return Trainer(bnn, run.recipe, run.settings, splits, run.info)


def fold(strata: Tensor, blocks: Tensor, number: int, count: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """The rows outside and inside one of `count` stratified folds of whole blocks.

    Folds that are nearly of one size are made exactly so, which lets their members train together.
    """
    sizes = blocks.bincount()
    if len(sizes) < 2:
        raise ValueError("All the rows are of one group, so none can be held out: pass finer groups=, or none.")
    count = min(count, len(sizes))
    order = stratified_order(block_strata(blocks, strata) * len(blocks) - sizes, generator)  # large blocks first
    place = order.argsort()[blocks]
    folds = _deal(sizes[order], count)[place]
    loads, is_inside = folds.bincount(), folds == number % count
    dealt = place.argsort(stable=True)
    kept, held = dealt[~is_inside[dealt]], dealt[is_inside[dealt]]
    smallest, largest = int(loads.min()), int(loads.max())
    if len(sizes) == len(blocks):  # a row that is left over has no copy, and so can be trained on
        kept, held = torch.cat([kept, held[smallest:]]), held[:smallest]
    elif largest - smallest <= max(smallest // 10, int(sizes.min())) and 2 * smallest > largest:
        kept = kept[torch.randperm(len(kept), generator=generator, device="cpu")[: len(blocks) - largest]]
        held = held[torch.randperm(len(held), generator=generator, device="cpu")[:smallest]]
    return kept.sort().values, held.sort().values


def _deal(sizes: Tensor, count: int) -> Tensor:
    """The fold of each block, when each in turn goes to the fold with the fewest rows."""
    loads, folds = [(0, number) for number in range(count)], []
    for size in sizes.tolist():
        load, number = loads[0]
        heapq.heapreplace(loads, (load + size, number))
        folds.append(number)
    return torch.tensor(folds, device="cpu")


def calibrate_on_folds(ensemble: Ensemble, splits: Sequence[Splits], ordered: bool) -> None:
    """Calibrate on the rows that the members held out, and note their NLL in the recipe."""
    held_out = [split.check_held_out() for split in (splits[:1] if ordered else splits)]
    shards, stats = [rows.shard for rows in held_out], ensemble.calibration.novelty.reads_channel_stats
    raw, y = ensemble.read(shards[0], stats) if ordered else _out_of_fold(ensemble, shards, stats)
    weights, groups = _as_read(held_out, "weights"), _as_read(held_out, "groups")
    scores = ensemble.calibrate_on(raw, y, weights=weights, groups=groups).calibration(raw).log_prob(y).cpu()
    ensemble.add_to_recipe({"held_out_nll": -float(np.average(scores.double(), weights=weights))})


def _as_read(held_out: Sequence[Examples], column: str) -> Tensor | None:
    """The weights or the groups, in the order in which `read` gathers the processes' shards."""
    parts = [part for rows in held_out for part in rows.shard.gather(getattr(rows.own_part, column))]
    return None if parts[0] is None else torch.cat(parts)


def _out_of_fold(ensemble: Ensemble, held_out: Sequence[Batches], channel_stats: bool) -> tuple[Prediction, Tensor]:
    """Each held-out row's prediction by the member that never saw it, with all members' features, and the targets."""
    own = Prediction.concatenate(
        [member.read(rows)[0] for member, rows in zip(ensemble.members, held_out, strict=True)]
    )
    chunks, targets = zip(*(ensemble.read(rows, channel_stats) for rows in held_out), strict=True)
    joint, y = Prediction.concatenate(chunks), torch.cat(targets)
    if isinstance(own, RealPrediction):
        allowance = _noise_share(own, joint, y).rsqrt()
        own = own.rescaled(allowance, allowance)  # calibration's factors come out smaller by as much
    return replace(own, features=joint.features, channel_stats=joint.channel_stats), y


def _noise_share(own: RealPrediction, joint: Prediction, y: Tensor) -> Tensor:
    """The share of one member's squared error that the mixture's noise has to explain.

    The members' disagreement counts twice: averaging takes it out of the error, and mixing adds it to the width.
    """
    disagreement, error = joint.loc.std(0, correction=0).mean(0), (own.loc[0] - own.targets(y)).abs().mean(0)
    return (1 - 2 * (disagreement / error).nan_to_num(0).square().mean()).clamp_min(0.5)
