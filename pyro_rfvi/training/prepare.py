"""Turning `fit`'s arguments into a run: first the data, then the model, then the optimiser's settings."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Unpack

import numpy as np
import torch
from torch import nn

from ..data import Data, Examples, Inputs, InputSpec, Preprocess, annotate, check_limit, inputs, read
from ..data.limits import MAX_FEATURES
from ..data.pixels import with_ranges
from ..models import BNN, Predictor
from ..networks import cut_head, from_timm
from ..novelty.base import checked_score
from ..runtime import distributed, exclusive, seeded
from ..saving import PathLike
from . import hardware, warm_start
from .checkpoint.file import Checkpoint
from .info import FitInfo
from .likelihood import choose_likelihood, outputs_needed
from .options import Options, with_defaults
from .recipes import resolve
from .settings import Settings, default_damping, default_epochs, default_rates
from .splits import Splits
from .standardize import check_normalized, standardize_inputs
from .stopping import SLOWDOWN
from .trainer import Trainer

Share = int | float | np.number | None
"""A `validation=` that asks for a split of the training data."""


def prepare(
    network: nn.Module | str, train: Data, *, calibrate: bool | None = None, **options: Unpack[Options]
) -> Trainer:
    """Check the data, split them, build the model and choose the settings: all that `fit` does before it trains.

    :param calibrate: whether the run is to be calibrated at its end. None expects that too, but only True checks now
        that the held-out data will do.
    """
    return prepare_run(network, train, options, calibrate)


def prepare_run(
    network: nn.Module | str,
    train: Data,
    options: Options,
    calibrate: bool | None = None,
    member: int = 0,
    convert: Callable[[BNN], BNN] | None = None,
) -> Trainer:
    """`prepare`, with the arguments that only ensembles and baselines need.

    :param member: an ensemble member's number. It changes the starting weights and the order, but not the split.
    :param convert: builds the model to train, on the same device, from the parts of the prepared BNN. Unless that
        shares the BNN's `posterior.loc`, its last layer gets the learning rate of a new one.
    """
    options = with_defaults(options)
    if isinstance(network, str) and options["pretrained"] is None:
        options["pretrained"] = True
    seed = choose_seed(options["seed"])
    info = FitInfo(
        seed=seed + 1_000_003 * member,
        member=member,
        calibrate=calibrate is None or calibrate,
        ordered=bool(options["ordered"]),
        freeze_backbone=options["freeze_backbone"],
        augment=options["augment"],
    )
    with seeded(info.seed, torch.device("cpu")):  # each step draws from this stream, so their order fixes the results
        problem = _Problem(network, train, options, seed)
        bnn, info = _build_model(problem, options, info)
        settings = _choose_settings(bnn, problem, options, info)
        precision = hardware.choose_precision(options["precision"], bnn, inputs.take(problem.x, slice(2)))
        if convert is not None:
            bnn, settings = _converted(bnn, convert, settings, options, info.seed)
        _configure(bnn, problem, options, precision)
        bnn.add_to_recipe(_record(bnn, info, network, precision))
        run = Trainer(bnn, problem.recipe, settings, _checked_splits(bnn, problem.splits, options, info), info)
    if calibrate:
        run.splits.check_held_out()  # before training, so that no work is lost
    return run


def choose_seed(seed: int | None, checkpoint: PathLike | None = None) -> int:
    """The run's seed, which all processes share: the one given, or else the checkpoint's, or else a new one."""
    if seed is None and checkpoint is not None:
        seed = Checkpoint.seed_in(checkpoint)
    distributed.join()
    if seed is None:
        with exclusive():  # or it would come from another thread's seeded stream, and shift it
            seed = int(torch.randint(2**31, (), device="cpu"))
    return distributed.gather(int(seed))[0]


class _Problem:
    """The data and the network, read and checked against each other."""

    def __init__(self, network: nn.Module | str, train: Data, options: Options, seed: int) -> None:
        module, self.preprocessing = _open_network(network, options["pretrained"], train)
        self.data = data = _read_train(train, self.preprocessing, options)  # before the split
        self.x = data.first_batch()[0]  # from all over the data
        self.backbone, self.linear = _cut_head(module, self.x)
        given = options["likelihood"]
        if isinstance(network, str):
            if options["pretrained"]:
                check_normalized(self.x, network)
            self.linear = nn.Linear(self.linear.in_features, outputs_needed(data.targets, data.classes, given))
        self.likelihood = choose_likelihood(given, options["class_weight"], data, self.linear.out_features)
        self.recipe = resolve(options["method"], self.likelihood)
        validation = _read_validation(data, self.preprocessing, options)
        self.splits = Splits.of(data, validation, self.likelihood, seed, options["ordered"])
        self.batch_size, chunk_size = _batch_sizes(data, len(self.splits.train), options)
        self.input_spec = InputSpec(_input_shape(data, self.splits.validation), data.columns, chunk_size)


def _build_model(problem: _Problem, options: Options, info: FitInfo) -> tuple[BNN, FitInfo]:
    """The model as training starts from it, with the same weights in every process, and what its network knows."""
    splits, linear = problem.splits, problem.linear
    guide = {"posterior": problem.recipe.posterior, "weight_noise": problem.recipe.weight_noise}
    bnn = BNN.from_parts(problem.backbone, linear, problem.likelihood, len(splits.train), **guide)
    bnn.input_spec = InputSpec(chunk_size=problem.input_spec.chunk_size)
    bnn.to(hardware.choose_device(options["device"], linear.weight, problem.data.targets))
    distributed.copy_from_first([*bnn.parameters(), *bnn.backbone.buffers()])
    info = warm_start.examine(bnn, linear, splits.train, options["pretrained"], info)
    if info.freeze_backbone:
        bnn.backbone.requires_grad_(False)
    if info.is_new and options["standardize"]:
        standardize_inputs(bnn, problem.x, splits.sample)
    if info.is_new and info.member:
        warm_start.reinitialize(bnn)
    hardware.try_channels_last(bnn, inputs.take(problem.x, slice(2)))
    return bnn, info


def _choose_settings(bnn: BNN, problem: _Problem, options: Options, info: FitInfo) -> Settings:
    epochs, lr, optimizer, decay = options["epochs"], options["lr"], options["optimizer"], options["weight_decay"]
    open_ended = epochs is None
    if epochs is None:
        epochs = default_epochs(bnn.num_data, problem.batch_size, info.pretrained and not info.freeze_backbone)
    rates = default_rates(bnn, optimizer, info.pretrained, info.head_fits) if lr is None else (lr, lr)
    is_stretched = open_ended and problem.recipe.early_stopping and problem.splits.validation is not None
    if is_stretched and lr is None and not (bnn.likelihood.is_discrete or info.pretrained):
        rates = rates[0] / SLOWDOWN, rates[1] / SLOWDOWN
    if decay is None:
        decay = (5e-4 if optimizer == "sgd" else 0.01) if problem.recipe.weight_decay else 0.0
    damping = default_damping(bnn, rates[1]) if info.head_fits and info.freeze_backbone and lr is None else 1.0
    clip_norm, accumulate = options["clip_norm"], options["accumulate"]
    return Settings(epochs, problem.batch_size, *rates, decay, optimizer, clip_norm, accumulate, damping, open_ended)


def _converted(
    bnn: BNN, convert: Callable[[BNN], BNN], settings: Settings, options: Options, seed: int
) -> tuple[BNN, Settings]:
    with seeded(seed, bnn.device):
        model = convert(bnn)
    if model.posterior.loc is not bnn.posterior.loc and options["lr"] is None:
        settings = replace(settings, head_lr=default_rates(bnn, settings.optimizer, False, False)[1])
    return model, settings


def _checked_splits(bnn: BNN, splits: Splits, options: Options, info: FitInfo) -> Splits:
    """Try the user's validation data on the model, and object to a split of rows that the network may have seen."""
    if splits.validation is not None and not isinstance(options["validation"], Share):
        bnn.features(inputs.take(splits.validation.first_batch()[0], slice(2)))
    return replace(splits, objection=warm_start.SEEN) if options["validation"] is None and info.head_fits else splits


def _configure(model: BNN, problem: _Problem, options: Options, precision: str) -> None:
    """Tell the model what its inputs are, which OOD score to fit, and how to run its backbone in training steps."""
    model.preprocessing, model.class_names = problem.preprocessing, problem.data.classes
    model.input_spec = problem.input_spec
    if options["novelty"] is not None:
        model.calibration.choose(checked_score(options["novelty"], model.likelihood))
    model.autocast = torch.bfloat16 if precision == "bfloat16" else None
    model.compiler = "inductor" if options["compile"] is True else options["compile"] or None


def _record(model: BNN, info: FitInfo, network: nn.Module | str, precision: str) -> dict[str, object]:
    facts = ("member", "ordered", "freeze_backbone", "pretrained", "is_new", "head_fits")
    return {name: getattr(info, name) for name in facts} | {
        "timm_name": network if isinstance(network, str) else None,
        "device": str(model.device),
        "precision": precision,
        "input_shape": model.input_spec.shape,
        "columns": model.input_spec.columns,
        "chunk_size": model.input_spec.chunk_size,
    }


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
    return hardware.upcast(network), None


def _read_train(train: Data, preprocessing: Preprocess, options: Options) -> Examples:
    data = read(train, preprocessing, options["batch_size"])
    data = annotate(data, options["groups"], options["sample_weight"])
    if not all(torch.equal(data.targets.nan_to_num(), y.nan_to_num()) for y in distributed.gather(data.targets)):
        raise ValueError("The processes were given different data: pass each the whole set, which fit shares out.")
    return data


def _batch_sizes(data: Examples, size: int, options: Options) -> tuple[int, int | None]:
    """The rows in a step, and the most in a pass without gradients, if the user's settings bound the memory."""
    given = data.batch_size if options["batch_size"] is None else options["batch_size"]
    batch_size = min(max(size // 16, 32), 128) if given is None else given
    if given is None and options["accumulate"] == 1:
        return batch_size, None
    return batch_size, 4 * math.ceil(batch_size / (max(options["accumulate"], 1) * distributed.world_size()))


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


def _input_shape(train: Examples, validation: Examples | None) -> inputs.Shape | None:
    """What predictions will accept. Images may be validated, and so used, at another size than they are trained at."""
    shapes = [train.shape, None if validation is None else validation.shape]
    are_images = all(shape is not None and len(shape) > 2 for shape in shapes)
    common = inputs.common_shape(shapes) if are_images else None
    return common if common and common[0] is not None else train.shape


def _read_validation(train: Examples, preprocessing: Preprocess, options: Options) -> Examples | float | None:
    """The examples to hold out, or their share."""
    data = options["validation"]
    if isinstance(data, Share):
        return None if data is None else float(data)
    if options["ordered"] or options["groups"] is not None:
        raise ValueError("groups= and ordered= say how to split the data: drop them, or the validation data.")
    try:
        return read(data, preprocessing, like=train)
    except (TypeError, ValueError) as error:
        error.add_note("This is about the data given as validation=.")
        raise
