import math

import torch

from .base import Context, Points


class Noise(Context):
    """The batch's features plus Gaussian noise, z = h + radius · ε: the paper's control for `Adversarial`.

    z is detached, so a prior here trains the last layer only.
    """

    recordable = stackable = True

    def __init__(self, radius: float = 0.1) -> None:
        super().__init__()
        if not 0 <= radius < math.inf:
            raise ValueError(f"radius must be a number from 0 up, got {radius}.")
        self.radius = radius

    def points(self, batch: Points, new: Points | None) -> Points:
        h = batch.features.detach()
        return Points(h.add(torch.randn_like(h), alpha=self.radius), None, batch.num_outputs)
