from abc import abstractmethod
from collections.abc import Callable
from itertools import chain
from typing import Any, Self

import torch
from torch import Tensor, nn

from ..calibration import Calibration
from ..data.batches import Data, EvaluationBatches, Preprocess, check_columns
from ..data.copies import Tally
from ..data.inputs import Inputs
from ..data.per_row import as_groups, as_weights, listed
from ..likelihoods import Categorical, Likelihood
from ..predictions import Prediction


class Predictor(nn.Module):
    """`predict` and `calibrate`, for any model that can give an uncalibrated prediction for one batch.

    `fit` also fills in `history` (a row for each epoch), `recipe` (the settings that it used), `class_names`
    and `preprocessing` (for PIL images).
    """

    likelihood: Likelihood

    def __init__(self) -> None:
        super().__init__()
        self.calibration = Calibration()
        self.history: list[dict[str, float]] = []
        self.recipe: dict[str, Any] = {}
        self.metadata: dict[str, Any] = {}
        self.class_names: list[str] | None = None
        self.preprocessing: Preprocess = None

    @abstractmethod
    def raw_prediction(self, x: Inputs) -> Prediction:
        """The uncalibrated prediction for one batch, made in eval mode."""

    def predict(self, x: Data, *, batch_size: int | None = None) -> Any:
        """The predictive distribution for x: a tensor, an array, a mapping, PIL images, a Dataset or a DataLoader.

        The answer is a `Prediction` of the likelihood's kind. It is the same on every call, and from any thread.
        A DataLoader is read without its shuffling and `drop_last`.
        """
        return self._predict(x, self.raw_prediction, batch_size)

    def predictor(self) -> nn.Module:
        """A snapshot for serving and export: a plain module from x to (probs, novelty) or (mean, std, novelty)."""
        from .export import PlainPredictor

        return PlainPredictor(self)

    def batches(self, data: Data, batch_size: int | None = None) -> EvaluationBatches:
        """Any data argument as batches of tensors for this model, of at most `recipe["chunk_size"]` rows by default."""
        check_columns(data, self.recipe.get("columns"))
        on_cpu, limit = self.calibration.scale.is_cpu, self.recipe.get("chunk_size")
        return EvaluationBatches(data, self.preprocessing, batch_size, self.class_names, on_cpu, limit=limit)

    @torch.no_grad()
    def calibrate(
        self,
        data: Data,
        *,
        familiar: Data | None = None,
        sample_weight: Any = None,
        groups: Any = None,
        batch_size: int | None = None,
    ) -> Self:
        """Fit the scale, the conformal quantiles and the novelty reference on data that training never saw.

        :param familiar: more labelled data, such as the training set. It sharpens the picture of ordinary
            inputs that `novelty` and the evidence use. Rows that are also in `data` are left out of it.
        :param sample_weight: how much each row of `data` counts; under several processes, each of this one's rows.
        :param groups: an id for each row of `data`, likewise, such as a patient's. By default the copies of an input
            are a group. Rates then hold for new groups.
        """
        batches = self.batches(data, batch_size).complete()
        tally = Tally() if groups is None else None
        raw, y = self._read(batches, tally)
        known = None if familiar is None else _without(raw, *self.read(familiar, batch_size))

        def gathered(name: str, values: Any) -> Any:
            return None if values is None else list(chain.from_iterable(batches.gather(listed(name, values))))

        groups = gathered("groups", groups) if tally is None else Tally.blocks(batches.gather(tally))
        return self.calibrate_on(
            raw, y, known, self.recipe.get("evidence", False), gathered("sample_weight", sample_weight), groups
        )

    @torch.no_grad()
    def calibrate_on(
        self,
        raw: Prediction,
        y: Tensor,
        familiar: tuple[Prediction, Tensor] | None = None,
        evidence: bool = False,
        weights: Tensor | None = None,
        groups: Tensor | None = None,
    ) -> Self:
        """As `calibrate`, from uncalibrated predictions and their targets, such as `read` gives.

        :param evidence: whether to fit the evidence too, which needs features that never trained on these rows.
        :param weights: how much each row counts, (N,). Only their ratios matter.
        :param groups: an id for each row, (N,). By default the rows are independent.
        """
        blocks = None if groups is None else as_groups(groups, len(y))
        if weights is not None:
            weights = as_weights(weights, len(y))
            counts = weights > 0
            raw, y, weights = raw.take(counts), y[counts], weights[counts]
            blocks = None if blocks is None else blocks[counts]
        if len(y) < 2:
            raise ValueError(f"Calibration needs at least 2 held-out examples, got {len(y)}.")
        self.likelihood.conform(y, raw.loc)
        known = [(raw, y)] if familiar is None else [(raw, y), familiar]
        targets = torch.cat([values.reshape(len(values), -1) for _, values in known])
        strata = self.likelihood.grouping(lambda: targets, bins=10)(targets)
        self.calibration.fit([p for p, _ in known], y, strata, evidence, weights, self.skew(), blocks)
        return self

    def skew(self) -> Tensor | None:
        """What class weights w add to the uncalibrated logits in theory: log w, (Q,). None without any."""
        weight = self.likelihood.class_weight if isinstance(self.likelihood, Categorical) else None
        return None if weight is None else weight.float().log()

    @torch.no_grad()
    def read(self, data: Data, batch_size: int | None = None) -> tuple[Prediction, Tensor]:
        """The uncalibrated prediction for labelled data, and their targets."""
        return self._read(self.batches(data, batch_size))

    def _read(self, batches: EvaluationBatches, tally: Tally | None = None) -> tuple[Prediction, Tensor]:
        def read(x: Inputs, y: Tensor) -> tuple[Prediction, Tensor]:
            if tally is not None:
                tally.add(x)
            return self._for_calibration(x), y.cpu()

        chunks, targets = zip(*(read(x, y) for x, y in batches), strict=True)
        raw, y = Prediction.concatenate(chunks), torch.cat(targets)
        if batches.is_shard:
            chunks, targets = zip(*batches.gather((raw.to("cpu"), y)), strict=True)
            raw, y = Prediction.concatenate(chunks).to(raw.loc.device), torch.cat(targets)
        self.likelihood.check(y)
        return raw, y

    def _for_calibration(self, x: Inputs) -> Prediction:
        return self.raw_prediction(x)

    @torch.no_grad()
    def _predict(self, x: Data, raw_prediction: Callable[[Inputs], Prediction], batch_size: int | None) -> Prediction:
        chunks = self.batches(x, batch_size).unlabelled()
        return self.calibration(Prediction.concatenate([raw_prediction(chunk) for chunk in chunks]))


def _without(held_out: Prediction, familiar: Prediction, y: Tensor) -> tuple[Prediction, Tensor] | None:
    """The familiar rows whose features are no held-out row's: a row's twin would undo its leaving out."""
    features = torch.cat([held_out.features, familiar.features]).cpu()
    sketch = features[:, :: max(features.shape[1] // 32, 1)].bfloat16().float()  # batches differ in the last digits
    _, kind = sketch.unique(dim=0, return_inverse=True)
    is_new = ~torch.isin(kind[len(held_out) :], kind[: len(held_out)])
    return (familiar.take(is_new), y[is_new]) if is_new.any() else None
