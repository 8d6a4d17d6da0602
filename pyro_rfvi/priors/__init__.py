"""Priors. Pass any number of them to `BNN.set_priors`."""

from .base import Prior
from .empirical_bayes import EmpiricalBayesPrior
from .gp import GPPrior
from .isotropic import IsotropicPrior
from .linearized import LinearizedPrior
from .trajectory import TrajectoryPrior
from .weight import WeightPrior

__all__ = [
    "EmpiricalBayesPrior",
    "GPPrior",
    "IsotropicPrior",
    "LinearizedPrior",
    "Prior",
    "TrajectoryPrior",
    "WeightPrior",
]
