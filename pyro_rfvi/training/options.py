"""The options that `fit`, `prepare`, `fit_ensemble` and the baselines share. `fit` describes them."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable
from typing import Any, Literal, TypedDict, cast

import numpy as np
import torch

from ..data import Data, Inputs, PerRow
from ..likelihoods.base import ClassWeight, Likelihood
from ..novelty import Score
from .recipes import Recipe


class Options(TypedDict, total=False):
    method: str | Recipe
    epochs: int | None
    validation: Data | float | None
    groups: PerRow | None
    ordered: bool
    sample_weight: PerRow | None
    likelihood: Likelihood | None
    novelty: Score | None
    class_weight: ClassWeight | None
    batch_size: int | None
    lr: float | None
    optimizer: Literal["adamw", "sgd"]
    weight_decay: float | None
    clip_norm: float | None
    accumulate: int
    augment: Callable[[Any], Inputs] | None
    pretrained: bool | None
    freeze_backbone: bool
    standardize: bool
    device: torch.device | str | None
    precision: str
    compile: bool | str
    seed: int | None


DEFAULTS = dict.fromkeys(Options.__annotations__) | Options(
    method="auto",
    ordered=False,
    optimizer="adamw",
    accumulate=1,
    freeze_backbone=False,
    standardize=True,
    precision="auto",
    compile=False,
)


def with_defaults(options: Options) -> Options:
    if unknown := [name for name in options if name not in DEFAULTS]:
        raise TypeError(f"Got an unexpected keyword argument {unknown[0]!r}: help(fit) lists the options.")
    if not isinstance(ordered := options.get("ordered", False), bool | np.bool_):
        raise TypeError(f"ordered must be True or False, got {ordered!r:.50}: sort the rows by time first.")
    if not isinstance(pretrained := options.get("pretrained"), bool | np.bool_ | None):
        raise TypeError(f"pretrained must be True, False or None, got {pretrained!r:.50}: load any weights first.")
    return cast(Options, DEFAULTS | options)


def spell_out_options(function: Callable[..., object], like: Callable[..., object]) -> None:
    """Make `help(function)` list its `**options` one by one, as `like` describes them."""
    signature, doc = inspect.signature(function), inspect.getdoc(function) or ""
    options = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=DEFAULTS[name], annotation=hint.__forward_arg__)
        for name, hint in Options.__annotations__.items()
    ]
    signature = signature.replace(parameters=[*list(signature.parameters.values())[:-1], *options])
    for entry, name in re.findall(r"(\n:param (\w+):.*(?:\n .*)*)", inspect.getdoc(like) or ""):
        if name in signature.parameters and f":param {name}:" not in doc:
            doc += entry
    function.__doc__, vars(function)["__signature__"] = doc, signature
