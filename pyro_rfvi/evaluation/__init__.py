"""Scoring a model, and looking at it."""

from . import plots
from .arviz import to_arviz
from .draws import function_draws
from .evaluate import evaluate
