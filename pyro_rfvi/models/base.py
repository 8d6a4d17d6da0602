from __future__ import annotations

import copy
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from types import EllipsisType
from typing import Any, Self

import torch
from torch import Tensor, nn

from ..calibration import Calibration
from ..data import Batches, Data, Inputs, InputSpec, PerRow, Preprocess, as_batches, check_positive
from ..data.copies import Tally
from ..data.per_row import as_groups, as_weights, listed
from ..likelihoods import Likelihood
from ..novelty import InDistribution, Score
from ..novelty.base import checked_score
from ..predictions import Prediction
from ..runtime import seeded
from . import format_1
from .export import PlainPredictor, fix_flag
from .record import Record


class Predictor(nn.Module):
    """`predict` and `calibrate`, for any model that can give an uncalibrated prediction for one batch.

    `fit` also fills in `history` (a row for each epoch), `recipe`, `class_names` and `preprocessing` (for PIL images).
    """

    likelihood: Likelihood

    def __init__(self) -> None:
        super().__init__()
        self.calibration, self.input_spec = Calibration(), InputSpec()
        self.history: list[dict[str, float]] = []
        self.metadata: dict[str, Any] = {}
        self.class_names: list[str] | None = None
        self.preprocessing: Preprocess = None
        self._recipe: dict[str, Any] = {}

    @abstractmethod
    def raw_prediction(self, x: Inputs, channel_stats: bool = False) -> Prediction:
        """The uncalibrated prediction for one batch, made in eval mode, with any `channel_stats` if asked."""

    @property
    def device(self) -> torch.device:
        return self.calibration.scaling.scale.device

    @property
    def recipe(self) -> Record:
        """A read-only record of what the run used."""
        return Record(copy.deepcopy(self._recipe))

    def add_to_recipe(self, facts: Mapping[str, Any]) -> None:
        self._recipe = self._recipe | dict(facts)

    def expect_inputs(
        self,
        *,
        input_shape: Sequence[int | None] | EllipsisType | None = ...,
        columns: Sequence[str] | EllipsisType | None = ...,
    ) -> Self:
        """Change what inputs are checked against, from now on and in a saved file. None lifts a check.

        :param input_shape: of one example, with None for a size that may vary.
        :param columns: of a data frame, in order.
        """
        given = {name: value for name, value in (("shape", input_shape), ("columns", columns)) if value is not ...}
        changes: dict[str, Any] = {name: None if value is None else list(value) for name, value in given.items()}
        self.input_spec = replace(self.input_spec, **changes)
        return self

    @torch.no_grad()
    def predict(self, x: Data, *, batch_size: int | None = None, **options: Any) -> Prediction:
        """The predictive distribution for x: a tensor, an array, a mapping, PIL images, a Dataset or a DataLoader.

        The answer is a `Prediction` of the likelihood's kind. It is the same on every call, and from any thread.
        A DataLoader is read without its shuffling and `drop_last`. An ensemble passes `options`, such as `samples=`,
        to each member.
        """
        return self._predict(x, partial(self.raw_prediction, **options), batch_size)

    @torch.no_grad()
    def predictor(self) -> PlainPredictor:
        """A snapshot for serving and export: a plain module from x to (probs, novelty) or (mean, std, novelty)."""
        with seeded(0, self.device):
            return PlainPredictor(self._snapshot())

    def batches(self, data: Data, batch_size: int | None = None) -> Batches:
        """Any data argument as checked batches of tensors for this model."""
        batches = as_batches(data, self.preprocessing)
        return batches.for_model(self.input_spec, batch_size, self.class_names, self.device.type == "cpu")

    @torch.no_grad()
    def calibrate(
        self,
        data: Data,
        *,
        familiar: Data | None = None,
        novelty: Score | None = None,
        discriminant: bool | None = None,
        sample_weight: PerRow | None = None,
        groups: PerRow | None = None,
        widen: float = 1.0,
        batch_size: int | None = None,
    ) -> Self:
        """Fit the temperature, the novelty score and the conformal quantiles on data that training never saw.

        :param familiar: more labelled in-distribution data, such as the training set, for the novelty score and the
            discriminant to learn from. Rows that are also in `data` are left out of it.
        :param novelty: a score such as `novelty.Mahalanobis()`. By default it is the one used last, or `Joint()`.
        :param discriminant: whether to add a linear discriminant to a classifier's logits. By default as last time.
        :param sample_weight: how much each row of `data` counts; under several processes, each of this one's rows.
        :param groups: an id for each row of `data`, likewise, such as a patient's. By default the copies of an input
            are a group. Rates then hold for new groups.
        :param widen: multiplies the fitted `scale` and `spread`, as is due if these rows also chose the model.
        """
        novelty = self.calibration.novelty if novelty is None else checked_score(novelty, self.likelihood)
        discriminant = self.calibration.with_discriminant if discriminant is None else bool(discriminant)
        channel_stats = novelty.reads_channel_stats or discriminant
        batches = self.batches(data, batch_size).complete()
        tally = Tally() if groups is None else None
        raw, y = self._read(batches, channel_stats, tally)
        known = None
        if familiar is not None:
            known = _without(raw, *self._read(self.batches(familiar, batch_size), channel_stats))

        def gathered(name: str, values: Any) -> Any:
            return None if values is None else list(chain.from_iterable(batches.gather(listed(name, values))))

        groups = gathered("groups", groups) if tally is None else Tally.blocks(batches.gather(tally))
        self.calibrate_on(raw, y, known, novelty, discriminant, gathered("sample_weight", sample_weight), groups, widen)
        self.calibration.with_discriminant = discriminant
        return self

    @torch.no_grad()
    def calibrate_on(
        self,
        raw: Prediction,
        y: Tensor,
        familiar: tuple[Prediction, Tensor] | None = None,
        novelty: Score | None = None,
        discriminant: bool = False,
        weights: Tensor | None = None,
        groups: Tensor | None = None,
        widen: float = 1.0,
    ) -> Self:
        """As `calibrate`, from uncalibrated predictions and their targets, such as `read` gives.

        :param discriminant: it needs features that never trained on these rows.
        :param groups: by default the rows are independent.
        """
        check_positive(widen=widen)
        blocks = None if groups is None else as_groups(groups, len(y))
        if weights is not None:
            weights = as_weights(weights, len(y))
            counts = weights > 0
            raw, y, weights = raw.take(counts), y[counts], weights[counts]
            blocks = None if blocks is None else blocks[counts]
        if len(y) < 2:
            raise ValueError(f"Calibration needs at least 2 held-out examples, got {len(y)}.")
        self.likelihood.conform(y, raw.loc)
        predictions, targets = zip(*[(raw, y)] if familiar is None else [(raw, y), familiar], strict=True)
        classes = self.likelihood.strata(torch.cat([values.reshape(len(values), -1) for values in targets]))
        data = InDistribution(Prediction.concatenate(predictions), classes, len(y), blocks)
        novelty = self.calibration.novelty if novelty is None else novelty
        self.calibration.fit(
            data, y, novelty, discriminant=discriminant, weights=weights, skew=self.skew(), widen=widen
        )
        return self

    def skew(self) -> Tensor | None:
        """What class weights w add to the uncalibrated logits in theory: log w, (Q,). None without any."""
        return self.likelihood.skew()

    @torch.no_grad()
    def read(self, data: Data, channel_stats: bool = False) -> tuple[Prediction, Tensor]:
        """The uncalibrated prediction for labelled data, with any `channel_stats` if asked, and their targets."""
        return self._read(self.batches(data), channel_stats)

    def _read(self, batches: Batches, channel_stats: bool, tally: Tally | None = None) -> tuple[Prediction, Tensor]:
        def read(x: Inputs, y: Tensor) -> tuple[Prediction, Tensor]:
            if tally is not None:
                tally.add(x)
            return self._for_calibration(x, channel_stats), y.cpu()

        chunks, targets = zip(*(read(x, y) for x, y in batches), strict=True)
        raw, y = Prediction.concatenate(chunks), torch.cat(targets)
        if batches.is_shard:
            chunks, targets = zip(*batches.gather((raw.to("cpu"), y)), strict=True)
            raw, y = Prediction.concatenate(chunks).to(raw.loc.device), torch.cat(targets)
        self.likelihood.check(y)
        return raw, y

    def _for_calibration(self, x: Inputs, channel_stats: bool) -> Prediction:
        return self.raw_prediction(x, channel_stats)

    def _snapshot(self) -> Predictor:
        """A copy that predicts the same, with no Pyro in it and no branch on a tensor."""
        raise TypeError(
            f"predictor() is for a BNN or an Ensemble of them, and a {type(self).__name__} may predict in its own "
            "way: call its predict instead."
        )

    def _calibrated_like(self, model: Predictor) -> Self:
        self.calibration, self.input_spec = copy.deepcopy(model.calibration), model.input_spec
        fix_flag(self.calibration, "fresh", bool(model.calibration.fresh))
        return self

    def _predict(self, x: Data, raw_prediction: Callable[..., Prediction], batch_size: int | None) -> Prediction:
        calibration, chunks = self.calibration, self.batches(x, batch_size).unlabelled()
        channel_stats = calibration.reads_channel_stats
        return calibration(Prediction.concatenate([raw_prediction(chunk, channel_stats) for chunk in chunks]))

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        format_1.upgrade_state(self, state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


def _without(held_out: Prediction, familiar: Prediction, y: Tensor) -> tuple[Prediction, Tensor] | None:
    """The familiar rows that repeat no held-out row's features. Duplicates would bias the leave-one-out distances."""
    features = torch.cat([held_out.features, familiar.features]).cpu()
    sketch = features[:, :: max(features.shape[1] // 32, 1)].bfloat16().float()  # batches differ in the last digits
    _, kind = sketch.unique(dim=0, return_inverse=True)
    is_new = ~torch.isin(kind[len(held_out) :], kind[: len(held_out)])
    return (familiar.take(is_new), y[is_new]) if is_new.any() else None
