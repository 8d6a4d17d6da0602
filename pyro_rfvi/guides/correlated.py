from dataclasses import replace

import torch
from torch import nn

from ..distributions import Head
from .mean_field import MeanField


class Correlated(MeanField):
    """Weights that are correlated across features: row q of Ψ is N(loc_q, L diag(scale²_q) Lᵀ).

    All outputs share the unit lower-triangular L, so memory is Q·H + H². For one output this is every
    Gaussian. L starts at the identity, where the posterior is `MeanField`.
    """

    recordable = True

    def __init__(self, num_outputs: int, num_features: int) -> None:
        super().__init__(num_outputs, num_features)
        self.raw_mixing = nn.Parameter(torch.zeros(num_features + 1, num_features + 1))

    def forward(self) -> Head:
        # Adam moves every entry alike, so without this factor L would change faster the wider it is.
        mixing = self.raw_mixing.tril(-1) * len(self.raw_mixing) ** -0.5
        mixing.diagonal().fill_(1)
        return replace(super().forward(), mixing=mixing)
