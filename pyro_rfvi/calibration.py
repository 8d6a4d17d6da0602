"""What a model learns from held-out data."""

from typing import Any

import torch
from torch import Tensor, nn

from .density import FeatureDensity
from .predictions import Classification, Prediction, Reference

LOG_SCALE_STD, LOG_SPREAD_STD = 0.5, 1.0
"""Widths of the normal priors on the two factors' logarithms, which hold them near 1 when data are few."""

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

    def expire(self) -> None:
        self.fresh.fill_(False)

    def factors(self) -> tuple[Tensor, Tensor]:
        """The `scale` and `spread` in force."""
        return torch.where(self.fresh, self.scale, 1.0), torch.where(self.fresh, self.spread, 1.0)

    def reference(self) -> Reference | None:
        if not self.fresh:
            return None
        tables = [self.get_buffer(name) for name in _TABLES]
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

        # New tensors, not updates in place: earlier predictions still read the old ones.
        self.scale, self.spread, self.fresh = (
            scale.to(self.scale),
            spread.to(self.scale),
            torch.ones_like(self.fresh),
        )
        tables = (density.origin, density.whitener, density.centres, weights, novelties, surprises)
        for name, table in zip(_TABLES, tables, strict=True):
            setattr(self, name, table.contiguous())

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        for name in _TABLES:  # their sizes depend on the held-out data
            if prefix + name in state_dict:
                setattr(self, name, self.scale.new_empty(state_dict[prefix + name].shape))
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


@torch.enable_grad()
def _fit_factors(raw: Prediction, y: Tensor) -> tuple[Tensor, Tensor]:
    """The most probable `scale` and `spread`, given the held-out targets."""
    logs = raw.loc.new_zeros(2, requires_grad=True)
    widths = logs.new_tensor([LOG_SCALE_STD, LOG_SPREAD_STD])
    optimizer = torch.optim.LBFGS([logs], max_iter=50, tolerance_change=1e-7, line_search_fn="strong_wolfe")

    def closure() -> Tensor:
        optimizer.zero_grad()
        bounded = logs.clamp(-25, 25)  # a line search may try any value
        log_posterior = raw.rescaled(*bounded.exp()).log_prob(y).sum() - (logs / widths).square().sum() / 2
        loss = -log_posterior / len(y)
        loss.backward()
        return loss.detach()

    optimizer.step(closure)
    scale, spread = logs.detach().exp()
    return scale.clone(), spread.clone()
