import math

import torch
from torch import Tensor, nn


class SWAG(nn.Module):
    """A Gaussian fitted to the optimiser's iterates θ_1, θ_2, ... (Maddox et al., 2019)::

        q(θ) = N(mean, ½ · [diag(variance) + Dᵀ D / (K - 1)])

    The rows of D, `deviations` (K, size), are the last K = `rank` values of θ_i - mean(θ_1, ..., θ_i).
    """

    def __init__(self, size: int, rank: int = 20) -> None:
        super().__init__()
        if rank < 2:
            raise ValueError(f"rank must be at least 2, got {rank}.")
        self.rank = rank
        self.count = nn.Buffer(torch.tensor(0))
        self.mean: Tensor = nn.Buffer(torch.zeros(size))
        self.variance: Tensor = nn.Buffer(torch.zeros(size))
        self.deviations = nn.Buffer(torch.zeros(rank, size))

    @torch.no_grad()
    def record(self, theta: Tensor) -> None:
        """Add an iterate (size,), by Welford's update: E[θ²] - E[θ]² would round a small variance away."""
        count = int(self.count.add_(1))
        delta = theta - self.mean
        self.mean += delta / count
        deviation = theta - self.mean
        self.variance += (delta * deviation - self.variance) / count
        self.deviations[(count - 1) % self.rank] = deviation

    def sample(self, number: int) -> Tensor:
        """Draws of θ, (number, size)."""
        if self.count < self.rank:
            raise ValueError(f"A rank of {self.rank} needs as many iterates, and {int(self.count)} were recorded.")
        offsets = self.mean.new_empty(number, len(self.mean)).normal_().mul_(self.variance.clamp_min(0).sqrt())
        offsets.addmm_(self.mean.new_empty(number, self.rank).normal_(), self.deviations, alpha=(self.rank - 1) ** -0.5)
        return offsets.mul_(math.sqrt(0.5)).add_(self.mean)
