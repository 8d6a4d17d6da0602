"""Honest uncertainty for any PyTorch network, by function-space variational inference on Pyro."""

from . import contexts, guides, likelihoods, networks, priors
from .evaluation import evaluate
from .models import BNN, Ensemble
from .optim import FusedOptim
from .training import Recipe, fit, fit_ensemble
from .trajectory import Trajectory

__all__ = [
    "BNN",
    "Ensemble",
    "FusedOptim",
    "Recipe",
    "Trajectory",
    "contexts",
    "evaluate",
    "fit",
    "fit_ensemble",
    "guides",
    "likelihoods",
    "networks",
    "priors",
]
