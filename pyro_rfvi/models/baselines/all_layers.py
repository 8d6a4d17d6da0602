from collections.abc import Iterator
from contextlib import nullcontext

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor, nn

from ...data import Inputs, check_positive, inputs
from ...distributions import Head
from ...guides import AllLayers, MeanField
from ...likelihoods import Likelihood
from ...runtime import evaluating
from ...runtime.private import NormBase
from .. import sites
from ..training_pass import training_features
from .sampled import SampledNetwork, unflatten

_NORMALISATIONS = (NormBase, nn.GroupNorm, nn.LayerNorm, nn.RMSNorm)


class AllLayersBNN(SampledNetwork):
    """Mean-field variational inference on the weights of all layers (Blundell et al., 2015)::

        -ELBO = N · mean NLL + KL(q(θ) q(Ψ) ‖ N(0, prior_std²))

    The KL is analytic under `TraceMeanField_ELBO`. Normalisation layers and frozen weights stay deterministic.
    The sites are `theta` (the backbone's weights as one vector), `psi` and `y`, and `f` under `Predictive`.
    For `set_priors`, `latent` or `function_draws`, use a `BNN`.

    :param draws: how many draws of the weights a prediction averages over.
    """

    recordable = True

    def __init__(
        self,
        backbone: nn.Module,
        num_features: int,
        likelihood: Likelihood,
        num_data: int,
        *,
        prior_std: float = 1.0,
        draws: int = 30,
        name: str | None = None,
    ) -> None:
        super().__init__(backbone, num_features, likelihood, MeanField)
        self._configure(num_data, name)
        check_positive(prior_std=prior_std, draws=draws)
        self.prior_std, self.num_draws = prior_std, draws
        norms = [layer for layer in backbone.modules() if isinstance(layer, _NORMALISATIONS)]
        fixed = {weight for layer in norms for weight in layer.parameters()}
        self.weight_names = [name for name, w in backbone.named_parameters() if w.requires_grad and w not in fixed]
        self.all_layers = AllLayers(len(self.own_theta())).to(self.posterior.loc)
        self.bayesian.fill_(True)

    def training_model(self, x: Inputs, y: Tensor | None = None) -> Tensor:
        """θ, Ψ ~ N(0, prior_std²), and y ~ likelihood(Ψ [backbone(x; θ), 1])."""
        x, (p_theta, p_psi) = self.as_inputs(x), self._priors()
        theta = pyro.sample(self.prefix + "theta", p_theta)
        psi = pyro.sample(self.prefix + "psi", p_psi)
        if theta.ndim > 1:
            raise ValueError("Each draw of the weights needs its own backbone pass: set vectorize_particles=False.")
        # Evaluating the loss is not training, and must leave BatchNorm's statistics alone.
        with nullcontext() if theta.requires_grad else evaluating(self.backbone):
            h = training_features(self, unflatten(theta, self.random_tensors()), x, inputs.count(x))
        f = Head(psi).mean(h)
        if f.requires_grad:
            f.register_hook(lambda _: self.calibration.expire())
        return sites.observe(self.prefix, self.likelihood, f, y, self.num_data)

    def training_guide(self, x: Inputs, y: Tensor | None = None) -> None:
        """q(θ) q(Ψ)."""
        pyro.sample(self.prefix + "theta", self.all_layers(self.own_theta()))
        self._register_parameters()
        pyro.sample(self.prefix + "psi", self.posterior().weights())

    def predictive_model(self, x: Inputs, y: Tensor | None = None) -> Tensor:
        p_theta, p_psi = self._priors()
        return self._predictive(pyro.sample(self.prefix + "theta", p_theta), p_psi, self.as_inputs(x), y)

    def predictive_guide(self, x: Inputs, y: Tensor | None = None) -> None:
        pyro.sample(self.prefix + "theta", self.all_layers(self.own_theta()))
        sites.sample_posterior(self.prefix, self.posterior().weights())

    def draws(self) -> Iterator[tuple[Tensor, Tensor]]:
        q, head = self.all_layers(self.own_theta()), self.posterior()
        mean, std = q.mean, q.stddev
        generator = torch.Generator(mean.device).manual_seed(0)
        for _ in range(self.num_draws):
            yield torch.normal(mean, std, generator=generator), head.draws(1, generator).loc[0]

    def _priors(self) -> tuple[dist.TorchDistribution, dist.TorchDistribution]:
        """p(θ) and p(Ψ)."""
        loc = self.posterior.loc
        normal = dist.Normal(loc.new_zeros(()), self.prior_std, validate_args=False)
        return normal.expand(self.all_layers.raw_scale.shape).to_event(1), normal.expand(loc.shape).to_event(2)
