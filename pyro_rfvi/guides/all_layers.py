import pyro.distributions as dist
import torch
from torch import Tensor, nn


class AllLayers(nn.Module):
    """Independent weights throughout a backbone, θ_i ~ N(loc_i, softplus(raw_scale_i)²), as one vector (size,).

    The means are the backbone's own weights. The standard deviations start between 0.0025 and 0.0067, as
    `MeanField`'s do, so that the network learns before the noise grows.
    """

    recordable = True

    def __init__(self, size: int) -> None:
        super().__init__()
        self.raw_scale = nn.Parameter(torch.empty(size).uniform_(-6, -5))

    def forward(self, loc: Tensor) -> dist.TorchDistribution:
        """q(θ) around `loc`, with event (size,)."""
        return dist.Normal(loc, nn.functional.softplus(self.raw_scale), validate_args=False).to_event(1)
