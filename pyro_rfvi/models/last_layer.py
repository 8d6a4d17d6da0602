"""A network with a Bayesian last layer, as far as predicting goes."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .. import inputs
from ..data import Data
from ..guides import Point
from ..head import Head
from ..inputs import Inputs
from ..likelihoods import Likelihood
from ..modes import evaluating
from ..predictions import Prediction
from ..profile import profiled_layers, profiling
from .predictor import Predictor


class LastLayerNetwork(Predictor):
    """The half of `BNN` that needs no Pyro: x → backbone → h → Ψ → f → likelihood."""

    bayesian: Tensor

    def __init__(self, backbone: nn.Module, num_features: int, likelihood: Likelihood, posterior: type[Point]) -> None:
        super().__init__()
        if not isinstance(likelihood, Likelihood):
            raise TypeError(f"likelihood must be an instance such as likelihoods.Categorical(10), got {likelihood!r}.")
        if not (isinstance(posterior, type) and issubclass(posterior, Point)):
            raise TypeError(f"posterior must be a class from guides, such as guides.MeanField, got {posterior!r}.")
        if num_features < 1:
            raise ValueError(f"num_features must be at least 1, got {num_features}.")
        self.backbone, self.num_features, self.likelihood = backbone, num_features, likelihood
        self.profiled = profiled_layers(backbone)
        self.posterior = posterior(likelihood.num_outputs, num_features)
        self.register_buffer("bayesian", torch.tensor(False))  # whether predictions use q(Ψ), or only its mean
        self._follow(next(backbone.parameters(), self.posterior.loc))

    @torch.no_grad()
    def predict(self, x: Data, *, batch_size: int | None = None, samples: int | None = None, seed: int = 0) -> Any:
        """The predictive distribution for x, from one backbone pass; see `Predictor.predict`.

        :param samples: the paper's J. Average over this many draws of Ψ, made from `seed`, rather than
            integrating over them in closed form.
        """
        if samples is None:
            head = self.head()
        elif samples < 1:
            raise ValueError(f"samples must be at least 1, got {samples}.")
        else:
            head = self.calibrated_head().draws(samples, torch.Generator(self.posterior.loc.device).manual_seed(seed))
        with evaluating(self.backbone):
            return self._predict(x, partial(self._through, head), batch_size)

    def raw_prediction(self, x: Inputs) -> Prediction:
        with evaluating(self.backbone):
            return self._through(self.head(), x)

    @torch.no_grad()
    def features(self, x: Data) -> Tensor:
        """The backbone's output h (B, H), in eval mode and without gradients."""
        with evaluating(self.backbone):
            chunks = [self._checked_features(chunk) for chunk in self.batches(x).unlabelled()]
        return chunks[0] if len(chunks) == 1 else torch.cat(chunks)

    @torch.no_grad()
    def features_and_profile(self, x: Inputs) -> tuple[Tensor, Tensor | None]:
        """h (B, H) for one batch, and the moments of its inner channels (B, P) if the backbone is convolutional."""
        with evaluating(self.backbone):
            return self._profiled_features(x)

    def head(self) -> Head:
        """q(Ψ) as predictions use it, before calibration."""
        return self.posterior() if self.bayesian else Head(self.posterior.loc)

    def calibrated_head(self) -> Head:
        """q(Ψ) with calibration's spread, which leaves the outputs that describe noise alone."""
        factor = torch.ones_like(self.posterior.loc[:, :1])
        factor[: self.likelihood.num_functions] = self.calibration.factors()[1]
        return self.head().widened(factor)

    def as_inputs(self, x: Any) -> Inputs:
        """A batch as tensors on the backbone's device, and in its dtype."""
        return inputs.move(x, next(self.backbone.parameters(), self.posterior.loc))

    def _through(self, head: Head, x: Inputs, weights: dict[str, Tensor] | None = None) -> Prediction:
        h, profile = self._profiled_features(x, weights)
        shape = (-1, h.shape[-2], self.likelihood.num_outputs)
        prediction = self.likelihood.prediction(head.mean(h).reshape(shape), head.variance(h).reshape(shape), h)
        return prediction if profile is None else replace(prediction, profile=profile)

    def _profiled_features(self, x: Inputs, weights: dict[str, Tensor] | None = None) -> tuple[Tensor, Tensor | None]:
        if not self.profiled:
            return self._checked_features(x, weights), None
        x = self.as_inputs(x)
        if any(tensor.ndim > 4 for tensor in inputs.tensors(x)):  # clips, whose frames may be folded into the batch
            return self._checked_features(x, weights), None
        with profiling(self.profiled, inputs.count(x)) as moments:
            h = self._checked_features(x, weights)
        return h, torch.cat(list(moments.values()), dim=1).to(h) if moments else None

    def _checked_features(self, x: Inputs, weights: dict[str, Tensor] | None = None) -> Tensor:
        x = self.as_inputs(x)
        inputs.check(x, self.recipe.get("input_shape"))
        try:
            h = self._as_features(inputs.call(self.backbone, x, weights), x)
        except RuntimeError as error:
            error.add_note(f"The backbone was given a batch of {inputs.describe(x)}. Is that what it was trained on?")
            raise
        return self._finite(h)

    @staticmethod
    def _finite(h: Tensor) -> Tensor:
        if torch.compiler.is_exporting():  # a traced program cannot branch on values
            return h
        if not torch.linalg.vector_norm(h).item() < 1e18:  # larger ones overflow when they are squared
            raise ValueError("The features are huge or not finite: check the inputs, and whether training diverged.")
        return h

    def _as_features(self, h: Any, x: Inputs) -> Tensor:
        expected = (inputs.count(x), self.num_features)
        if not isinstance(h, Tensor) or h.shape != expected:
            got = f"shape {tuple(h.shape)}" if isinstance(h, Tensor) else f"a {type(h).__name__}"
            raise ValueError(
                f"For a batch of {inputs.describe(x)} the backbone must give features of shape {expected}, got {got}: "
                "check num_features, and that the inputs have a batch dimension."
            )
        return h.to(self.posterior.loc.dtype)

    def _follow(self, weight: Tensor) -> None:
        """Put all but the backbone on the device of `weight`, and in its dtype if that is float32 or finer."""
        dtype = torch.promote_types(weight.dtype, torch.float32)
        for part in (self.posterior, self.calibration):
            part.to(weight.device, dtype)
        self.likelihood.to(weight.device, dtype if dtype == torch.float64 else None)
        self.bayesian = self.bayesian.to(weight.device)
