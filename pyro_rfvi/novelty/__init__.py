"""Out-of-distribution (OOD) scores. Pass one as `novelty=` to `fit` or `calibrate`."""

from .base import InDistribution, Score
from .energy import Energy
from .entropy import Entropy
from .joint import Joint
from .knn import KNN
from .mahalanobis import Mahalanobis

__all__ = ["KNN", "Energy", "Entropy", "InDistribution", "Joint", "Mahalanobis", "Score"]
