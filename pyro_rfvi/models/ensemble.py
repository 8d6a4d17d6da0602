import copy
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..data import inputs
from ..data.batches import Data
from ..data.inputs import Inputs
from ..likelihoods import Likelihood, StudentT
from ..predictions import Prediction
from .base import Predictor

MAX_FEATURES = 2048
"""Novelty reads the members' features side by side, up to this many: its covariance grows as their square."""


def _kind(likelihood: Likelihood) -> str:
    df = f", df={likelihood.df:g}" if isinstance(likelihood, StudentT) else ""
    return f"{type(likelihood).__name__}({likelihood.num_functions}{df})"


class Ensemble(Predictor):
    """The equal mixture of several models' predictions: a deep ensemble, or Multi R-FVI.

    Each member's own calibration applies first, and the ensemble's then applies to the mixture. Training or
    recalibrating a member makes the ensemble's stale. A calibrated ensemble's evidence replaces its members', which
    may have been fitted to the same held-out rows. Its `recipe` starts as a copy of the first member's.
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
        self.recipe = copy.deepcopy(first.recipe)
        if sizes := [size for member in members if (size := member.recipe.get("chunk_size"))]:
            self.recipe["chunk_size"] = min(sizes)
        self.calibration.to(first.calibration.scale)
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

    def predict(self, x: Data, *, batch_size: int | None = None, **options: Any) -> Any:
        """As `Predictor.predict`. The `options`, such as `samples=`, go to each member."""
        return self._predict(x, partial(self.raw_prediction, **options), batch_size)

    def raw_prediction(self, x: Inputs, **options: Any) -> Prediction:
        return self._mixture(x, not self.calibration.fresh, options)

    def skew(self) -> Tensor | None:
        """The members' mean, where one whose own calibration takes its skew out counts as having none."""
        skews = [member.skew() for member in self.members if not member.calibration.has_offset]
        left = [skew for skew in skews if skew is not None]
        return torch.stack(left).sum(0) / len(self.members) if left else None

    def _for_calibration(self, x: Inputs) -> Prediction:
        return self._mixture(x, False, {})

    def _mixture(self, x: Inputs, with_evidence: bool, options: dict[str, Any]) -> Prediction:
        predictions = [self._of_member(member, x, with_evidence, options) for member in self.members]
        mixture = Prediction.mixture(predictions)
        return replace(mixture, features=mixture.features[:, : max(MAX_FEATURES, predictions[0].features.shape[1])])

    def _of_member(self, member: Predictor, x: Inputs, with_evidence: bool, options: dict[str, Any]) -> Prediction:
        if self.recipe.get("input_shape", ()) is None and member.recipe.get("input_shape") is not None:
            member = copy.copy(member)  # shares all but the recipe, whose check is lifted for this ensemble alone
            member.recipe = member.recipe | {"input_shape": None}
        predict = partial(member.predict, x, batch_size=inputs.count(x))
        p, own = predict(**options), member.calibration
        spread = self.calibration.factors()[1] if options.get("samples") else 1
        if spread != 1 and (closed := predict()).variance.any():  # draws have no variance left to widen
            p = replace(p, loc=closed.loc + spread * (p.loc - closed.loc))
        if own.has_evidence and not with_evidence:
            p = replace(p, loc=p.loc - own.discriminant(p.features, p.profile) / own.scale)
        return p
