"""How targets fall into the groups whose feature means R-FVI tracks: classes, bins or clusters."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Grouping:
    """`size` groups. With `centres` (K, D) a target joins the nearest; without, it is a class index."""

    size: int
    centres: Tensor | None = None
    unit: Tensor | float = 1.0

    @classmethod
    def of_values(cls, y: Tensor, bins: int) -> "Grouping":
        """Equal bins over the range of y (N, 1), or seeded k-means on the standardised columns of y (N, D)."""
        y = y.cpu().double()
        if y.shape[1] == 1:
            midpoints = (torch.arange(bins, dtype=y.dtype, device="cpu") + 0.5) / bins
            return cls(bins, y.min() + (y.max() - y.min()) * midpoints.unsqueeze(1))

        from sklearn.cluster import KMeans

        std = y.std(0, correction=0)
        unit = torch.where(std > 0, std, 1.0)
        size = min(bins, len(y.unique(dim=0)))
        clusters = KMeans(size, random_state=0).fit((y / unit).numpy())
        return cls(size, torch.from_numpy(clusters.cluster_centers_), unit)

    def __call__(self, y: Tensor) -> Tensor:
        """The group of each target, as (N,) integers on the CPU."""
        if self.centres is None:
            return y.cpu().long().reshape(-1)
        points = y.cpu().double().reshape(len(y), -1) / self.unit
        return torch.cdist(points, self.centres, compute_mode="donot_use_mm_for_euclid_dist").argmin(-1)
