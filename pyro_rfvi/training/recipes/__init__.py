"""Methods for `fit`: each is a posterior, priors and the time when the priors begin."""

from dataclasses import replace

from ...likelihoods import Likelihood
from . import auto
from .base import Recipe, Run
from .papers import RECIPES


def resolve(method: str | Recipe, likelihood: Likelihood) -> Recipe:
    """The recipe that a name stands for, for this kind of target."""
    if isinstance(method, Recipe):
        return method
    if method == "auto":
        return auto.CLASSES if likelihood.is_discrete else auto.VALUES
    if method not in RECIPES:
        raise ValueError(f"method must be a Recipe or one of {['auto', *RECIPES]}, got {method!r}.")
    return replace(RECIPES[method], switch=0.5) if method == "rfvi" and not likelihood.is_discrete else RECIPES[method]
