from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ..data import Inputs
from ..likelihoods import Likelihood
from ..predictions import Prediction
from .base import Predictor

JOINED_WIDTH = 2048
"""Novelty reads the members' features side by side, up to this many: its covariance grows as their square."""


def _kind(likelihood: Likelihood) -> str:
    df = f", df={config['df']:g}" if "df" in (config := likelihood.config()) else ""
    return f"{type(likelihood).__name__}({likelihood.num_functions}{df})"


class Ensemble(Predictor):
    """The equal mixture of several models' predictions: a deep ensemble, or Multi R-FVI.

    Each member's own calibration applies first, and the ensemble's then applies to the mixture. Training or
    recalibrating a member makes the ensemble's stale. A calibrated ensemble skips its members' discriminants, which
    may have been fitted to the same held-out rows. Its `recipe` and its settings start as the first member's.
    """

    def __init__(self, members: Iterable[Predictor]) -> None:
        super().__init__()
        members = list(members)
        kinds = {_kind(member.likelihood) for member in members}
        if len(kinds) != 1:
            raise ValueError(f"An ensemble needs members with one kind of likelihood and output, got {sorted(kinds)}.")
        if any(member.class_names != members[0].class_names for member in members):
            names = [member.class_names for member in members]
            raise ValueError(f"An ensemble needs members with the same classes in the same order, got {names}.")
        self.members: Any = nn.ModuleList(members)
        first = members[0]
        self.class_names, self.preprocessing = first.class_names, first.preprocessing
        self.add_to_recipe(first.recipe)
        sizes = [size for member in members if (size := member.input_spec.chunk_size)]
        self.input_spec = replace(first.input_spec, chunk_size=min(sizes, default=None))
        self.calibration.to(first.calibration.scaling.scale).choose(first.calibration.novelty)
        self.calibration.with_discriminant = first.calibration.with_discriminant
        self._watch_members()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._watch_members()

    def _watch_members(self) -> None:
        for member in self.members:
            member.calibration.dependents.add(self.calibration)

    @property
    def likelihood(self) -> Any:  # type: ignore[override]
        return self.members[0].likelihood

    def raw_prediction(self, x: Inputs, channel_stats: bool = False, **options: Any) -> Prediction:
        return self._mixture(x, channel_stats, not self.calibration.fresh, options)

    def skew(self) -> Tensor | None:
        """The members' mean, where one whose own calibration takes its skew out counts as having none."""
        skews = [member.skew() for member in self.members if not member.calibration.has_offset]
        left = [skew for skew in skews if skew is not None]
        return torch.stack(left).sum(0) / len(self.members) if left else None

    def _for_calibration(self, x: Inputs, channel_stats: bool) -> Prediction:
        return self._mixture(x, channel_stats, False, {})

    def _mixture(self, x: Inputs, channel_stats: bool, discriminants: bool, options: dict[str, Any]) -> Prediction:
        """The members' calibrated predictions, with or without their `discriminants`."""
        predictions: list[Prediction] = []
        spread = self.calibration.factors()[1] if options.get("samples") else 1
        for member in self.members:
            stats = (channel_stats and not predictions) or (discriminants and member.calibration.has_discriminant)
            p = member.calibration(member.raw_prediction(x, stats, **options), discriminants)
            if spread != 1:  # draws have no variance left to widen
                closed = member.calibration(member.raw_prediction(x, stats), discriminants)
                p = replace(p, loc=closed.loc + spread * (p.loc - closed.loc)) if closed.variance.any() else p
            predictions.append(p)
        mixture = Prediction.mixture(predictions)
        return replace(mixture, features=mixture.features[:, : max(JOINED_WIDTH, predictions[0].features.shape[1])])

    def _snapshot(self) -> Predictor:
        if type(self) is not Ensemble:
            return super()._snapshot()
        return Ensemble(member._snapshot() for member in self.members)._calibrated_like(self)
