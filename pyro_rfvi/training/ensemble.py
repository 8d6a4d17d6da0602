"""From a network and data to a calibrated ensemble, in one call."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import chain
from pathlib import Path
from typing import Unpack

from torch import nn

from ..data import Data
from ..models import Ensemble
from ..novelty import Joint
from ..runtime import seeded
from ..saving import PathLike
from .folds import calibrate_on_folds, on_fold
from .options import Options
from .prepare import choose_seed, prepare_run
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
    **options: Unpack[Options],
) -> Ensemble:
    """`fit` several members: a deep ensemble with method="map", or Multi R-FVI.

    Each member draws a new network's weights anew; those that may have been trained are kept. Only the mixture is
    calibrated, since an average of calibrated members is underconfident. Plain MLPs on a table train together, as
    one batched network.

    :param members: how many models to train.
    :param folds: let each member hold out a fold of its own, rather than all share one validation split. It suits
        small data. `recipe["held_out_nll"]` is then the calibrated NLL over the folds.
    """
    if members < 1:
        raise ValueError(f"members must be at least 1, got {members}.")
    if folds and options.get("validation") is not None:
        raise ValueError("With folds=True the members hold out their own rows: drop either it or validation=.")
    seed = options["seed"] = choose_seed(options.get("seed"), checkpoint)

    def folder(member: int) -> Path | None:
        """The first member's is the checkpoint itself, which members that train together share."""
        return None if checkpoint is None else Path(checkpoint, f"member-{member}" if member else "")

    def prepared(member: int) -> Trainer:
        if not folds:
            return prepare_run(network, train, options, bool(calibrate), member)
        whole = prepare_run(network, train, options | {"validation": 0}, None if calibrate else False, member)
        if calibrate and whole.info.head_fits:
            raise ValueError(SEEN)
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
    for model in models:
        model.calibration.choose(Joint())  # only the mixture's score is fitted, and has to be named to load it
    with seeded(seed, ensemble.device):  # a Dataset may draw random numbers
        if calibrate and folds:
            calibrate_on_folds(ensemble, splits, run.info.ordered)
        elif calibrate:
            run.splits.calibrate(ensemble)
    return ensemble.eval()
