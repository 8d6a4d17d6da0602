import torch
from torch import nn

from ..head import Head
from .point import Point


class MeanField(Point):
    """The paper's posterior: independent weights Ψ_qh ~ N(loc_qh, softplus(raw_scale_qh)²).

    The standard deviations start between 0.0025 and 0.0067. Keep weight decay off `raw_scale`.
    """

    def __init__(self, num_outputs: int, num_features: int) -> None:
        super().__init__(num_outputs, num_features)
        self.raw_scale = nn.Parameter(torch.empty_like(self.loc).uniform_(-6, -5))

    def forward(self) -> Head:
        return Head(self.loc, nn.functional.softplus(self.raw_scale))
