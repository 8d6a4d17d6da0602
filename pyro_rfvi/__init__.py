"""Honest uncertainty for any PyTorch network, by function-space variational inference on Pyro."""

from . import baselines, contexts, guides, likelihoods, networks, novelty, priors
from .data import ImageFolder
from .evaluation import evaluate, function_draws, plots, to_arviz
from .files import load, save
from .infer import FusedOptim, RecordedELBO
from .models import BNN, Ensemble
from .training import Recipe, fit, fit_ensemble
from .trajectory import Trajectory

__all__ = [
    "BNN",
    "Ensemble",
    "FusedOptim",
    "ImageFolder",
    "Recipe",
    "RecordedELBO",
    "Trajectory",
    "baselines",
    "contexts",
    "evaluate",
    "fit",
    "fit_ensemble",
    "function_draws",
    "guides",
    "likelihoods",
    "load",
    "networks",
    "novelty",
    "plots",
    "priors",
    "save",
    "to_arviz",
]


def __getattr__(name: str) -> type:
    if name in ("RFVIClassifier", "RFVIRegressor"):  # loaded on first use, since they need scikit-learn and pandas
        from . import estimators

        return getattr(estimators, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
