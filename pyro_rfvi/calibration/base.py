"""What a model learns from held-out data."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

from ..data.weights import effective, quantile_table
from ..distributions import Head
from ..novelty.density import FeatureDensity, log_nearest
from ..novelty.joint import Novelty
from ..predictions import Classification, ClassPrediction, Prediction, Reference
from ..runtime.precision import FullPrecision
from .scaling import Offset, fit_evidence_weight, fit_factors

_DENSITIES = {
    density: [f"{density}_{part}" for part in ("origin", "whitener", "centres")]
    for density in ("of_appearance", "of_classes", "of_all")
}
_TABLES = (
    *(name for names in _DENSITIES.values() for name in names),
    *("mean_features", "usual", "evidence_layer", "offset", "novelties", "surprises"),
)


class Calibration(FullPrecision):
    """Temperature, variance scale, linear discriminant, class offsets, and the conformal and OOD tables.

    `scale` is a classifier's temperature or multiplies a regression's noise, and `spread` multiplies the
    posterior's standard deviation. Training makes all of it stale, and it is then ignored.
    """

    fresh: Tensor
    scale: Tensor
    spread: Tensor
    evidence_layer: Tensor
    offset: Tensor
    novelties: Tensor
    of_appearance_origin: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("fresh", torch.tensor(False))
        self.register_buffer("scale", torch.ones(()))
        self.register_buffer("spread", torch.ones(()))
        for name in _TABLES:
            self.register_buffer(name, torch.empty(0))
        self.dependents: WeakSet[Calibration] = WeakSet()  # those of the ensembles that this model is a member of

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "dependents"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"dependents": WeakSet()})  # an ensemble that is copied along joins them again

    def expire(self) -> None:
        self.fresh.fill_(False)
        for dependent in self.dependents:
            dependent.expire()

    def factors(self) -> tuple[Tensor, Tensor]:
        """The `scale` and `spread` in force."""
        return torch.where(self.fresh, self.scale, 1.0), torch.where(self.fresh, self.spread, 1.0)

    @property
    def has_evidence(self) -> bool:
        return self.evidence_layer.numel() > 0 and bool(self.fresh)

    @property
    def has_offset(self) -> bool:
        return self.offset.numel() > 0 and bool(self.fresh)

    def evidence(self, features: Tensor, profile: Tensor | None) -> Tensor | float:
        """All that is added to the logits before the temperature: the `discriminant` and the classes' `offset`."""
        added = self.discriminant(features, profile)
        return added + self.offset if self.has_offset else added

    def discriminant(self, features: Tensor, profile: Tensor | None) -> Tensor | float:
        """The weighted logits (B, Q) of a linear discriminant on the profile, or else on the features."""
        if not self.has_evidence:
            return 0.0
        return Head(self.evidence_layer).mean((features if profile is None else profile) - self.of_appearance_origin)

    def forward(self, raw: Prediction) -> Prediction:
        """The calibrated prediction; `raw` itself while the calibration is absent or stale."""
        reference = self.reference()
        if reference is None:
            return raw
        if self.has_evidence or self.has_offset:
            raw = replace(raw, loc=raw.loc + self.evidence(raw.features, raw.profile))
        return replace(raw.rescaled(self.scale, self.spread), reference=reference)

    def reference(self) -> Reference | None:
        if not self.fresh:
            return None
        tables: dict[str, Any] = self._buffers
        densities = [FeatureDensity(*(tables[name] for name in names)) for names in _DENSITIES.values()]
        novelty = Novelty(densities[0])
        if tables["usual"].numel():
            novelty = Novelty(densities[0], densities[1], densities[2], tables["mean_features"], tables["usual"])
        return Reference(novelty, tables["novelties"], tables["surprises"])

    def fit(
        self,
        known: Sequence[Prediction],
        y: Tensor,
        groups: Tensor,
        with_evidence: bool = False,
        weights: Tensor | None = None,
        skew: Tensor | None = None,
        blocks: Tensor | None = None,
    ) -> None:
        """Fit to uncalibrated predictions: the first for held-out targets y, and any others for familiar inputs.

        :param groups: the class or bin of every input, in that order.
        :param with_evidence: whether the density of each class may add to a classifier's logits.
        :param weights: how much each held-out example counts: positive, and on the CPU.
        :param skew: what class weights add to the logits in theory, (Q,). A network that separates its data or
            stops early shifts by less, so the share to take out is fitted, between none and all a priori.
        :param blocks: a number for each held-out example, on the CPU, which related ones share.
        """
        raw, tables = known[0], {}
        weights = torch.ones(len(y), dtype=torch.float64, device="cpu") if weights is None else weights
        appearance = torch.cat([p.appearance for p in known])
        density, squared = FeatureDensity.fit(appearance, groups, len(y), blocks, mixed_units=True)
        offset = None if skew is None else Offset((skew.mean() - skew).to(raw.loc), expected=0.5)
        if with_evidence and isinstance(raw, ClassPrediction):
            log_rates = _log_rates(groups[: len(y)], weights, raw.loc.shape[-1]).to(raw.loc)
            if offset is None and log_rates.any():
                offset = Offset(log_rates, expected=0.0)
            layer, left_out = _discriminant(density, squared, groups.unique(), log_rates)
            weight = fit_evidence_weight(raw, y, weights, left_out, offset)
            raw, tables["evidence_layer"] = replace(raw, loc=raw.loc + weight * left_out), weight * layer

        tables |= fit_factors(raw, y, weights, offset)
        raw = replace(raw, loc=raw.loc + tables.get("offset", 0.0))
        prediction = raw.rescaled(tables["scale"], tables["spread"])
        if isinstance(prediction, Classification):
            tables["surprises"] = quantile_table(prediction.surprise(y), weights, blocks)
        features = torch.cat([p.features for p in known])
        novelty, novelties = Novelty.fit(prediction, features, groups, density, log_nearest(squared), blocks)
        tables["novelties"] = quantile_table(novelties, weights, blocks)
        for name, part in vars(novelty).items():
            if part is not None:
                tables |= (
                    zip(_DENSITIES[name], vars(part).values(), strict=True) if name in _DENSITIES else {name: part}
                )
        self._adopt(tables)
        if len(known) > 1 and blocks is not None and 2 * len(blocks.unique()) < len(blocks):
            self._admit(known[1])

    def widen(self, factor: float) -> None:
        """Multiply a regression's standard deviations."""
        with torch.inference_mode(False):
            self.scale, self.spread = self.scale * factor, self.spread * factor

    def _admit(self, familiar: Prediction) -> None:
        """Raise the novelty thresholds to at least the familiar inputs' own, since a few blocks may all be calm."""
        scores, size = self(familiar).novelty.sort().values, len(self.novelties)
        ranks = torch.arange(1, size + 1, device=scores.device) * len(scores) // (size + 1)
        self.novelties.clamp_(min=scores[ranks].to(self.novelties))

    def _adopt(self, tables: dict[str, Tensor]) -> None:
        # New tensors, not updates in place: earlier predictions still read the old ones. Ordinary ones too, since
        # tensors of inference mode could not be loaded into later.
        with torch.inference_mode(False):
            for name in ("scale", "spread", *_TABLES):
                value = tables.get(name, self.scale.new_empty(0))
                setattr(self, name, value.detach().to(self.scale).clone(memory_format=torch.contiguous_format))
        self.expire()
        self.fresh.fill_(True)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        if prefix + "scale" in state_dict:
            state_dict.setdefault(prefix + "offset", self.scale.new_empty(0, device="cpu"))  # version 1 has none
        for name in _TABLES:  # their sizes depend on the held-out data
            if prefix + name in state_dict:
                setattr(self, name, self.scale.new_empty(state_dict[prefix + name].shape))
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


def _log_rates(labels: Tensor, weights: Tensor, num_classes: int) -> Tensor:
    """Each class's log rate less their mean, (Q,), without the differences that chance explains (James-Stein)."""
    counts = labels.bincount(effective(weights), num_classes)
    chi_square = ((counts - counts.mean()).square() / counts.mean()).sum()
    share = (1 - (num_classes + 2 * num_classes**0.5) / chi_square).clamp_min(0)
    logs = (counts + 0.5).log()
    return share * (logs - logs.mean())


def _discriminant(
    density: FeatureDensity, squared: Tensor, classes: Tensor, log_rates: Tensor
) -> tuple[Tensor, Tensor]:
    """Each class's log density and log rate, centred: as a layer (Q, P + 1), and left out for held-out examples (B, Q).

    A class with no other example is given the mean density.

    :param squared: the held-out examples' leave-one-out d² to each of the `classes` that the density knows.
    """
    centres, width = density.centres, len(log_rates)
    rows = torch.cat([centres @ density.whitener.T, -centres.square().sum(-1, keepdim=True) / 2], dim=1)
    layer, left_out = rows.new_zeros(width, rows.shape[1]), rows.new_zeros(len(squared), width)
    layer[classes] = rows - rows.mean(0)
    squared = squared.where(squared.isfinite(), torch.nan)
    left_out[:, classes] = ((squared.nanmean(-1, keepdim=True) - squared) / 2).nan_to_num(0.0)
    layer[:, -1] += log_rates
    return layer, left_out + log_rates
