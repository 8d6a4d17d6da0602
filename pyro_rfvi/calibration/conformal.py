import copy
from dataclasses import replace
from typing import Any, Self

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
        self.score = score.eval()
        self.novelty, self.nonconformity = torch.empty(0), torch.empty(0)
        self.register_load_state_dict_post_hook(ConformalTables._place_score)

    def forward(self, p: Prediction) -> Prediction:
        return replace(p, held_out=HeldOutScores(self.score, self.novelty, self.nonconformity))

    def fit(self, p: Prediction, y: Tensor, weights: Tensor, data: InDistribution) -> None:
        if isinstance(p, Classification):
            self.nonconformity = quantile_table(p.nonconformity(y), weights, data.blocks)
        scores = self.score.fit(p, data)
        self.score.eval()  # any layers that it has just made
        if not (isinstance(scores, Tensor) and scores.shape == (len(p),)) or scores.isnan().any():
            raise ValueError(
                f"{type(self.score).__name__}'s fit and forward must return a tensor of shape ({len(p)},) without NaN, "
                f"a score for each input; got a {type(scores).__name__} of shape {getattr(scores, 'shape', '()')}."
            )
        self.novelty = quantile_table(scores.to(p.features), weights, data.blocks)

    def admit(self, familiar: Prediction) -> None:
        """Raise the novelty thresholds to at least these in-distribution inputs' own quantiles."""
        scores, size = self.score(familiar).sort().values, len(self.novelty)
        ranks = torch.arange(1, size + 1, device=scores.device) * len(scores) // (size + 1)
        self.novelty = self.novelty.clamp(min=scores[ranks].to(self.novelty))

    def train(self, mode: bool = True) -> Self:
        return super().train(False)

    def get_extra_state(self) -> Tensor | tuple[Tensor, dict[str, Any]]:
        kind, pickled = encode(_kind_of(self.score)), self.score.pickled()
        return (kind, pickled) if pickled and self.novelty.numel() else kind

    def set_extra_state(self, state: Tensor | tuple[Tensor, dict[str, Any]]) -> None:
        """Take a new score of the saved kind to load into, since predictions keep hold of the present one."""
        kind, pickled = (state, {}) if isinstance(state, Tensor) else state
        if (saved := decode(kind)) == _kind_of(self.score):
            self.score = copy.deepcopy(self.score)
            vars(self.score).update(pickled)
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


def _kind_of(score: Score) -> dict[str, Any]:
    name = type(score).__name__
    return {"kind": name, "is_built_in": getattr(novelty, name, None) is type(score)}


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
