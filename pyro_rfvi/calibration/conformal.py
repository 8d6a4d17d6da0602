import copy
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor

from .. import novelty
from ..data.weights import quantile_table
from ..novelty import InDistribution, Score
from ..predictions import Classification, HeldOutScores, Prediction
from ..runtime.fitted import Configured, decode


class ConformalTables(Configured):
    """The held-out examples' sorted `nonconformity` and `novelty` scores, and the `score` that gives the latter.

    Predictions keep hold of the score, so it is copied before any change.
    """

    def __init__(self, score: Score) -> None:
        super().__init__()
        self.score = score
        self.novelty, self.nonconformity = torch.empty(0), torch.empty(0)
        self.register_load_state_dict_post_hook(ConformalTables._place_score)

    def forward(self, p: Prediction) -> Prediction:
        return replace(p, held_out=HeldOutScores(self.score, self.novelty, self.nonconformity))

    def fit(self, p: Prediction, y: Tensor, weights: Tensor, data: InDistribution) -> None:
        if isinstance(p, Classification):
            self.nonconformity = quantile_table(p.nonconformity(y), weights, data.blocks)
        self.score = copy.deepcopy(self.score)
        scores = self.score.fit(p, data)
        if not (isinstance(scores, Tensor) and scores.shape == (len(p),)) or scores.isnan().any():
            raise ValueError(
                f"{type(self.score).__name__}'s fit and forward must return a tensor of shape ({len(p)},) without NaN, "
                f"a score for each input; got {getattr(scores, 'shape', scores)!s:.50}."
            )
        self.novelty = quantile_table(scores.to(p.features), weights, data.blocks)

    def admit(self, familiar: Prediction) -> None:
        """Raise the novelty thresholds to at least these in-distribution inputs' own quantiles."""
        scores, size = self.score(familiar).sort().values, len(self.novelty)
        ranks = torch.arange(1, size + 1, device=scores.device) * len(scores) // (size + 1)
        self.novelty = self.novelty.clamp(min=scores[ranks].to(self.novelty))

    def settings(self) -> dict[str, Any]:
        name = type(self.score).__name__
        return {"kind": name, "is_built_in": getattr(novelty, name, None) is type(self.score)}

    def set_extra_state(self, state: Tensor) -> None:
        """Take a new score of the saved kind, before its own state is loaded."""
        saved = decode(state)
        if saved == self.settings():
            self.score = copy.deepcopy(self.score)
        elif saved["is_built_in"] and saved["kind"] in novelty.__all__:
            with self.novelty.device:
                self.score = getattr(novelty, saved["kind"])().to(self.novelty)
        else:
            raise ValueError(
                f"The saved novelty score is a {saved['kind']}, whose code is not saved with it: pass one to "
                "load(path, novelty=), or to model.calibration.choose(novelty=) before load_state_dict."
            )

    def _place_score(self, _: Any) -> None:
        self.score.to(self.novelty)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self.score = copy.deepcopy(self.score)
        return super()._apply(fn, recurse)
