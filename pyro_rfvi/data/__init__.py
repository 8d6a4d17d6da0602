"""Reading and checking the data that users pass.

Any `Data` becomes `Batches`. Training data become `Examples`, whose rows can be chosen, and which give `Batches` too.
"""

from .batches import Batches
from .examples import Examples
from .forms import Data, PerRow, Preprocess
from .inputs import Inputs
from .reading import annotate, as_batches, read
from .spec import InputSpec

__all__ = [
    "Batches",
    "Data",
    "Examples",
    "InputSpec",
    "Inputs",
    "PerRow",
    "Preprocess",
    "annotate",
    "as_batches",
    "read",
]
