from collections.abc import Callable, Iterable, Iterator
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor, nn

from ...data import Inputs, inputs
from ...guides import SWAG, Point
from ...likelihoods import Likelihood
from ...runtime.private import BatchNorm
from .. import sites
from .sampled import SampledNetwork, flatten


class SWAGNetwork(SampledNetwork):
    """A network under SWAG's Gaussian over all its trainable weights. `baselines.swag` builds one from a run.

    Call `record` as an optimiser moves `backbone` and `posterior.loc`, and then `fix_draws`. A draw needs BatchNorm
    statistics of its own, which take a pass over training data, so `predict` and `guide` share the stored draws.

    The sites under `Predictive` are `theta` (the backbone's weights, then those statistics), `psi`, `f` and `y`.
    """

    def __init__(
        self, backbone: nn.Module, num_features: int, likelihood: Likelihood, *, rank: int = 20, draws: int = 30
    ) -> None:
        super().__init__(backbone, num_features, likelihood, Point)
        if draws < 1:
            raise ValueError(f"draws must be at least 1, got {draws}.")
        loc, self.num_draws = self.posterior.loc, draws
        self.weight_names = [name for name, weight in backbone.named_parameters() if weight.requires_grad]
        self.norm_names = [
            name
            for name, layer in backbone.named_modules()
            if isinstance(layer, BatchNorm) and layer.track_running_stats and self.weight_names
        ]
        self.gaussian = SWAG(len(self._iterate()), rank).to(loc)
        self.thetas = nn.Buffer(self.own_theta().detach().repeat(draws, 1))
        self.psis = nn.Buffer(loc.detach().repeat(draws, 1, 1))

    def record(self) -> None:
        """Add the present weights to the Gaussian."""
        self.gaussian.record(self._iterate())

    @torch.no_grad()
    def fix_draws(self, batches: Callable[[], Iterable[Inputs]]) -> None:
        """Store draws from the Gaussian, each with BatchNorm's statistics over the training inputs `batches()`."""
        size = len(self.gaussian.mean) - self.posterior.loc.numel()
        draws = self.gaussian.sample(self.num_draws)
        self.thetas[:, :size] = draws[:, :size]
        self.psis.copy_(draws[:, size:].view_as(self.psis))
        if self.norm_names:
            for theta in self.thetas:
                theta[size:] = self._refreshed_statistics(self.backbone_at(theta), batches())
        self.calibration.expire()

    def random_tensors(self) -> dict[str, Tensor]:
        return super().random_tensors() | self._statistics(self.backbone)

    def draws(self) -> Iterator[tuple[Tensor, Tensor]]:
        return zip(self.thetas, self.psis, strict=True)

    def predictive_model(self, x: Inputs, y: Tensor | None = None) -> Tensor:
        """SWAG has no prior, so run this with `guide`. Alone, it is the network at the last iterate."""
        last, loc = self.own_theta().detach(), self.posterior.loc.detach()
        theta = pyro.sample("theta", dist.Delta(last, event_dim=1).mask(False))
        return self._predictive(theta, dist.Delta(loc, event_dim=2).mask(False), self.as_inputs(x), y)

    def predictive_guide(self, x: Inputs, y: Tensor | None = None) -> None:
        """One of the stored draws, at random."""
        uniform = dist.Categorical(logits=self.psis.new_zeros(self.num_draws))
        index = pyro.sample("draw", uniform.mask(False), infer={"is_auxiliary": True})
        pyro.sample("theta", dist.Delta(self.thetas[index], event_dim=1))
        sites.sample_posterior(self.prefix, dist.Delta(self.psis[index], event_dim=2))

    training_model, training_guide = predictive_model, predictive_guide  # an optimiser trains it, and not SVI

    def _iterate(self) -> Tensor:
        return flatten([*super().random_tensors().values(), self.posterior.loc], self.posterior.loc).detach()

    def _statistics(self, backbone: nn.Module) -> dict[str, Tensor]:
        return {
            f"{name}.{moment}": backbone.get_submodule(name).get_buffer(moment)
            for name in self.norm_names
            for moment in ("running_mean", "running_var")
        }

    def _refreshed_statistics(self, backbone: nn.Module, batches: Iterable[Inputs]) -> Tensor:
        for name in self.norm_names:
            layer: Any = backbone.get_submodule(name)
            # A counter of its own, from 0, makes the running statistics the plain average over the batches.
            layer.momentum, layer.num_batches_tracked = None, torch.zeros_like(layer.num_batches_tracked)
            layer.train()
        for x in batches:
            inputs.call(backbone, self.as_inputs(x))
        return flatten(self._statistics(backbone).values(), self.posterior.loc)
