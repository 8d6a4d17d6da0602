"""From a network and data to a calibrated ensemble, in one call."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

from torch import nn

from ..data.batches import Data
from ..models import Ensemble
from ..runtime.modes import seeded
from ..saving.container import PathLike
from .checkpoint.file import Checkpoint
from .fit import prepare_checked
from .folds import calibrate_on_folds, on_fold
from .prepare import choose_seed, prepare
from .stacked.trainer import Together
from .trainer import Callback, Trainer
from .warm_start import SEEN


def fit_ensemble(
    network: nn.Module | str,
    train: Data,
    *,
    members: int = 5,
    folds: bool = False,
    calibrate: bool = True,
    progress: bool = True,
    callback: Callback | None = None,
    checkpoint: PathLike | None = None,
    seed: int | None = None,
    **options: Any,
) -> Ensemble:
    """`fit` several members: a deep ensemble with method="map", or Multi R-FVI.

    Each member draws a new network's weights anew; those that may have been trained are kept. Only the mixture is
    calibrated, since an average of calibrated members is underconfident. Plain MLPs on a table train together, as
    one batched network.

    :param folds: let each member hold out a fold of its own, rather than all share one validation split. It suits
        small data. `recipe["held_out_nll"]` is then the calibrated NLL over the folds.
    :param checkpoint: a folder in which the run is kept as it goes. The same call then resumes it.
    """
    if members < 1:
        raise ValueError(f"members must be at least 1, got {members}.")
    if folds and options.pop("validation", None) is not None:
        raise ValueError("With folds=True the members hold out their own rows: drop either it or validation=.")
    seed = choose_seed(Checkpoint.seed_in(checkpoint) if checkpoint is not None and seed is None else seed)

    def folder(member: int) -> Path | None:
        """The first member's is the checkpoint itself, which members that train together share."""
        return None if checkpoint is None else Path(checkpoint, f"member-{member}" if member else "")

    def prepared(member: int) -> Trainer:
        if not folds:
            return prepare_checked(network, train, calibrate, seed=seed, member=member, **options)
        whole = prepare(network, train, validation=0, seed=seed, member=member, **options)
        if calibrate and whole.info.head_fits:
            raise ValueError(SEEN)
        whole.info = replace(whole.info, calibrate=calibrate)
        return on_fold(whole, member, members, seed)

    run = prepared(0)
    runs: Iterable[Trainer] = chain([run], map(prepared, range(1, members)))  # one by one: each may copy the data
    together = members > 1 and Together.accepts(run)
    if together:
        runs = list(runs)
        together = len({(len(run.splits.train), len(run.splits.validation or ())) for run in runs}) == 1
    if together:
        runs = Together(list(runs)).resume(checkpoint).run(progress=progress, callback=callback).runs
    else:
        runs = (run.resume(folder(m)).run(progress=progress, callback=callback) for m, run in enumerate(runs))
    models, splits = zip(*((run.finish(calibrate=False), run.splits if folds else None) for run in runs), strict=True)
    ensemble = Ensemble(models)
    with seeded(seed, ensemble.device):  # a Dataset may draw random numbers
        if calibrate and folds:
            calibrate_on_folds(ensemble, splits, run.info.ordered)
        elif calibrate:
            run.splits.calibrate(ensemble)
    return ensemble.eval()
