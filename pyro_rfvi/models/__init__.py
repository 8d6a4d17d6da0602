"""The Pyro models."""

from .base import Predictor
from .baselines.all_layers import AllLayersBNN
from .baselines.sngp import SNGP
from .baselines.swag import SWAGNetwork
from .bnn import BNN
from .ensemble import Ensemble
