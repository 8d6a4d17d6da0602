"""Turning `fit`'s arguments into a run."""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from ..data import examples, inputs
from ..data.batches import Batches, Data, Preprocess, check_columns, class_names, column_names
from ..data.inputs import Inputs
from ..data.limits import MAX_FEATURES, check_limit
from ..data.pixels import with_ranges
from ..data.spec import InputSpec
from ..likelihoods import Likelihood
from ..models import BNN, Predictor
from ..networks import cut_head, from_timm
from ..novelty.base import Score, checked_score
from ..runtime import distributed
from ..runtime.modes import exclusive, seeded
from . import hardware, warm_start
from .info import FitInfo
from .likelihood import choose_likelihood, outputs_needed
from .rates import default_rates
from .recipes import Recipe, resolve
from .settings import Settings, default_damping, default_epochs
from .splits import Splits
from .standardize import check_normalized, standardize_inputs
from .stopping import SLOWDOWN
from .trainer import Trainer


def prepare(
    network: nn.Module | str,
    train: Data,
    *,
    method: str | Recipe = "auto",
    epochs: int | None = None,
    validation: Data | float | None = None,
    groups: Any = None,
    ordered: bool = False,
    sample_weight: Any = None,
    likelihood: Likelihood | None = None,
    novelty: Score | None = None,
    class_weight: Literal["balanced"] | Sequence[float] | Tensor | None = None,
    batch_size: int | None = None,
    lr: float | None = None,
    optimizer: Literal["adamw", "sgd"] = "adamw",
    weight_decay: float | None = None,
    clip_norm: float | None = None,
    accumulate: int = 1,
    augment: Callable[[Any], Inputs] | None = None,
    pretrained: bool | None = None,
    freeze_backbone: bool = False,
    standardize: bool = True,
    device: torch.device | str | None = None,
    precision: str = "auto",
    compile: bool | str = False,
    seed: int | None = None,
    member: int = 0,
) -> Trainer:
    """Check the data, split them, build the model and choose the settings: all that `fit` does before it trains.

    :param method: "auto", a key of `recipes.RECIPES`, or a `Recipe`.
    :param epochs: by default 20, or more on small data to reach 1,500 steps; 10, or 300 steps, if pretrained.
        "auto" then takes from half to four times that, for as long as the held-out data gain.
    :param validation: held-out data, or the share to split off by class. By default 10%, or up to 20% of few
        groups, and at most 5,000 rows. Identical inputs stay on one side of the split.
    :param groups: an id for each row, such as a patient's. A group stays on one side of the split too.
    :param ordered: hold out the last rows, as suits data in order of time.
    :param sample_weight: how much each row counts, in training and in calibration. Only the ratios matter.
    :param likelihood: by default `Gaussian` for float targets and `Categorical` for integer ones. It is copied.
    :param novelty: the OOD score that calibration fits, such as `novelty.Mahalanobis()`; by default `Joint()`.
    :param batch_size: over all processes. By default the DataLoader's, or a sixteenth of the data between 32 and 128.
    :param lr: the peak rate. By default it falls with the network's size, and is a tenth for pretrained weights,
        or about 5e-5 for a pretrained transformer.
    :param accumulate: send each batch through the network in this many parts, to save memory.
    :param augment: a function on each training batch's inputs, such as `contexts.corruptions.crop_and_flip`.
    :param pretrained: whether the network's weights know something. By default a timm name's and a Hugging Face
        checkpoint's do. Other weights are taken for new only if they are still as an initialiser draws them.
    :param freeze_backbone: train the last layer only, with BatchNorm frozen too. A last layer that predicts
        the data well already moves the less the fewer they are, unless `lr` is given.
    :param standardize: give a new network a fixed first layer that standardises inputs far from unit size.
    :param device: by default a GPU if there is one.
    :param precision: the backbone's in training steps: "auto", "float32" or "bfloat16".
    :param compile: run the backbone's training steps through `torch.compile`; a string names the backend.
    :param seed: fixes the split, the order and the noise. By default it is drawn from torch's generator.
    :param member: an ensemble member's number. It changes the starting weights and the order, but not the split.
    """
    _check_flags(ordered, pretrained)
    seed = choose_seed(seed)
    run_seed = seed + 1_000_003 * member
    with seeded(run_seed, torch.device("cpu")):
        timm_name = network if isinstance(network, str) else None
        pretrained = (True if timm_name else None) if pretrained is None else bool(pretrained)
        network, preprocessing = _open_network(network, pretrained, train)
        data, names = _read_train(train, preprocessing, batch_size, groups, sample_weight), class_names(train)
        x = data.first_batch()[0]
        backbone, linear = _cut_head(network, x)
        if timm_name is not None:
            if pretrained:
                check_normalized(x, timm_name)
            linear = nn.Linear(linear.in_features, outputs_needed(data.targets, names, likelihood))
        likelihood = choose_likelihood(likelihood, class_weight, data, linear.out_features)
        recipe = _choose_recipe(method, likelihood, x)
        held_out = _read_validation(validation, train, preprocessing, is_split=ordered or groups is not None)
        splits = Splits.of(data, held_out, likelihood, seed, ordered)

        size = len(splits.train)
        is_bounded = batch_size is not None or data.batch_size is not None or accumulate != 1
        if batch_size is None:
            batch_size = data.batch_size or min(max(size // 16, 32), 128)
        bnn = BNN.from_parts(
            backbone, linear, likelihood, size, posterior=recipe.posterior, weight_noise=recipe.weight_noise
        )
        bnn.preprocessing, bnn.class_names = preprocessing, names
        bnn.add_to_recipe(
            {
                "timm_name": timm_name,
                "member": member,
                "ordered": bool(ordered),
                "freeze_backbone": freeze_backbone,
            }
        )
        bnn.input_spec = InputSpec(chunk_size=_chunk_size(batch_size, accumulate) if is_bounded else None)
        if novelty is not None:
            bnn.calibration.choose(checked_score(novelty, likelihood))
        _place(bnn, hardware.choose_device(device, linear.weight, data.targets))
        known = warm_start.examine(bnn, linear, splits.train, pretrained)
        if known.fits and validation is None:
            splits = replace(splits, objection=warm_start.SEEN)
        if freeze_backbone:
            bnn.backbone.requires_grad_(False)
        if known.is_new and standardize:
            standardize_inputs(bnn, x, splits.sample)
        if known.is_new and member:
            warm_start.reinitialize(bnn)
        _speed_up(bnn, x, precision, compile)
        bnn.expect_inputs(input_shape=_input_shape(data, splits.validation), columns=column_names(train))
        bnn.add_to_recipe(
            {
                "pretrained": known.pretrained,
                "is_new": known.is_new,
                "head_fits": known.fits,
                "input_shape": bnn.input_spec.shape,
                "columns": bnn.input_spec.columns,
                "chunk_size": bnn.input_spec.chunk_size,
            }
        )
        if isinstance(held_out, examples.Examples):
            bnn.features(inputs.take(held_out.first_batch()[0], slice(2)))  # a wrong shape shows before training

        open_ended = epochs is None
        if epochs is None:
            epochs = default_epochs(size, batch_size, fine_tuning=known.pretrained and not freeze_backbone)
        rates = default_rates(bnn, optimizer, known.pretrained, known.fits) if lr is None else (lr, lr)
        is_stretched = open_ended and recipe.early_stopping and splits.validation is not None
        if is_stretched and lr is None and not (likelihood.is_discrete or known.pretrained):
            rates = rates[0] / SLOWDOWN, rates[1] / SLOWDOWN
        if weight_decay is None:
            weight_decay = (5e-4 if optimizer == "sgd" else 0.01) if recipe.weight_decay else 0.0
        damping = default_damping(bnn, rates[1]) if known.fits and freeze_backbone and lr is None else 1.0
        settings = Settings(
            epochs, batch_size, *rates, weight_decay, optimizer, clip_norm, accumulate, damping, open_ended
        )
        info = FitInfo(
            seed=run_seed,
            member=member,
            ordered=bool(ordered),
            freeze_backbone=freeze_backbone,
            pretrained=known.pretrained,
            is_new=known.is_new,
            head_fits=known.fits,
            augment=augment,
        )
        return Trainer(bnn, recipe, settings, splits, info)


def choose_seed(seed: int | None) -> int:
    """The run's seed, which all processes share."""
    distributed.join()
    if seed is None:
        with exclusive():  # or it would come from another thread's seeded stream, and shift it
            seed = int(torch.randint(2**31, (), device="cpu"))
    return distributed.gather(int(seed))[0]


def _check_flags(ordered: Any, pretrained: Any) -> None:
    if not isinstance(ordered, bool | np.bool_):
        raise TypeError(f"ordered must be True or False, got {ordered!r:.50}: sort the rows by time first.")
    if not isinstance(pretrained, bool | np.bool_ | None):
        raise TypeError(f"pretrained must be True, False or None, got {pretrained!r:.50}: load any weights first.")


def _open_network(network: nn.Module | str, pretrained: bool | None, train: Data) -> tuple[nn.Module, Preprocess]:
    """The network, with no half-precision weights, and the preprocessing that a timm name comes with."""
    if isinstance(network, str):
        network, preprocessing = from_timm(network, 1) if pretrained else from_timm(network, 1, pretrained=False)
        return network, with_ranges(preprocessing, train)
    if not isinstance(network, nn.Module):
        raise TypeError(f"network must be a torch.nn.Module or a timm model's name, got {type(network).__name__}.")
    if isinstance(network, Predictor):
        raise TypeError(
            f"network must be a plain torch.nn.Module, got a {type(network).__name__}: "
            "to train that further, run SVI on its model and guide."
        )
    has_halves = any(weight.is_floating_point() and weight.itemsize == 2 for weight in network.parameters())
    return hardware.upcast(copy.deepcopy(network)) if has_halves else network, None


def _read_train(
    train: Data, preprocessing: Preprocess, batch_size: int | None, groups: Any, sample_weight: Any
) -> examples.Examples:
    data = examples.annotate(examples.read(train, preprocessing, batch_size), groups, sample_weight)
    if not all(torch.equal(data.targets.nan_to_num(), y.nan_to_num()) for y in distributed.gather(data.targets)):
        raise ValueError("The processes were given different data: pass each the whole set, which fit shares out.")
    return data


def _choose_recipe(method: str | Recipe, likelihood: Likelihood, x: Inputs) -> Recipe:
    recipe = resolve(method, likelihood)
    if recipe.name == "tfvi-gp" and not (isinstance(x, Tensor) and x.is_floating_point()):
        raise ValueError(
            f'"tfvi-gp" has a kernel on one tensor of real inputs, got {inputs.describe(x)}: for tokens use "rfvi".'
        )
    return recipe


def _chunk_size(batch_size: int, accumulate: int) -> int:
    """The most rows for a pass without gradients, which needs far less memory a row than a training step."""
    return 4 * math.ceil(batch_size / (max(accumulate, 1) * distributed.world_size()))


def _place(bnn: BNN, device: torch.device) -> None:
    """Move the model to its device, with the same weights in every process."""
    bnn.to(device).add_to_recipe({"device": str(device)})
    distributed.copy_from_first([*bnn.parameters(), *bnn.backbone.buffers()])


def _speed_up(bnn: BNN, x: Inputs, precision: str, compile: bool | str) -> None:
    x = inputs.take(x, slice(2))
    hardware.try_channels_last(bnn, x)
    precision = hardware.choose_precision(precision, bnn, x)
    bnn.add_to_recipe({"precision": precision})
    bnn.autocast = torch.bfloat16 if precision == "bfloat16" else None
    bnn.compiler = "inductor" if compile is True else compile or None


def _cut_head(network: nn.Module, x: Inputs) -> tuple[nn.Module, nn.Linear]:
    try:
        backbone, linear = cut_head(network, x)
    except RuntimeError as error:
        error.add_note(
            f"The network was given inputs of {inputs.describe(inputs.take(x, slice(2)))}. Check their shape, and "
            "convert integers to floats unless they are tokens."
        )
        raise
    check_limit(linear.in_features, MAX_FEATURES, "inputs to the last layer", "pool them, or add a narrower layer")
    return backbone, linear


def _input_shape(train: examples.Examples, validation: examples.Examples | None) -> inputs.Shape | None:
    """What predictions will accept. Images may be validated, and so used, at another size than they are trained at."""
    shapes = [train.shape, None if validation is None else validation.shape]
    are_images = all(shape is not None and len(shape) > 2 for shape in shapes)
    common = inputs.common_shape(shapes) if are_images else None
    return common if common and common[0] is not None else train.shape


def _read_validation(
    data: Data | float | None, train: Data, preprocessing: Preprocess, is_split: bool
) -> examples.Examples | float | None:
    """The examples to hold out, or their share. `is_split` is whether the user has said how to split."""
    if data is None or isinstance(data, int | float | np.number):
        return None if data is None else float(data)
    if is_split:
        raise ValueError("groups= and ordered= say how to split the data: drop them, or the validation data.")
    try:
        check_columns(data, column_names(train))
        held_out = examples.read(data, preprocessing)
    except (TypeError, ValueError) as error:
        error.add_note("This is about the data given as validation=.")
        raise
    names, own_names = class_names(train), class_names(data)
    if names is None or own_names in (None, names):
        return held_out
    # Its classes are matched to the model's by name, as `evaluate` matches them.
    return examples.read(Batches(data, preprocessing, classes=names))
