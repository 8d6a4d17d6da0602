import math
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..predictions import Prediction
from ..runtime import Fitted
from .search import Point, most_probable, spaced_rows

LOG_SCALE_STD, LOG_SPREAD_STD, OFFSET_STD = 0.5, 1.0, 0.5
"""Widths of the normal priors on the two factors' logarithms and on an offset's size."""


class Offset(NamedTuple):
    """β · `direction` (Q,) is added to the calibrated logits, and β has the prior N(`expected`, OFFSET_STD²)."""

    direction: Tensor
    expected: float

    def at(self, deviation: float) -> Tensor:
        return (self.expected + deviation) * self.direction


class Scaling(Fitted):
    """Temperature scaling, with the classes' `offset` (Q,) added to the logits first, if there is one.

    `scale` is a classifier's temperature or multiplies a regression's noise, and `spread` multiplies the
    posterior's standard deviation.
    """

    def __init__(self) -> None:
        super().__init__()
        self.scale, self.spread, self.offset = torch.ones(()), torch.ones(()), torch.empty(0)

    def forward(self, raw: Prediction) -> Prediction:
        return _scaled(raw, self.scale, self.spread, self.offset)

    def fit(self, raw: Prediction, y: Tensor, weights: Tensor, offset: Offset | None, widen: float) -> Prediction:
        """Find the most probable factors, multiply both by `widen`, and return `raw` under them."""
        rows = spaced_rows(raw)
        sample, y = raw[rows], y[rows]

        def factors(point: Point) -> tuple[Tensor, Tensor, Tensor]:
            scale, spread = (raw.loc.new_full((), math.exp(log)) for log in point[:2])
            return scale, spread, self.offset if offset is None else scale * offset.at(point[2])

        stds = (LOG_SCALE_STD, LOG_SPREAD_STD if sample.variance.any() else 0.0, 0.0 if offset is None else OFFSET_STD)
        best = most_probable(lambda point: _scaled(sample, *factors(point)).log_prob(y), weights[rows], stds)
        scale, spread, self.offset = factors(best)
        self.scale, self.spread = widen * scale, widen * spread
        return self(raw)


def _scaled(raw: Prediction, scale: Tensor, spread: Tensor, offset: Tensor) -> Prediction:
    shifted = replace(raw, loc=raw.loc + offset) if offset.numel() else raw
    return shifted.rescaled(scale, spread)
