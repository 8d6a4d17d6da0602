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
        shifted = replace(raw, loc=raw.loc + self.offset) if self.offset.numel() else raw
        return shifted.rescaled(self.scale, self.spread)

    def fit(self, raw: Prediction, y: Tensor, weights: Tensor, offset: Offset | None, widen: float) -> Prediction:
        """Find the most probable factors, multiply both by `widen`, and return `raw` under them."""
        rows = spaced_rows(raw)
        sample, y = raw[rows], y[rows]

        def move_to(point: Point) -> None:
            self.scale, self.spread = (raw.loc.new_full((), math.exp(log)) for log in point[:2])
            if offset is not None:
                self.offset = self.scale * offset.at(point[2])

        def log_prob(point: Point) -> Tensor:
            move_to(point)
            return self(sample).log_prob(y)

        stds = (LOG_SCALE_STD, LOG_SPREAD_STD if sample.variance.any() else 0.0, 0.0 if offset is None else OFFSET_STD)
        move_to(most_probable(log_prob, weights[rows], stds))
        self.scale, self.spread = widen * self.scale, widen * self.spread
        return self(raw)
