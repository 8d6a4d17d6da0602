"""From a network and data to a calibrated model, in one call."""

from __future__ import annotations

from typing import Unpack

from torch import nn

from ..data import Data
from ..models import BNN
from ..saving import PathLike
from .options import Options
from .prepare import choose_seed, prepare_run
from .trainer import Callback


def fit(
    network: nn.Module | str,
    train: Data,
    *,
    calibrate: bool = True,
    progress: bool = True,
    callback: Callback | None = None,
    checkpoint: PathLike | None = None,
    **options: Unpack[Options],
) -> BNN:
    """Train a copy of `network` with a Bayesian last layer, and calibrate it.

    Example::

        bnn = fit(network, (x, y), epochs=20, seed=0)
        p = bnn.predict(x_new)

    :param network: any network that ends in a Linear layer, or the name of a pretrained timm model.
    :param train: a DataLoader, a Dataset or an (x, y) pair.
    :param method: "auto", "map", "rfvi", "tfvi-isotropic", "tfvi-linearized", "tfvi-gp", "fseb", "fseb-vi",
        "wvi-last-layer", or a `Recipe`.
    :param epochs: by default 20, or more on small data to reach 1,500 steps; 10, or 300 steps, if pretrained.
        "auto" then takes from half to four times that, for as long as the held-out NLL improves.
    :param validation: held-out data, or the share to split off by class. By default 10%, or up to 20% of few
        groups, and at most 5,000 rows. Identical inputs stay on one side of the split.
    :param groups: an id for each row, such as a patient's. A group stays on one side of the split too.
    :param ordered: hold out the last rows, as suits data in order of time.
    :param sample_weight: how much each row counts, in training and in calibration. Only the ratios matter.
    :param likelihood: by default `Gaussian` for float targets and `Categorical` for integer ones. It is copied.
    :param novelty: the OOD score that calibration fits, such as `novelty.Mahalanobis()`; by default `Joint()`.
    :param class_weight: a weight for each class in training, or "balanced". Calibration restores the true rates.
    :param batch_size: over all processes. By default the DataLoader's, or a sixteenth of the data between 32 and 128.
    :param lr: the peak rate. By default it falls with the network's size, and is a tenth for pretrained weights,
        or about 5e-5 for a pretrained transformer.
    :param optimizer: "sgd" has momentum 0.9, as in the papers.
    :param weight_decay: by default 0.01 for AdamW and 5e-4 for SGD, or 0 for a method whose prior replaces it.
    :param clip_norm: the largest norm of a step's gradient; by default there is no limit.
    :param accumulate: send each batch through the network in this many parts, to save memory.
    :param augment: a function on each training batch's inputs, such as `contexts.corruptions.crop_and_flip`.
    :param pretrained: whether the network has been trained. By default a timm name and a Hugging Face checkpoint
        have. Other weights are taken for new only if they are still as an initialiser draws them.
    :param freeze_backbone: train the last layer only, with BatchNorm frozen too. A trained head's learning rate
        shrinks on small data sets, unless `lr` is given.
    :param standardize: give a new network a fixed first layer that standardises inputs far from unit size.
    :param device: by default a GPU if there is one.
    :param precision: the backbone's in training steps: "auto", "float32" or "bfloat16".
    :param compile: run the backbone's training steps through `torch.compile`; a string names the backend.
    :param seed: fixes the split, the order and the noise. By default it is drawn from torch's generator.
    :param calibrate: fit the temperature, the conformal tables and the OOD score on the held-out data.
    :param progress: show a progress bar.
    :param callback: called after each epoch with the model and that epoch's row of the history.
    :param checkpoint: a folder in which the run is kept as it goes. The same call then resumes it.
    """
    options["seed"] = choose_seed(options.get("seed"), checkpoint)
    run = prepare_run(network, train, options, bool(calibrate)).resume(checkpoint)
    return run.run(progress=progress, callback=callback).finish(calibrate)
