"""From a network and data to a calibrated model, in one call."""

from collections.abc import Iterator
from itertools import chain
from typing import Any

from torch import nn

from ..data import Data
from ..models import BNN, Ensemble
from ..modes import seeded
from .prepare import choose_seed, prepare
from .together import Together
from .trainer import Callback, Trainer


def fit(
    network: nn.Module | str,
    train: Data,
    *,
    calibrate: bool = True,
    progress: bool = True,
    callback: Callback | None = None,
    **options: Any,
) -> BNN:
    """Train a copy of `network` with a Bayesian last layer, and calibrate it. `prepare` lists the `options`.

    :param network: any network that ends in a Linear layer, or the name of a pretrained timm model.
    :param train: a DataLoader, a Dataset or an (x, y) pair.
    :param callback: called after each epoch with the model and that epoch's row of the history.

    Example::

        bnn = fit(network, (x, y), epochs=20, seed=0)
        p = bnn.predict(x_new)
    """
    return (
        prepare_checked(network, train, calibrate, **options)
        .run(progress=progress, callback=callback)
        .finish(calibrate)
    )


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


def prepare_checked(network: nn.Module | str, train: Data, calibrate: bool, **options: Any) -> Trainer:
    """`prepare`, for a run that is to be calibrated afterwards if `calibrate` is set."""
    run = prepare(network, train, **options)
    if calibrate:
        run.splits.check_held_out()  # before training, so that no work is lost
    return run
