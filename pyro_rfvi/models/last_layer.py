from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Self

import torch
from torch import Tensor, nn

from ..data import Data, Inputs, inputs
from ..distributions import Head
from ..guides import Point
from ..likelihoods import Likelihood
from ..networks.standardize import input_like
from ..novelty.channel_stats import ChannelStats
from ..predictions import Prediction
from ..runtime import FullPrecision, evaluating, keeping_precision
from .base import Predictor


class LastLayerNetwork(Predictor, FullPrecision):
    """The half of `BNN` that predicts, and needs no Pyro: x → backbone → h → Ψ → f → likelihood."""

    def __init__(self, backbone: nn.Module, num_features: int, likelihood: Likelihood, posterior: type[Point]) -> None:
        super().__init__()
        if not isinstance(likelihood, Likelihood):
            raise TypeError(f"likelihood must be an instance such as likelihoods.Categorical(10), got {likelihood!r}.")
        if not (isinstance(posterior, type) and issubclass(posterior, Point)):
            raise TypeError(f"posterior must be a class from guides, such as guides.MeanField, got {posterior!r}.")
        if num_features < 1:
            raise ValueError(f"num_features must be at least 1, got {num_features}.")
        self.backbone, self.num_features, self.likelihood = backbone, num_features, likelihood
        self.channel_stats = ChannelStats(backbone)
        self.posterior = posterior(likelihood.num_outputs, num_features)
        self.bayesian = nn.Buffer(torch.tensor(False))  # whether predictions use q(Ψ), or only its mean
        self._follow(next(backbone.parameters(), self.posterior.loc))

    @torch.no_grad()
    def predict(  # type: ignore[override]
        self, x: Data, *, batch_size: int | None = None, samples: int | None = None, seed: int = 0
    ) -> Prediction:
        """The predictive distribution for x, from one backbone pass; see `Predictor.predict`.

        :param samples: the paper's J. Average over this many draws of Ψ, made from `seed`, rather than
            integrating over them in closed form.
        """
        head = self._head_or_draws(samples, seed)
        with evaluating(self.backbone):
            return self._predict(x, partial(self._through, head), batch_size)

    def raw_prediction(
        self, x: Inputs, channel_stats: bool = False, samples: int | None = None, seed: int = 0
    ) -> Prediction:
        with evaluating(self.backbone):
            return self._through(self._head_or_draws(samples, seed), x, channel_stats)

    @torch.no_grad()
    def features(self, x: Data) -> Tensor:
        """The backbone's output h (B, H), in eval mode and without gradients."""
        with evaluating(self.backbone):
            chunks = [self._encode(chunk, False)[0] for chunk in self.batches(x).unlabelled()]
        return chunks[0] if len(chunks) == 1 else torch.cat(chunks)

    @torch.no_grad()
    def features_and_stats(self, x: Inputs, channel_stats: bool) -> tuple[Tensor, Tensor | None]:
        """h (B, H) for one batch and, if asked and the backbone is convolutional, its channel statistics (B, P)."""
        x = self.as_inputs(x)
        inputs.check_shape(x, self.input_spec.shape)
        with evaluating(self.backbone):
            return self._encode(x, channel_stats)

    def features_and_shift(self, x: Inputs) -> tuple[Tensor, Tensor | float]:
        """h (B, H) for one batch, and what calibration adds to the posterior's outputs there."""
        h, channel_stats = self.features_and_stats(x, self.calibration.has_discriminant)
        return h, self.calibration.shift(h, channel_stats)

    def head(self) -> Head:
        """q(Ψ) as predictions use it, before calibration."""
        return self.posterior() if self.bayesian else Head(self.posterior.loc)

    def calibrated_head(self) -> Head:
        """q(Ψ) with calibration's spread, which leaves the outputs that describe noise alone."""
        factor = torch.ones_like(self.posterior.loc[:, :1])
        factor[: self.likelihood.num_functions] = self.calibration.factors()[1]
        return self.head().widened(factor)

    def as_inputs(self, x: Data) -> Inputs:
        """A batch as tensors on the backbone's device, and in the dtype that it takes."""
        like = input_like(self.backbone)
        return inputs.move(x, self.posterior.loc if like is None else like)

    def _head_or_draws(self, samples: int | None, seed: int) -> Head:
        if samples is None:
            return self.head()
        if samples < 1:
            raise ValueError(f"samples must be at least 1, got {samples}.")
        return self.calibrated_head().draws(samples, torch.Generator(self.device).manual_seed(seed))

    def _through(self, head: Head, x: Inputs, channel_stats: bool) -> Prediction:
        h, stats = self._encode(x, channel_stats)
        shape = (-1, h.shape[-2], self.likelihood.num_outputs)
        prediction = self.likelihood.prediction(head.mean(h).reshape(shape), head.variance(h).reshape(shape), h)
        return prediction if stats is None else replace(prediction, channel_stats=stats)

    def _encode(self, x: Inputs, channel_stats: bool) -> tuple[Tensor, Tensor | None]:
        x = self.as_inputs(x)
        # A clip's frames may be folded into the batch, so it has no channel statistics.
        if not (channel_stats and self.channel_stats.positions) or any(t.ndim > 4 for t in inputs.tensors(x)):
            return self._checked_features(x), None
        with self.channel_stats.recording(self.backbone, inputs.count(x)) as moments:
            h = self._checked_features(x)
        return h, torch.cat(list(moments.values()), dim=1).to(h) if moments else None

    def _checked_features(self, x: Inputs) -> Tensor:
        if isinstance(x, Tensor) and not torch.compiler.is_exporting():  # a traced program cannot branch on values
            inputs.check_values(x)
        try:
            h = self.as_features(inputs.call(self.backbone, x), x)
        except RuntimeError as error:
            error.add_note(f"The backbone was given a batch of {inputs.describe(x)}. Is that what it was trained on?")
            raise
        return self._finite(h)

    @staticmethod
    def _finite(h: Tensor) -> Tensor:
        # Larger ones overflow when they are squared.
        if not (torch.compiler.is_exporting() or torch.linalg.vector_norm(h).item() < 1e18):
            raise ValueError("The features are huge or not finite: check the inputs, and whether training diverged.")
        return h

    def as_features(self, h: object, x: Inputs) -> Tensor:
        """The backbone's output for x, checked and in the last layer's dtype."""
        expected = (inputs.count(x), self.num_features)
        if not isinstance(h, Tensor) or h.shape != expected:
            got = f"shape {tuple(h.shape)}" if isinstance(h, Tensor) else f"a {type(h).__name__}"
            raise ValueError(
                f"For a batch of {inputs.describe(x)} the backbone must give features of shape {expected}, got {got}: "
                "check num_features, and that the inputs have a batch dimension."
            )
        return h.to(self.posterior.loc.dtype)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """`.half()` and `.bfloat16()` lower the backbone alone."""
        if recurse:
            self.backbone._apply(fn)
            for part in self._precise_parts():
                part._apply(keeping_precision(fn))
        return super()._apply(fn, recurse=False)

    def _precise_parts(self) -> list[nn.Module]:
        return [part for part in self.children() if part is not self.backbone]

    def _follow(self, weight: Tensor) -> None:
        """Put all but the backbone on the device of `weight`, and in its dtype if that is float32 or finer."""
        dtype = torch.promote_types(weight.dtype, torch.float32)
        for part in (self.posterior, self.calibration):
            part.to(weight.device, dtype)
        self.likelihood.to(weight.device, dtype if dtype == torch.float64 else None)
        for name, flag in list(self.named_buffers(recurse=False)):
            setattr(self, name, flag.to(weight.device))
