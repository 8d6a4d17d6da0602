"""What the targets ask for: the likelihood, the size of a new last layer, and whether there is anything to learn."""

import copy
import warnings
from typing import Any

from torch import Tensor

from ..data.examples import Examples
from ..data.limits import MAX_COUNT, MAX_OUTPUTS, MAX_SPREAD, check_limit
from ..data.targets import as_columns, check_labels
from ..likelihoods import Categorical, Gaussian, Likelihood, Poisson


def outputs_needed(y: Tensor, names: list[str] | None, likelihood: Likelihood | None) -> int:
    """The size of a new last layer. Label k is always output k, also if some labels do not occur."""
    if isinstance(likelihood, Likelihood):
        return likelihood.num_outputs
    if y.is_floating_point():
        values = y.unique()
        if len(values) > 1 and values[0].item() in (0, 1) and (values.diff() == 1).all():
            raise ValueError(
                f"The targets are floats, but whole numbers from {values[0]:g} to {values[-1]:g}: pass them as "
                "integers if they are labels, or likelihood=likelihoods.Gaussian() if they are amounts."
            )
        return y.shape[1:].numel()
    size, seen = int(y.max()) + 1, len(y.unique())
    if size > max(2 * seen, 10, len(names or ())):
        raise ValueError(
            f"The labels reach {size - 1:,}, but only {seen} occur: renumber them from 0. If they are amounts, or the "
            "other classes exist, pass likelihood=."
        )
    check_labels(y, MAX_OUTPUTS)
    return max(size, len(names or ()), 2)


def choose_likelihood(given: Likelihood | None, class_weight: Any, data: Examples, num_outputs: int) -> Likelihood:
    """A copy of the `given` likelihood, or the one that the targets imply, once they are checked against it."""
    y = data.targets
    if given is not None and not isinstance(given, Likelihood):
        raise TypeError(f"likelihood must be an instance such as likelihoods.Poisson(), got {given!r}.")
    likelihood = _infer_likelihood(y, num_outputs) if given is None else copy.deepcopy(given)
    likelihood.check(y)
    _check_learnable(likelihood, as_columns(y, likelihood.width))
    if class_weight is None:
        return likelihood
    if not isinstance(likelihood, Categorical):
        raise ValueError(f"class_weight needs class labels, and the likelihood is {type(likelihood).__name__}.")
    if isinstance(class_weight, str) and class_weight == "balanced":
        class_weight = _balanced_weights(y, data.weights, likelihood.num_outputs)
    return Categorical(likelihood.num_outputs, class_weight)


def _infer_likelihood(y: Tensor, num_outputs: int) -> Likelihood:
    """Float targets regress, and integer ones classify."""
    width = y.shape[1:].numel()
    if y.is_floating_point() and width == num_outputs:
        if y.unique().tolist() == [0, 1]:
            raise ValueError(
                "The targets are floats, but all 0 or 1. Pass integer labels for classes, or likelihood="
                f"likelihoods.Bernoulli({width}) for yes-or-no labels, or likelihoods.Gaussian({width}) for amounts."
            )
        return Gaussian(width)
    if not y.is_floating_point() and width == 1 and num_outputs > 1:
        return Categorical(num_outputs)
    raise ValueError(
        f"Cannot tell the task from {y.dtype} targets of shape {tuple(y.shape)} and a network with {num_outputs} "
        "outputs. Pass integer labels with an output for each class, floats with an output for each column, "
        "or likelihood=."
    )


def _check_learnable(likelihood: Likelihood, y: Tensor) -> None:
    """Raise if the valid targets y (N, D) leave nothing to learn, or are beyond the arithmetic."""
    is_constant = (y == y[0]).all(0)
    if likelihood.is_discrete and is_constant.all():
        label = y[0].squeeze().tolist()
        raise ValueError(f"Every label is {label}: a classifier needs examples of at least 2 classes.")
    if not likelihood.is_discrete and is_constant.any():
        column = int(is_constant.nonzero()[0])
        raise ValueError(
            f"Target column {column} is constant, at {y[0, column].item():g}, so there is nothing to learn from it: "
            "check the targets, or drop that column."
        )
    if isinstance(likelihood, Categorical):
        labels, counts = y.unique(return_counts=True)
        if (counts == 1).any():
            warnings.warn(
                f"Classes {labels[counts == 1].tolist()} have one example each, too few to learn.", stacklevel=3
            )
    if isinstance(likelihood, Poisson):
        check_limit(int(y.max().item()), MAX_COUNT, "as a count", "use Gaussian for such amounts")
    if isinstance(likelihood, Gaussian):
        spreads = y.double().amax(0) - y.double().amin(0)
        if (extreme := spreads[(spreads > MAX_SPREAD) | (spreads < 1 / MAX_SPREAD)]).numel():
            raise ValueError(
                f"The targets span {extreme[0]:.3g}, and the limits are {1 / MAX_SPREAD:g} and {MAX_SPREAD:g}: "
                "change their units, or take logarithms."
            )


def _balanced_weights(y: Tensor, weights: Tensor | None, num_classes: int) -> Tensor:
    """Class weights that make all classes count alike, and average 1 over the examples."""
    totals = y.reshape(-1).long().bincount(weights, minlength=num_classes)
    return totals.sum() / (totals.count_nonzero() * totals.where(totals > 0, 1))
