"""Posteriors over the weights.

`Point`, `MeanField` and `Correlated` are over the last layer, Ψ: pass one of them as `BNN(posterior=...)`.
`AllLayers`, `SWAG` and `Laplace` serve the baselines.
"""

from .all_layers import AllLayers
from .correlated import Correlated
from .laplace import Laplace
from .mean_field import MeanField
from .point import Point
from .swag import SWAG

__all__ = ["SWAG", "AllLayers", "Correlated", "Laplace", "MeanField", "Point"]
