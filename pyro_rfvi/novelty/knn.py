import math

import torch
from torch import Tensor
from torch.nn.functional import normalize

from ..predictions import Classification, Prediction
from .base import InDistribution, Score

CHUNK = 512


class KNN(Score):
    """The distance from the features to their k-th nearest neighbour among the in-distribution ones.

    A classifier's features are scaled to unit length first (Sun et al., 2022). A regression's keep their length,
    which is what grows beyond the data.

    :param k: fewer are used if the examples are too few.
    :param max_size: the most examples that are kept, evenly spaced. They are saved with the model.
    """

    def __init__(self, k: int = 10, max_size: int = 10_000) -> None:
        super().__init__()
        if not 1 <= k < max_size or k % 1:
            raise ValueError(f"Expected whole numbers with 1 <= k < max_size, got {k} and {max_size}.")
        self.k, self.max_size = int(k), int(max_size)
        self.rank = self.k  # the k in force
        self.origin, self.neighbours = torch.empty(0), torch.empty(0)

    def fit(self, p: Prediction, data: InDistribution) -> Tensor:
        points = _points(data.raw)
        size, kept = len(points), slice(None, None, math.ceil(len(points) / self.max_size))
        blocks = torch.arange(-size, 0, device="cpu")
        if data.blocks is not None and data.blocks.bincount()[data.blocks[kept]].max() < size:
            blocks[: len(p)] = data.blocks
        self.origin = points.mean(0)
        self.neighbours = points[kept] - self.origin
        self.rank = max(min(self.k, len(self.neighbours) - int(blocks[kept].unique(return_counts=True)[1].max())), 1)
        blocks = blocks.to(points.device)
        return self._distance(points[: len(p)], blocks[: len(p), None] == blocks[kept])

    def forward(self, p: Prediction) -> Tensor:
        return self._distance(_points(p))

    def _distance(self, points: Tensor, left_out: Tensor | None = None) -> Tensor:
        """From (B, H) to (B,), without the pairs that `left_out` marks. Memory does not grow with the neighbours."""
        z = points - self.origin
        nearest = z.new_full((z.shape[0], self.rank), math.inf)
        for index, part in enumerate(self.neighbours.split(CHUNK)):
            squared = torch.addmm(part.square().sum(-1), z, part.T, alpha=-2)
            if left_out is not None:
                squared.masked_fill_(left_out.split(CHUNK, dim=1)[index], math.inf)
            nearest = torch.cat([nearest, squared], dim=1).topk(self.rank, largest=False).values
        return (nearest[:, -1] + z.square().sum(-1)).clamp_min(0).sqrt()


def _points(p: Prediction) -> Tensor:
    return normalize(p.features, dim=-1) if isinstance(p, Classification) else p.features
