import torch
from torch import Tensor

from .box import Box


class Redrawn(Box):
    """Rows of a table, each with one column drawn anew from the `Box`: into that column's gaps, and past its ends.

    In more than a few dimensions, a whole `Box` has next to no points near the data. Columns with only two values in
    the batch, such as one-hot ones, are redrawn only if there are no others.
    """

    recordable = stackable = True

    def _uniform(self, x: Tensor) -> Tensor:
        anywhere = super()._uniform(x)
        has_between = ((x > x.amin(0)) & (x < x.amax(0))).any(0)
        lots = torch.rand_like(anywhere) + has_between
        rows = x[torch.arange(self.size, device=x.device) % len(x)]
        return torch.where(lots == lots.amax(-1, keepdim=True), anywhere, rows)
