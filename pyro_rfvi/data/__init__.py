"""Reading and checking the data that users pass.

Any `Data` becomes `Batches`. Training data become `Examples`, whose rows can be chosen, and which give `Batches` too.
"""

from .batches import Batches
from .examples import Examples, Stream, Tensors
from .folders import ImageFolder
from .forms import Data, PerRow, Preprocess
from .inputs import Inputs, as_tensor
from .limits import check_limit, check_positive
from .per_row import as_groups, as_weights, effective
from .reading import annotate, as_batches, read
from .spec import InputSpec
from .targets import as_columns, check_counts, check_finite, check_labels
