import torch
from torch import Tensor, nn

from ..distributions import Head
from .point import Point


class Laplace(Point):
    """A point estimate of Ψ, given a covariance after training: row q is N(loc_q, gain_q · precision⁻¹).

    The covariance is kept as L diag(scale²) Lᵀ. It and `gain` (Q, 1) are buffers, which no optimiser moves.
    """

    recordable = True

    def __init__(self, num_outputs: int, num_features: int) -> None:
        super().__init__(num_outputs, num_features)
        self.scale = nn.Buffer(torch.ones(num_features + 1))
        self.mixing = nn.Buffer(torch.eye(num_features + 1))
        self.gain = nn.Buffer(torch.ones(num_outputs, 1))

    def set_precision(self, precision: Tensor) -> None:
        """Take the inverse of `precision` (H + 1, H + 1), which should be float64, as the covariance."""
        root = torch.linalg.cholesky(torch.cholesky_inverse(torch.linalg.cholesky(precision)))
        self.scale.copy_(root.diagonal())
        self.mixing.copy_(root / root.diagonal())

    def forward(self) -> Head:
        return Head(self.loc, self.gain.sqrt() * self.scale, self.mixing)
