"""From a network and data to a calibrated model, in one call."""

from typing import Any

from torch import nn

from ..data import Data
from ..models import BNN
from .prepare import prepare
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


def prepare_checked(network: nn.Module | str, train: Data, calibrate: bool, **options: Any) -> Trainer:
    """`prepare`, for a run that is to be calibrated afterwards if `calibrate` is set."""
    run = prepare(network, train, **options)
    if calibrate:
        run.splits.check_held_out()  # before training, so that no work is lost
    return run
