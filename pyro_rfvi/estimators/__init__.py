"""scikit-learn estimators for tables. Importing this package loads scikit-learn and pandas."""

from .classifier import RFVIClassifier
from .regressor import RFVIRegressor

__all__ = ["RFVIClassifier", "RFVIRegressor"]
