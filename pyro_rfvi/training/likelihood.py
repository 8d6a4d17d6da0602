"""What the targets ask for: the likelihood, and the size of a new last layer."""

import copy

from torch import Tensor

from ..data import Examples, as_columns, check_labels
from ..data.limits import MAX_OUTPUTS
from ..likelihoods import Categorical, Gaussian, Likelihood
from ..likelihoods.base import ClassWeight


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


def choose_likelihood(
    given: Likelihood | None, class_weight: ClassWeight | None, data: Examples, num_outputs: int
) -> Likelihood:
    """A copy of the `given` likelihood, or the one that the targets imply, once they are checked against it."""
    y = data.targets
    if given is not None and not isinstance(given, Likelihood):
        raise TypeError(f"likelihood must be an instance such as likelihoods.Poisson(), got {given!r}.")
    likelihood = _infer_likelihood(y, num_outputs) if given is None else copy.deepcopy(given)
    likelihood.check(y)
    likelihood.check_learnable(as_columns(y, likelihood.width))
    return likelihood if class_weight is None else likelihood.with_class_weight(class_weight, y, data.weights)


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
