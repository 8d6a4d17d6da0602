"""From a network and data to a calibrated ensemble, in one call."""

from collections.abc import Iterator
from itertools import chain
from typing import Any

from torch import nn

from ..data import Data
from ..models import Ensemble
from ..modes import seeded
from .fit import prepare_checked
from .prepare import choose_seed
from .together import Together
from .trainer import Callback, Trainer


def fit_ensemble(
    network: nn.Module | str,
    train: Data,
    *,
    members: int = 5,
    calibrate: bool = True,
    progress: bool = True,
    callback: Callback | None = None,
    seed: int | None = None,
    **options: Any,
) -> Ensemble:
    """`fit` several members on one validation split: a deep ensemble with method="map", or Multi R-FVI.

    Each member draws an untrained network's weights anew; a pretrained one's are kept. Only the mixture is
    calibrated, since an average of calibrated members is underconfident. Plain MLPs on a table train together, as
    one batched network.
    """
    if members < 1:
        raise ValueError(f"members must be at least 1, got {members}.")
    seed = choose_seed(seed)
    runs: Iterator[Trainer] = (
        prepare_checked(network, train, calibrate, seed=seed, member=member, **options) for member in range(members)
    )
    run = next(runs)
    runs = chain([run], runs)  # prepared one by one, since each may hold its own copy of the data
    if members > 1 and Together.accepts(run):
        runs = iter(Together(list(runs)).run(progress=progress, callback=callback).runs)
    else:
        runs = (run.run(progress=progress, callback=callback) for run in runs)
    ensemble = Ensemble(run.finish(calibrate=False) for run in runs)
    if calibrate:
        with seeded(seed, ensemble.calibration.scale.device):  # a Dataset may draw random numbers
            run.splits.calibrate(ensemble)
    return ensemble.eval()
