from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any

from torch import nn

from ..data import Data
from ..inputs import Inputs
from ..likelihoods import Likelihood, StudentT
from ..predictions import Prediction
from .predictor import Predictor

MAX_FEATURES = 2048
"""Novelty reads the members' features side by side, up to this many: its covariance grows as their square."""


def _kind(likelihood: Likelihood) -> str:
    df = f", df={likelihood.df:g}" if isinstance(likelihood, StudentT) else ""
    return f"{type(likelihood).__name__}({likelihood.num_functions}{df})"


class Ensemble(Predictor):
    """The equal mixture of several models' predictions: a deep ensemble, or Multi R-FVI.

    Each member's own calibration applies first, and the ensemble's then applies to the mixture. Training or
    recalibrating a member makes the ensemble's stale. A calibrated ensemble's evidence replaces its members', which
    may have been fitted to the same held-out rows.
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
        self.class_names, self.preprocessing, self.recipe = first.class_names, first.preprocessing, first.recipe
        self.calibration.to(first.calibration.scale)
        for member in members:
            member.calibration.dependents.append(self.calibration)

    @property
    def likelihood(self) -> Any:  # type: ignore[override]
        return self.members[0].likelihood

    def predict(self, x: Data, *, batch_size: int | None = None, **options: Any) -> Any:
        """As `Predictor.predict`. The `options`, such as `samples=`, go to each member."""
        return self._predict(x, partial(self.raw_prediction, **options), batch_size)

    def raw_prediction(self, x: Inputs, **options: Any) -> Prediction:
        return self._mixture(x, not self.calibration.fresh, options)

    def _for_calibration(self, x: Inputs) -> Prediction:
        return self._mixture(x, False, {})

    def _mixture(self, x: Inputs, with_evidence: bool, options: dict[str, Any]) -> Prediction:
        predictions = [self._of_member(member, x, with_evidence, options) for member in self.members]
        mixture = Prediction.mixture(predictions)
        return replace(mixture, features=mixture.features[:, : max(MAX_FEATURES, predictions[0].features.shape[1])])

    def _of_member(self, member: Predictor, x: Inputs, with_evidence: bool, options: dict[str, Any]) -> Prediction:
        p, own = member.predict(x, **options), member.calibration
        spread = self.calibration.factors()[1] if options.get("samples") else 1
        if spread != 1 and (closed := member.predict(x)).variance.any():  # draws have no variance left to widen
            p = replace(p, loc=closed.loc + spread * (p.loc - closed.loc))
        if own.has_evidence and not with_evidence:
            p = replace(p, loc=p.loc - own.evidence(p.features, p.profile) / own.scale)
        return p
