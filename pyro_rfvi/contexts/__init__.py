"""Contexts: where a function-space prior and the posterior are compared at each step."""

from .adversarial import Adversarial
from .base import Context, InputContext, Points
from .batch import Batch
from .box import Box
from .corrupted import Corrupted
from .external import External
from .noise import Noise
from .redrawn import Redrawn

__all__ = [
    "Adversarial",
    "Batch",
    "Box",
    "Context",
    "Corrupted",
    "External",
    "InputContext",
    "Noise",
    "Points",
    "Redrawn",
]
