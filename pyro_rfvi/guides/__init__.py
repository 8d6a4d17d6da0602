"""Variational posteriors q(Ψ) over the last layer. Pass one of the classes as `BNN(posterior=...)`."""

from .correlated import Correlated
from .mean_field import MeanField
from .point import Point

__all__ = ["Correlated", "MeanField", "Point"]
