import copy
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .. import novelty
from ..data import effective
from ..novelty import InDistribution, Score
from ..predictions import Classification, HeldOutScores, Prediction
from ..runtime import Fitted
from ..runtime.fitted import decode, encode


class ConformalTables(Fitted):
    """The held-out examples' sorted `nonconformity` and `novelty` scores, and the `score` that gives the latter."""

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

    def get_extra_state(self) -> Tensor:
        name = type(self.score).__name__
        return encode({"kind": name, "is_built_in": getattr(novelty, name, None) is type(self.score)})

    def set_extra_state(self, state: Tensor) -> None:
        """Take a new score of the saved kind to load into, since predictions keep hold of the present one."""
        saved = decode(state)
        if saved == decode(self.get_extra_state()):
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


def quantile_table(scores: Tensor, weights: Tensor, blocks: Tensor | None = None) -> Tensor:
    """The weighted quantiles of the scores at 1/m, 2/m, ..., 1, where m is the effective sample size.

    They stand in for m sorted scores of equal weight, and for equal weights are just the sorted scores.
    A conformal quantile allows for one new example. In `blocks` that weighs as several rows do, and raises the levels.
    """
    scores, order = scores.sort()
    weights = effective(weights)[order.cpu()]
    counted = weights.cumsum(0)
    size = round(counted[-1].item())
    levels = torch.arange(1, size + 1, dtype=counted.dtype, device="cpu") * (counted[-1] / size)
    if blocks is not None:
        rows_as_one = _design_effect(weights * (counted - (weights + counted[-1]) / 2), blocks[order.cpu()])
        levels = (levels * (size + rows_as_one) / (size + 1)).clamp_max(counted[-1])
    return scores[torch.searchsorted(counted, levels - 1e-6).to(scores.device)]


def _design_effect(deviations: Tensor, blocks: Tensor) -> Tensor:
    """How many rows tell as much as an independent one: 1 if a block's are unrelated, and its size if all alike."""
    return (blocks.bincount(deviations).square().sum() / deviations.square().sum()).nan_to_num(1.0).clamp_min(1)
