"""The papers' methods, each as a choice of posterior, priors and the time when the priors begin."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import torch

from .. import contexts, guides, inputs, priors
from ..contexts.corruptions import fseb
from ..data import Batches
from ..likelihoods import Likelihood
from ..priors import Prior

if TYPE_CHECKING:
    from .trainer import Trainer


@dataclass(frozen=True)
class Recipe:
    """A method for `fit`. Pass one of your own as `method=`::

        Recipe("mine", lambda run: [priors.TrajectoryPrior(run.trajectory, top_k=3)], switch=0.8, snapshots=5)

    :param priors: builds the priors from the `Trainer`, which has `bnn`, `trajectory` and `data`.
    :param switch: the share of the steps that pass before it is called.
    :param snapshots: how many the trajectory takes, each 2% of the run apart, up to the switch.
    :param weight_decay: whether the optimiser's weight decay is on by default.
    :param on_features: whether the priors ignore the inputs, so that a frozen backbone's features can be cached.
    """

    name: str
    priors: Callable[["Trainer"], Sequence[Prior]] | None = None
    switch: float = 0.0
    snapshots: int = 0
    posterior: type[guides.Point] = guides.MeanField
    weight_noise: float = 0.0
    weight_decay: bool = True
    on_features: bool = False

    def __post_init__(self) -> None:
        if not 0 <= self.switch < 1:
            raise ValueError(f"switch must be at least 0 and below 1, got {self.switch}.")


def _rfvi(run: "Trainer") -> list[Prior]:
    if run.bnn.likelihood.is_discrete:
        top_k = 3 if run.bnn.likelihood.num_functions <= 10 else 10
        return [priors.TrajectoryPrior(run.trajectory, kl_weight=0.1, relative=True, top_k=top_k, subsets=(4, 32))]
    return [priors.TrajectoryPrior(run.trajectory)]


def _isotropic(run: "Trainer") -> list[Prior]:
    return [priors.IsotropicPrior()]


def _linearized(run: "Trainer") -> list[Prior]:
    return [priors.LinearizedPrior(run.bnn)]


def _gp(run: "Trainer") -> list[Prior]:
    x, y = zip(*Batches(run.data.sample.data), strict=True)
    return [priors.GPPrior.fit(inputs.concatenate(x), run.bnn.likelihood.ideal_outputs(torch.cat(y)))]


def _empirical_bayes(run: "Trainer") -> list[Prior]:
    is_image = any(tensor.ndim == 4 for tensor in inputs.tensors(run.data.train.first_batch()[0]))
    context = contexts.Corrupted([fseb] if is_image else None, size=run.settings.batch_size, with_batch=True)
    return [priors.EmpiricalBayesPrior(run.bnn, context, weight_precision=10.0)]


def _weight_space(run: "Trainer") -> list[Prior]:
    return [priors.WeightPrior()]


RECIPES = {
    recipe.name: recipe
    for recipe in (
        Recipe("map", posterior=guides.Point, on_features=True),
        Recipe("rfvi", _rfvi, switch=0.8, snapshots=5, on_features=True),
        Recipe("tfvi-isotropic", _isotropic),
        Recipe("tfvi-linearized", _linearized),
        Recipe("tfvi-gp", _gp),
        Recipe("fseb", _empirical_bayes, posterior=guides.Point, weight_decay=False),
        Recipe("fseb-vi", _empirical_bayes, posterior=guides.Point, weight_decay=False, weight_noise=1e-3),
        Recipe("wvi-last-layer", _weight_space, on_features=True),
    )
}


def resolve(method: str | Recipe, likelihood: Likelihood) -> Recipe:
    """The recipe that a name stands for, for this kind of target."""
    if isinstance(method, Recipe):
        return method
    if method != "auto" and method not in RECIPES:
        raise ValueError(f"method must be a Recipe or one of {['auto', *RECIPES]}, got {method!r}.")
    recipe = RECIPES["rfvi" if method == "auto" else method]
    return replace(recipe, switch=0.5) if recipe.name == "rfvi" and not likelihood.is_discrete else recipe
