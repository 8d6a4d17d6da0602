"""A held-out fold for each member of an ensemble, so that every row serves both to train and to calibrate."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ..models import Ensemble
from ..predictions import Prediction, RealPrediction
from .splits import MAX_VALIDATION, Splits
from .trainer import Trainer

MIN_FOLDS = 5


def on_fold(run: Trainer, member: int, members: int, seed: int) -> Trainer:
    """A fresh `run` that has no validation data, with the member's fold held out. All folds are of one size."""
    data, bnn = run.splits.train, run.whole
    count = max(MIN_FOLDS, members, len(data) * members // MAX_VALIDATION)
    if len(data) < 2 * count:
        raise ValueError(f"{count} folds need at least {2 * count} rows, got {len(data)}: use fewer members.")
    groups = bnn.likelihood.grouping(lambda: data.targets, bins=10)(data.targets)
    shuffled = torch.randperm(len(data), generator=torch.Generator().manual_seed(seed), device="cpu")
    dealt = shuffled[groups[shuffled].argsort(stable=True)][member::count][: len(data) // count]
    is_held = torch.isin(shuffled, dealt)
    kept, held = (data.subset(shuffled[rows].sort().values) for rows in (~is_held, is_held))
    bnn.num_data = len(kept)
    return Trainer(bnn, run.recipe, run.settings, Splits.of(kept, held, bnn.likelihood, seed), run.seed, run.augment)


def out_of_fold(ensemble: Ensemble, splits: Sequence[Splits]) -> tuple[Prediction, Tensor]:
    """Each held-out row's prediction by the member that never saw it, with all members' features, and the targets."""
    held_out = [split.check_held_out().shard for split in splits]
    own = Prediction.concatenate(
        [member.read(rows)[0] for member, rows in zip(ensemble.members, held_out, strict=True)]
    )
    chunks, targets = zip(*map(ensemble.read, held_out), strict=True)
    joint, y = Prediction.concatenate(chunks), torch.cat(targets)
    if isinstance(own, RealPrediction):
        allowance = _noise_share(own, joint, y).rsqrt()
        own = own.rescaled(allowance, allowance)  # calibration's factors come out smaller by as much
    return replace(own, features=joint.features, profile=joint.profile), y


def _noise_share(own: RealPrediction, joint: Prediction, y: Tensor) -> Tensor:
    """The share of one member's squared error that the mixture's noise has to explain.

    The members' disagreement counts twice: averaging takes it out of the error, and mixing adds it to the width.
    """
    disagreement, error = joint.loc.std(0, correction=0).mean(0), (own.loc[0] - own.targets(y)).abs().mean(0)
    return (1 - 2 * (disagreement / error).nan_to_num(0).square().mean()).clamp_min(0.5)
