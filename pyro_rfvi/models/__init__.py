"""The Pyro models."""

from .all_layers import AllLayersBNN
from .bnn import BNN
from .ensemble import Ensemble
from .predictor import Predictor
from .sngp import SNGP
from .swag import SWAGNetwork

__all__ = ["BNN", "SNGP", "AllLayersBNN", "Ensemble", "Predictor", "SWAGNetwork"]
