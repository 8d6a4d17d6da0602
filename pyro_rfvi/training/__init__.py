"""`fit`, and the parts that it is made of."""

from .ensemble import fit_ensemble
from .fit import fit
from .prepare import prepare
from .recipes import Recipe
from .trainer import Trainer

__all__ = ["Recipe", "Trainer", "fit", "fit_ensemble", "prepare"]
