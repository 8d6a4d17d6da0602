import copy
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import islice
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from torch import Tensor, nn

from ...data import Data, Inputs, inputs
from ...distributions import Head
from ...predictions import Prediction
from .. import sites
from ..base import Predictor
from ..pyro_network import PyroNetwork


def flatten(tensors: Iterable[Tensor], like: Tensor) -> Tensor:
    """The tensors end to end, as one vector like `like`; it is empty if there are none."""
    return torch.cat([like.new_empty(0), *(tensor.reshape(-1).to(like) for tensor in tensors)])


def unflatten(vector: Tensor, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Undo `flatten`, giving each part its tensor's shape, dtype and memory layout."""
    parts = vector.split([tensor.numel() for tensor in tensors.values()])
    return {
        name: torch.empty_like(tensor).copy_(part.view(tensor.shape))
        for (name, tensor), part in zip(tensors.items(), parts, strict=True)
    }


class SampledNetwork(PyroNetwork):
    """p(y | x) = mean_s p(y | Ψ_s [backbone(x; θ_s), 1]), over the same `num_draws` draws at every call.

    Every layer is random: θ is one vector, which stands in for the backbone's `random_tensors`. A prediction's
    features, which `novelty` reads, are the draws' average.
    """

    num_draws: int
    weight_names: list[str]

    def random_tensors(self) -> dict[str, Tensor]:
        """The backbone's tensors that θ holds, in order, by name."""
        return {name: self.backbone.get_parameter(name) for name in self.weight_names}

    def own_theta(self) -> Tensor:
        """θ as the backbone has it now."""
        return flatten(self.random_tensors().values(), self.posterior.loc)

    @abstractmethod
    def draws(self) -> Iterator[tuple[Tensor, Tensor]]:
        """The draws of θ (size,) and Ψ (Q, H + 1) that predictions average over."""

    def predict(self, x: Data, *, batch_size: int | None = None, samples: int | None = None) -> Prediction:  # type: ignore[override]
        """The predictive distribution for x, from one backbone pass for each draw; see `Predictor.predict`.

        :param samples: use only this many of the draws.
        """
        return Predictor.predict(self, x, batch_size=batch_size, samples=samples)

    def raw_prediction(self, x: Inputs, channel_stats: bool = False, samples: int | None = None) -> Prediction:  # type: ignore[override]
        if samples is not None and not 1 <= samples <= self.num_draws:
            raise ValueError(f"samples must be from 1 to this model's {self.num_draws} draws, got {samples}.")
        x = self.as_inputs(x)
        members = []
        for theta, psi in islice(self.draws(), samples):
            h = self._features_at(theta, x)
            f = Head(psi).mean(h).unsqueeze(0)
            members.append(self.likelihood.prediction(f, torch.zeros_like(f), h))
        mixture = Prediction.mixture(members)
        features = mixture.features.unflatten(1, (len(members), -1)).mean(1)
        return replace(mixture, features=self._finite(features))

    def backbone_at(self, theta: Tensor) -> nn.Module:
        """A copy of the backbone in eval mode, with θ in place of its random tensors; it shares the others.

        `functional_call` would swap the tensors of the backbone itself, under the feet of other threads.
        """
        tensors = self.random_tensors()
        memo: dict[int, Any] = {id(kept): kept for kept in (*self.backbone.parameters(), *self.backbone.buffers())}
        memo |= {id(tensors[name]): value for name, value in unflatten(theta, tensors).items()}
        return copy.deepcopy(self.backbone, memo).eval()

    def _features_at(self, theta: Tensor, x: Inputs) -> Tensor:
        return inputs.call(self.backbone_at(theta), x).to(self.posterior.loc.dtype)

    def _predictive(self, theta: Tensor, p_psi: dist.TorchDistribution, x: Inputs, y: Tensor | None) -> Tensor:
        """Declare the sites `psi`, `f` and `y` for θ (..., size). Calibration applies if the guide gave Ψ."""
        with poutine.trace() as drawn:
            psi = pyro.sample(self.prefix + "psi", p_psi)
        rows = theta.reshape(theta.shape[:-1].numel(), theta.shape[-1])
        h = torch.stack([self._features_at(row, x) for row in rows])
        f = sites.per_plate(Head(psi).mean(h.reshape(*theta.shape[:-1], *h.shape[1:])))
        scale: Tensor | float = 1.0
        if sites.is_posterior(self.prefix, drawn.trace):
            with torch.no_grad():  # the discriminant was fitted to the draws' average features
                average = self.raw_prediction(x).features if self.calibration.has_discriminant else h[0]
            f, scale = f + self.calibration.shift(average, None), self.calibration.factors()[0]
        pyro.deterministic(self.prefix + "f", self.likelihood.in_user_units(f, scale), event_dim=2)
        return sites.observe(self.prefix, self.likelihood, f, y, inputs.count(x), scale)
