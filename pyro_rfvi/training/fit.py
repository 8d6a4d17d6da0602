"""From a network and data to a calibrated model, in one call."""

from dataclasses import replace
from typing import Any

from torch import nn

from ..data.batches import Data
from ..models import BNN
from ..saving.container import PathLike
from .checkpoint.file import Checkpoint
from .prepare import prepare
from .trainer import Callback, Trainer


def fit(
    network: nn.Module | str,
    train: Data,
    *,
    calibrate: bool = True,
    progress: bool = True,
    callback: Callback | None = None,
    checkpoint: PathLike | None = None,
    **options: Any,
) -> BNN:
    """Train a copy of `network` with a Bayesian last layer, and calibrate it. `prepare` lists the `options`.

    :param network: any network that ends in a Linear layer, or the name of a pretrained timm model.
    :param train: a DataLoader, a Dataset or an (x, y) pair.
    :param callback: called after each epoch with the model and that epoch's row of the history.
    :param checkpoint: a folder in which the run is kept as it goes. The same call then resumes it.

    Example::

        bnn = fit(network, (x, y), epochs=20, seed=0)
        p = bnn.predict(x_new)
    """
    if checkpoint is not None and options.get("seed") is None:
        options["seed"] = Checkpoint.seed_in(checkpoint)
    run = prepare_checked(network, train, calibrate, **options).resume(checkpoint)
    return run.run(progress=progress, callback=callback).finish(calibrate)


def prepare_checked(network: nn.Module | str, train: Data, calibrate: bool, **options: Any) -> Trainer:
    """`prepare`, for a run that is to be calibrated afterwards if `calibrate` is set."""
    run = prepare(network, train, **options)
    run.info = replace(run.info, calibrate=calibrate)
    if calibrate:
        run.splits.check_held_out()  # before training, so that no work is lost
    return run
