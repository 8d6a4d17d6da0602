"""A first layer for tables, which lets a perceptron follow sharp changes along a single column."""

from typing import Self

import torch
from torch import Tensor

from ..runtime import FullPrecision


class Ramps(FullPrecision):
    """Appends a piecewise linear encoding of the columns (Gorishniy et al., 2022): from (B, D) to (B, D + `size`).

    Each ramp rises linearly between two neighbouring quantiles of one column, and is flat elsewhere.

    :param dropout: acts on the ramps alone, so that what is smooth is learned from the plain columns.
    """

    recordable = stackable = True
    column: Tensor
    start: Tensor
    slope: Tensor
    mean: Tensor

    def __init__(self, size: int, dropout: float = 0.1) -> None:
        super().__init__()
        self.size, self.dropout = size, dropout
        self.register_buffer("column", torch.zeros(size, dtype=torch.int64))
        for name in ("start", "slope", "mean"):
            self.register_buffer(name, torch.zeros(size))

    @classmethod
    def fit(cls, x: Tensor, bins: int = 8, dropout: float = 0.1) -> Self:
        """Up to `bins` ramps for each column of x (N, D). One with fewer than three values needs none."""
        ranks = torch.linspace(0, len(x) - 1, bins + 1, dtype=torch.float64, device="cpu").round().long()
        edges = x.sort(0).values[ranks].T
        rises = edges.diff() > 1e-30
        column, place = (rises & (rises.sum(1, keepdim=True) > 1)).nonzero(as_tuple=True)
        ramps = cls(len(column), dropout)
        ramps.column, ramps.start, ramps.slope = column, edges[column, place], 1 / edges.diff()[column, place]
        ramps.mean = ramps._heights(x[:: len(x) // 10_000 + 1]).mean(0)
        return ramps

    def forward(self, x: Tensor) -> Tensor:
        ramps = (self._heights(x) - self.mean).to(x.dtype)
        if self.training and self.dropout:  # twice as fast as `dropout` on a CPU
            ramps = ramps * torch.rand_like(ramps).ge_(self.dropout).div_(1 - self.dropout)
        return torch.cat([x, ramps], -1)

    def _heights(self, x: Tensor) -> Tensor:
        values = x.gather(-1, self.column.expand(*x.shape[:-1], -1))
        return ((values - self.start) * self.slope).clamp(0, 1)
