import copy
from collections.abc import Callable
from typing import Any, Self
from weakref import WeakSet

import torch
from torch import Tensor

from ..novelty import InDistribution, Joint, Score
from ..predictions import ClassPrediction, Prediction
from ..runtime import Configured
from .conformal import ConformalTables
from .discriminant import Discriminant, log_rates
from .scaling import Offset, Scaling


class Calibration(Configured):
    """raw prediction → `discriminant` → `scaling` → `conformal` tables.

    Training makes it stale, and it is then skipped. `with_discriminant` and `novelty` are the next fit's defaults.
    """

    def __init__(self) -> None:
        super().__init__()
        self.fresh, self.with_discriminant = torch.tensor(False), False
        self.discriminant, self.scaling, self.conformal = Discriminant(), Scaling(), ConformalTables(Joint())
        self.dependents: WeakSet[Calibration] = WeakSet()  # those of the ensembles that this model is a member of

    def forward(self, raw: Prediction, discriminant: bool = True) -> Prediction:
        if not self.fresh:
            return raw
        return self.conformal(self.scaling(self.discriminant(raw) if discriminant else raw))

    def shift(self, features: Tensor, channel_stats: Tensor | None) -> Tensor | float:
        """What `forward` adds to the logits before the temperature, for draws of f that are no `Prediction`."""
        added = self.discriminant.logits(features, channel_stats) if self.has_discriminant else 0.0
        return added + self.scaling.offset if self.has_offset else added

    def factors(self) -> tuple[Tensor, Tensor]:
        """The `scale` and `spread` in force."""
        return torch.where(self.fresh, self.scaling.scale, 1.0), torch.where(self.fresh, self.scaling.spread, 1.0)

    @property
    def novelty(self) -> Score:
        return self.conformal.score

    @property
    def has_discriminant(self) -> bool:
        return self.discriminant.is_fitted and bool(self.fresh)

    @property
    def has_offset(self) -> bool:
        return self.scaling.offset.numel() > 0 and bool(self.fresh)

    @property
    def reads_channel_stats(self) -> bool:
        return (self.novelty.reads_channel_stats or self.discriminant.is_fitted) and bool(self.fresh)

    def choose(self, novelty: Score) -> None:
        """Take a score that is still to be fitted or loaded."""
        self.expire()
        with self.fresh.device:
            self.conformal = ConformalTables(copy.deepcopy(novelty)).to(self.scaling.scale)

    def expire(self) -> None:
        self.fresh.fill_(False)
        for dependent in self.dependents:
            dependent.expire()

    def fit(
        self,
        data: InDistribution,
        y: Tensor,
        novelty: Score,
        *,
        discriminant: bool = False,
        weights: Tensor | None = None,
        skew: Tensor | None = None,
        widen: float = 1.0,
    ) -> None:
        """Fit each part to the one before's predictions for the held-out targets y. An error changes nothing.

        :param weights: how much each held-out example counts: positive, and on the CPU.
        :param skew: what class weights add to the logits in theory, (Q,). A network that separates its data or
            stops early shifts by less, so the share to take out is fitted, between none and all a priori.
        """
        p, familiar, blocks = data.raw[: len(y)], data.raw[len(y) :], data.blocks
        weights = torch.ones(len(y), dtype=torch.float64, device="cpu") if weights is None else weights
        with p.loc.device:
            lda, scaling, conformal = Discriminant(), Scaling(), ConformalTables(copy.deepcopy(novelty))
        offset = None if skew is None else Offset((skew.mean() - skew).to(p.loc), expected=0.5)
        if discriminant and isinstance(p, ClassPrediction):
            rates = log_rates(data.classes[: len(y)], weights, p.loc.shape[-1]).to(p.loc)
            if offset is None and rates.any():
                offset = Offset(rates, expected=0.0)
            p = lda.fit(p, y, weights, data, rates, offset)
        conformal.fit(scaling.fit(p, y, weights, offset, widen), y, weights, data)
        if len(familiar) and blocks is not None and 2 * len(blocks.unique()) < len(blocks):
            conformal.admit(scaling(lda(familiar)))  # a few large blocks may all happen to score low

        with torch.inference_mode(False):  # its tensors could not be loaded into later
            for part in (lda, scaling, conformal):
                part.requires_grad_(False).train(self.training).to(self.scaling.scale)
                part._apply(lambda tensor: tensor.clone(memory_format=torch.contiguous_format))
        self.expire()
        self.discriminant, self.scaling, self.conformal = lda, scaling, conformal
        self.fresh.fill_(True)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        if self.conformal.novelty.numel():  # predictions keep hold of a fitted score
            self.conformal.score = copy.deepcopy(self.novelty)
        return super()._apply(fn, recurse)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "dependents"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"dependents": WeakSet()})  # an ensemble that is copied along joins them again
