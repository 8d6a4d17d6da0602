"""`fit`, and the parts that it is made of."""

from .ensemble import fit_ensemble
from .fit import fit
from .options import spell_out_options
from .prepare import prepare
from .recipes import Recipe
from .trainer import Trainer

__all__ = ["Recipe", "Trainer", "fit", "fit_ensemble", "prepare"]

spell_out_options(fit, like=fit)
spell_out_options(prepare, like=fit)
spell_out_options(fit_ensemble, like=fit)
