"""What a model learns from held-out data."""

import math
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from .density import FeatureDensity
from .predictions import Classification, Prediction, Reference

LOG_SCALE_STD, LOG_SPREAD_STD = 0.5, 1.0
"""Widths of the normal priors on the two factors' logarithms, which hold them near 1 when data are few."""

MAX_LOG_FACTOR = 14.0
MAX_EXAMPLES, MAX_OUTPUTS = 2**14, 2**22
"""The two factors are fitted on evenly spaced examples: at most this many, with this many outputs in all."""

_TABLES = ("origin", "whitener", "centres", "signal_weights", "novelties", "surprises")


class Calibration(nn.Module):
    """Two factors, and the reference for conformal sets and novelty.

    `scale` is a classifier's temperature or multiplies a regression's noise, and `spread` multiplies the
    posterior's standard deviation. Training makes all of it stale, and it is then ignored.
    """

    fresh: Tensor
    scale: Tensor
    spread: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("fresh", torch.tensor(False))
        self.register_buffer("scale", torch.ones(()))
        self.register_buffer("spread", torch.ones(()))
        for name in _TABLES:
            self.register_buffer(name, torch.empty(0))
        self.dependents: list[Calibration] = []  # those of the ensembles that this model is a member of

    def expire(self) -> None:
        self.fresh.fill_(False)
        for dependent in self.dependents:
            dependent.expire()

    def factors(self) -> tuple[Tensor, Tensor]:
        """The `scale` and `spread` in force."""
        return torch.where(self.fresh, self.scale, 1.0), torch.where(self.fresh, self.spread, 1.0)

    def reference(self) -> Reference | None:
        if not self.fresh:
            return None
        tables = [getattr(self, name) for name in _TABLES]
        return Reference(FeatureDensity(*tables[:3]), *tables[3:])

    def fit(self, raw: Prediction, y: Tensor, features: Tensor, groups: Tensor) -> None:
        """Fit to the uncalibrated predictions `raw` for held-out targets y.

        :param features: the held-out features, followed by any other familiar ones; `groups` are their groups.
        """
        scale, spread = _fit_factors(raw, y)
        prediction = raw.rescaled(scale, spread)
        density, distance = FeatureDensity.fit(features, groups, len(y))
        signals = torch.stack([prediction.doubt.to(distance), distance], dim=1)
        weights = 1 / signals.std(0).clamp_min(0.05)
        surprises = distance.new_empty(0)
        if isinstance(prediction, Classification):
            surprises = prediction.surprise(y).sort().values
        else:
            weights[0] = 0  # a regression's epistemic share says little that the distance does not
        novelties = (signals @ weights).sort().values

        tables = (density.origin, density.whitener, density.centres, weights, novelties, surprises)
        # New tensors, not updates in place: earlier predictions still read the old ones. Ordinary ones too, since
        # tensors of inference mode could not be loaded into later.
        with torch.inference_mode(False):
            for name, value in zip(("scale", "spread", *_TABLES), (scale, spread, *tables), strict=True):
                setattr(self, name, value.detach().to(self.scale).clone(memory_format=torch.contiguous_format))
        self.expire()
        self.fresh.fill_(True)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        for name in _TABLES:  # their sizes depend on the held-out data
            if prefix + name in state_dict:
                setattr(self, name, self.scale.new_empty(state_dict[prefix + name].shape))
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


def _fit_factors(raw: Prediction, y: Tensor) -> tuple[Tensor, Tensor]:
    """The most probable `scale` and `spread` given the held-out targets, by a pattern search on their logarithms.

    It needs no gradients, which vanish for saturated logits and for a posterior that starts far too narrow.
    """
    rows = slice(None, None, math.ceil(max(len(raw) / MAX_EXAMPLES, raw.loc.numel() / MAX_OUTPUTS)))
    raw, y = raw[rows], y[rows].to(raw.loc.device)

    def factors(logs: tuple[float, float]) -> tuple[Tensor, Tensor]:
        return raw.loc.new_full((), math.exp(logs[0])), raw.loc.new_full((), math.exp(logs[1]))

    @cache
    def loss(logs: tuple[float, float]) -> float:
        if max(map(abs, logs)) > MAX_LOG_FACTOR:
            return math.inf
        log_likelihood = raw.rescaled(*factors(logs)).log_prob(y).cpu().double().sum().item()
        value = ((logs[0] / LOG_SCALE_STD) ** 2 + (logs[1] / LOG_SPREAD_STD) ** 2) / 2 - log_likelihood
        return math.inf if math.isnan(value) else value

    has_spread = bool(raw.variance.any())
    moves = [(1, 0), (-1, 0), (0, 1), (0, -1), (1, 1), (-1, -1), (1, -1), (-1, 1)][: None if has_spread else 2]
    best = (0.0, 0.0)
    for step in (2.0**-power for power in range(-1, 8)):
        while True:
            near = [(best[0] + step * a, best[1] + step * b) for a, b in moves]
            if has_spread and step >= 0.25:  # the loss is flat in a spread that is too small to matter
                near += [(best[0], best[1] + leap) for leap in range(1, 9)]
            candidate = min(near, key=loss)
            if not loss(candidate) < loss(best):
                break
            best = candidate
    return factors(best)
