"""The Pyro models."""

from .bnn import BNN
from .ensemble import Ensemble
from .predictor import Predictor

__all__ = ["BNN", "Ensemble", "Predictor"]
