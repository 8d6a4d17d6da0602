import math

from torch import Tensor

from ..predictions import Classification, Prediction
from .base import Score


class Entropy(Score):
    """The predictive entropy, as in the papers. For values it is Σ_d log std_d: a Gaussian's, up to a constant."""

    def forward(self, p: Prediction) -> Tensor:
        if isinstance(p, Classification):
            return p.entropy
        # A count's standard deviation overflows far from the data, and such an input must still rank highest.
        return p.std.log().nan_to_num(math.nan, 1e4).reshape(p.loc.shape[1:]).sum(-1)
