import copy
import math
from typing import Self

import torch
from torch import Tensor

from ..runtime import distributed
from ..trajectory import Prototypes, Trajectory
from ..trajectory.prototypes import rows_of
from .base import Context, Points


class Adversarial(Context):
    """The batch's features, each stepped away from its nearest class mean m_q (Eq. 13)::

        z = h - r sign(m_q - m_-q)      for classes; m_-q is the other means' average, weighted by w(h)
        z = h + r sign(h - m_q)         for a regression's bins

    The first is the paper's gradient step in closed form, which a saturated softmax cannot round to zero.
    Each feature of z is clamped to its range in the batch. z is detached, so a prior here trains the last
    layer only.

    :param radius: r, or a range (low, high) from which each point draws its own.
    :param trajectory: the source of the means. A `TrajectoryPrior` lends its own.
    """

    recordable = stackable = True

    def __init__(self, radius: float | tuple[float, float] = 0.1, trajectory: Trajectory | None = None) -> None:
        super().__init__()
        ends = radius if isinstance(radius, tuple | list) else (radius, radius)
        if isinstance(radius, Trajectory) or len(ends) != 2 or not 0 <= ends[0] <= ends[1] < math.inf:
            raise ValueError(f"radius must be a number from 0 up or a range (low, high) of them, got {radius}.")
        self.low, self.high = ends
        self.prototypes = None if trajectory is None else trajectory.prototypes()

    def guided_by(self, prototypes: Prototypes | None) -> Self:
        if self.prototypes is not None:
            return self
        if prototypes is None:
            raise ValueError(
                "Adversarial needs class means, and this prior has none: pass Adversarial(trajectory=...)."
            )
        guided = copy.deepcopy(self)
        guided.prototypes = prototypes
        return guided

    def check(self, num_features: int) -> None:
        if self.prototypes is not None and len(self.prototypes.origin) != num_features:
            raise ValueError(
                f"Adversarial's trajectory has {len(self.prototypes.origin)} features, and this network has "
                f"{num_features}: record the trajectory of this network."
            )

    def points(self, batch: Points, new: Points | None) -> Points:
        h = batch.features.detach()
        step = self._direction(h).sign_()
        if self.low == self.high:
            z = h.add(step, alpha=self.low)
        else:
            z = h.addcmul(step, torch.empty_like(h[..., :1]).uniform_(self.low, self.high))
        low, high = distributed.in_step(h.amin(-2, True), "min"), distributed.in_step(h.amax(-2, True), "max")
        return Points(z.clamp_(low, high), None, batch.num_outputs)

    def _direction(self, h: Tensor) -> Tensor:
        assert self.prototypes is not None
        means, logits = self.prototypes.means, self.prototypes.logits(h)
        nearest = logits.argmax(-1)
        if not self.prototypes.are_classes or means.shape[-2] == 1:
            return h - rows_of(means, nearest)
        others = logits.scatter_(-1, nearest.unsqueeze(-1), -torch.inf).softmax(-1)
        centred = means - self.prototypes.origin  # or rounding would decide the sign of a small difference
        return others @ centred - rows_of(centred, nearest)
