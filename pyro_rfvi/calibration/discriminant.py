import math
from dataclasses import replace

import torch
from torch import Tensor

from ..data import effective
from ..distributions import Head
from ..novelty import InDistribution
from ..predictions import Prediction
from ..runtime import Fitted
from .scaling import LOG_SCALE_STD, OFFSET_STD, Offset
from .search import Point, most_probable, spaced_rows

SHARE_STD = 0.2
"""The width of the prior on the discriminant's spread over the classes, in units of the logits' own, or of 1."""


class Discriminant(Fitted):
    """Linear discriminant analysis (LDA) of each input's descriptor v, added to a classifier's logits::

        f_k + w · (log rate_k - ½ ‖v - mean_k‖²_Σ⁻¹),     centred over the classes

    v holds the channel statistics, or else the features. w ≥ 0 is fitted to the leave-one-out values.
    """

    def __init__(self) -> None:
        super().__init__()
        self.origin, self.layer = torch.empty(0), torch.empty(0)

    @property
    def is_fitted(self) -> bool:
        return self.layer.numel() > 0

    def forward(self, raw: Prediction) -> Prediction:
        return replace(raw, loc=raw.loc + self.logits(raw.features, raw.channel_stats)) if self.is_fitted else raw

    def logits(self, features: Tensor, channel_stats: Tensor | None) -> Tensor:
        """(B, Q)."""
        return Head(self.layer).mean((features if channel_stats is None else channel_stats) - self.origin)

    def fit(
        self, raw: Prediction, y: Tensor, weights: Tensor, data: InDistribution, rates: Tensor, offset: Offset | None
    ) -> Prediction:
        """Return `raw` with the leave-one-out logits added. A class with no other example gets the mean density."""
        (density, squared), classes = data.descriptor_density, data.classes.unique()
        centres, squared = density.centres, squared.where(squared.isfinite(), torch.nan)
        rows = torch.cat([centres @ density.whitener.T, -centres.square().sum(-1, keepdim=True) / 2], dim=1)
        layer, left_out = rows.new_zeros(len(rates), rows.shape[1]), rows.new_zeros(len(squared), len(rates))
        layer[classes] = rows - rows.mean(0)
        left_out[:, classes] = ((squared.nanmean(-1, keepdim=True) - squared) / 2).nan_to_num(0.0)
        layer[:, -1] += rates
        left_out += rates
        weight = _best_weight(raw, y, weights, left_out, offset)
        self.origin, self.layer = density.origin, weight * layer
        return replace(raw, loc=raw.loc + weight * left_out)


def log_rates(labels: Tensor, weights: Tensor, num_classes: int) -> Tensor:
    """Each class's log rate less their mean, (Q,), without the differences that chance explains (James-Stein)."""
    counts = labels.bincount(effective(weights), num_classes)
    chi_square = ((counts - counts.mean()).square() / counts.mean()).sum()
    share = (1 - (num_classes + 2 * num_classes**0.5) / chi_square).clamp_min(0)
    logs = (counts + 0.5).log()
    return share * (logs - logs.mean())


def _best_weight(raw: Prediction, y: Tensor, weights: Tensor, added: Tensor, offset: Offset | None) -> float:
    """The weight with which to add these logits (B, Q) to the network's, given the best temperature and offset."""
    rows = spaced_rows(raw)
    loc, added = raw.loc[:, rows], added[rows]
    labels = y[rows].long().to(loc.device).reshape(1, -1, 1).expand(len(loc), -1, 1)
    unit = SHARE_STD * (loc.std(-1).mean().clamp_min(1) / added.std(-1).mean()).nan_to_num(0, 0).item()

    def log_prob(point: Point) -> Tensor:
        logits = (loc + point[1] * unit * added) / math.exp(point[0])
        logits = logits if offset is None else logits + offset.at(point[2])
        return logits.log_softmax(-1).gather(-1, labels).logsumexp(0).squeeze(-1)

    stds = (LOG_SCALE_STD, 1.0, 0.0 if offset is None else OFFSET_STD)
    return max(most_probable(log_prob, weights[rows], stds)[1], 0.0) * unit
