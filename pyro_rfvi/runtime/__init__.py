"""What the process and its devices impose: eval mode, seeds, dtypes and other ranks."""

from .fitted import Configured, Fitted
from .modes import evaluating, exclusive, seeded
from .parts import attributes_of, declares, settings_of
from .precision import FullPrecision, converted, has_float64, in_float64, keeping_precision, moved_to
