"""`fit`, and the parts that it is made of."""

from .fit import fit, fit_ensemble
from .prepare import prepare
from .recipes import Recipe
from .trainer import Trainer

__all__ = ["Recipe", "Trainer", "fit", "fit_ensemble", "prepare"]
