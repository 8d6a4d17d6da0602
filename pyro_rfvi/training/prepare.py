"""Turning `fit`'s arguments into a run."""

import copy
import warnings
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from .. import distributed, inputs
from ..data import Data, class_names
from ..inputs import Inputs
from ..likelihoods import Categorical, Likelihood
from ..models import BNN, Predictor
from ..modes import seeded
from ..networks import cut_head, from_timm
from . import examples, hardware, start
from .recipes import Recipe, resolve
from .settings import Settings, default_damping, default_epochs, default_rates
from .splits import Splits
from .trainer import Trainer


def prepare(
    network: nn.Module | str,
    train: Data,
    *,
    method: str | Recipe = "auto",
    epochs: int | None = None,
    validation: Data | float | None = None,
    likelihood: Likelihood | None = None,
    class_weight: Literal["balanced"] | Sequence[float] | Tensor | None = None,
    batch_size: int | None = None,
    lr: float | None = None,
    optimizer: Literal["adamw", "sgd"] = "adamw",
    weight_decay: float | None = None,
    clip_norm: float | None = None,
    accumulate: int = 1,
    augment: Callable[[Any], Inputs] | None = None,
    freeze_backbone: bool = False,
    device: torch.device | str | None = None,
    precision: str = "auto",
    compile: bool | str = False,
    seed: int | None = None,
    member: int = 0,
) -> Trainer:
    """Check the data, split them, build the model and choose the settings: all that `fit` does before it trains.

    :param method: "auto", a key of `recipes.RECIPES`, or a `Recipe`.
    :param epochs: by default 20, or more on small data to reach 1,500 steps; 10, or 300 steps, if pretrained.
    :param validation: held-out data, or the share to split off by class. By default 10%, and at most 5,000 rows.
    :param likelihood: by default `Gaussian` for float targets and `Categorical` for integer ones. It is copied.
    :param batch_size: over all processes. By default the DataLoader's, or a sixteenth of the data between 32 and 128.
    :param lr: the peak rate. By default it falls with the network's size, and is a tenth for pretrained weights.
    :param accumulate: send each batch through the network in this many parts, to save memory.
    :param augment: a function on each training batch's inputs, such as `contexts.corruptions.crop_and_flip`.
    :param freeze_backbone: train the last layer only, with BatchNorm frozen too. A last layer that predicts
        the data well already moves the less the fewer they are, unless `lr` is given.
    :param device: by default a GPU if there is one.
    :param precision: the backbone's in training steps: "auto", "float32" or "bfloat16".
    :param compile: run the backbone's training steps through `torch.compile`; a string names the backend.
    :param seed: fixes the split, the order and the noise. By default it is drawn from torch's generator.
    :param member: an ensemble member's number. It changes the starting weights and the order, but not the split.
    """
    seed = choose_seed(seed)
    run_seed = seed + 1_000_003 * member
    with seeded(run_seed, torch.device("cpu")):
        timm_name, preprocessing = None, None
        if isinstance(network, str):
            timm_name, (network, preprocessing) = network, from_timm(network, num_outputs=1)
        if not isinstance(network, nn.Module):
            raise TypeError(f"network must be a torch.nn.Module or a timm model's name, got {type(network).__name__}.")
        if isinstance(network, Predictor):
            raise TypeError(
                f"network must be a plain torch.nn.Module, got a {type(network).__name__}: "
                "to train that further, run SVI on its model and guide."
            )
        data, names = examples.read(train, preprocessing, batch_size), class_names(train)
        if not all(
            torch.equal(data.targets.nan_to_num(), other.nan_to_num()) for other in distributed.gather(data.targets)
        ):
            raise ValueError("The processes were given different data: pass each the whole set, which fit shares out.")
        x, y = data.first_batch()
        backbone, linear = _cut_head(network, x)
        if timm_name is not None:
            linear = nn.Linear(linear.in_features, _outputs_needed(data.targets, names, likelihood))
        likelihood = _choose_likelihood(likelihood, class_weight, data.targets, linear.out_features)
        recipe = resolve(method, likelihood)
        if isinstance(validation, int | float | np.number):
            validation = float(validation)
        elif validation is not None:
            validation = examples.read(validation, preprocessing)
        splits = Splits.of(data, validation, likelihood, seed)

        size = len(splits.train)
        bnn = BNN.from_parts(
            backbone, linear, likelihood, size, posterior=recipe.posterior, weight_noise=recipe.weight_noise
        )
        bnn.preprocessing, bnn.class_names = preprocessing, names
        bnn.to(hardware.choose_device(device, linear.weight.dtype))
        distributed.copy_from_first([*bnn.parameters(), *bnn.backbone.buffers()])
        h = bnn.features(x)
        fits = start.adopt_targets(bnn, splits.train.targets, h, y)
        pretrained = fits or timm_name is not None or start.looks_pretrained(bnn.backbone)
        if freeze_backbone:
            bnn.backbone.requires_grad_(False)
        if member and not pretrained:
            start.reinitialize(bnn)
        hardware.try_channels_last(bnn, inputs.take(x, slice(2)))
        precision = hardware.choose_precision(precision, bnn)
        bnn.autocast = torch.bfloat16 if precision == "bfloat16" else None
        bnn.compiler = "inductor" if compile is True else compile or None
        bnn.recipe = {
            "timm_name": timm_name,
            "pretrained": pretrained,
            "precision": precision,
            "freeze_backbone": freeze_backbone,
        }

        if batch_size is None:
            batch_size = data.batch_size or min(max(size // 16, 32), 128)
        if epochs is None:
            epochs = default_epochs(size, batch_size, fine_tuning=pretrained and not freeze_backbone)
        rates = default_rates(bnn, optimizer, pretrained, fits) if lr is None else (lr, lr)
        if weight_decay is None:
            weight_decay = (5e-4 if optimizer == "sgd" else 0.01) if recipe.weight_decay else 0.0
        is_add_on = freeze_backbone and lr is None and start.is_trained(linear, bnn, h, y)
        damping = default_damping(bnn, rates[1]) if is_add_on else 1.0
        settings = Settings(epochs, batch_size, *rates, weight_decay, optimizer, clip_norm, accumulate, damping)
        return Trainer(bnn, recipe, settings, splits, run_seed, augment)


def choose_seed(seed: int | None) -> int:
    """The run's seed, which all processes share."""
    distributed.join()
    return distributed.gather(int(torch.randint(2**31, (), device="cpu")) if seed is None else int(seed))[0]


def _cut_head(network: nn.Module, x: Inputs) -> tuple[nn.Module, nn.Linear]:
    try:
        return cut_head(network, x)
    except RuntimeError as error:
        error.add_note(
            f"The network was given inputs of {inputs.describe(inputs.take(x, slice(2)))}. Check their shape, and "
            "convert integers to floats unless they are tokens."
        )
        raise


def _outputs_needed(y: Tensor, names: list[str] | None, likelihood: Likelihood | None) -> int:
    if likelihood is not None:
        return likelihood.num_outputs
    if y.is_floating_point():
        return y.shape[1:].numel()
    return max(int(y.max()) + 1, len(names or ()))


def _choose_likelihood(given: Likelihood | None, class_weight: Any, y: Tensor, num_outputs: int) -> Likelihood:
    if given is not None and not isinstance(given, Likelihood):
        raise TypeError(f"likelihood must be an instance such as likelihoods.Poisson(), got {given!r}.")
    likelihood = start.infer_likelihood(y, num_outputs) if given is None else copy.deepcopy(given)
    likelihood.check(y)
    if isinstance(likelihood, Categorical):
        labels, counts = y.unique(return_counts=True)
        if len(labels) < 2:
            raise ValueError(f"Every label is {labels[0].item()}: a classifier needs examples of at least 2 classes.")
        if (counts == 1).any():
            warnings.warn(
                f"Classes {labels[counts == 1].tolist()} have one example each, too few to learn.",
                stacklevel=2,
            )
    if class_weight is None:
        return likelihood
    if not isinstance(likelihood, Categorical):
        raise ValueError(f"class_weight needs class labels, and the likelihood is {type(likelihood).__name__}.")
    if isinstance(class_weight, str) and class_weight == "balanced":
        class_weight = start.balanced_weights(y, likelihood.num_outputs)
    return Categorical(likelihood.num_outputs, class_weight)
