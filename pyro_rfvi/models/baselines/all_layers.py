from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any, NoReturn

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor, nn

from ...data.limits import check_positive
from ...distributions import Head
from ...guides import AllLayers
from ...likelihoods import Likelihood
from ...priors import Prior, WeightPrior
from ...runtime.modes import evaluating
from ...runtime.private import NormBase
from .. import sites
from ..bnn import BNN
from .sampled import SampledNetwork, flatten, unflatten

_NORMALISATIONS = (NormBase, nn.GroupNorm, nn.LayerNorm, nn.RMSNorm)


class AllLayersBNN(SampledNetwork, BNN):
    """Mean-field variational inference on the weights of all layers (Blundell et al., 2015)::

        -ELBO = N · mean NLL + KL(q(θ) q(Ψ) ‖ N(0, prior_std²))

    The KL is analytic under `TraceMeanField_ELBO`. Normalisation layers and frozen weights stay deterministic.
    The sites are `theta` (the backbone's weights as one vector), `psi` and `y`, and `f` under `Predictive`.

    :param draws: how many draws of the weights a prediction averages over.
    """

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
        super().__init__(backbone, num_features, likelihood, num_data, name=name)
        check_positive(prior_std=prior_std, draws=draws)
        self.prior_std, self.num_draws = prior_std, draws
        norms = [layer for layer in backbone.modules() if isinstance(layer, _NORMALISATIONS)]
        fixed = {weight for layer in norms for weight in layer.parameters()}
        self.weight_names = [name for name, w in backbone.named_parameters() if w.requires_grad and w not in fixed]
        self.all_layers = AllLayers(len(self._mean())).to(self.posterior.loc)
        self.bayesian.fill_(True)

    def set_priors(self, *priors: Prior) -> NoReturn:
        raise TypeError("An AllLayersBNN's prior is N(0, prior_std²) on every weight: use a BNN for other priors.")

    def latent(self, x: Any) -> NoReturn:
        raise TypeError("An AllLayersBNN cannot be part of another model: use a BNN.")

    def calibrated_head(self) -> NoReturn:
        raise TypeError("Draws of Ψ alone would miss an AllLayersBNN's other layers: use Predictive, or predict.")

    def weight_prior(self) -> WeightPrior:
        return WeightPrior(self.prior_std)

    def random_tensors(self) -> dict[str, Tensor]:
        return {name: self.backbone.get_parameter(name) for name in self.weight_names}

    def draws(self) -> Iterator[tuple[Tensor, Tensor]]:
        q, head = self.all_layers(self._mean()), self.posterior()
        mean, std = q.mean, q.stddev
        generator = torch.Generator(mean.device).manual_seed(0)
        for _ in range(self.num_draws):
            yield torch.normal(mean, std, generator=generator), head.draws(1, generator).loc[0]

    def _mean(self) -> Tensor:
        return flatten(self.random_tensors().values(), self.posterior.loc)

    def _model(self, x: Any, y: Any = None) -> Tensor:
        x, loc = self.as_inputs(x), self.posterior.loc
        prior = dist.Normal(loc.new_zeros(()), self.prior_std, validate_args=False)
        theta = pyro.sample(self.prefix + "theta", prior.expand(self.all_layers.raw_scale.shape).to_event(1))
        p_psi = self.weight_prior().weights(loc)
        if sites.predicting():
            return self._predictive(theta, p_psi, x, y)
        psi = pyro.sample(self.prefix + "psi", p_psi)
        if theta.ndim > 1:
            raise ValueError("Each draw of the weights needs its own backbone pass: set vectorize_particles=False.")
        # Evaluating the loss is not training, and must leave BatchNorm's statistics alone.
        with nullcontext() if theta.requires_grad else evaluating(self.backbone):
            batch, _ = self.context_points(x, {}, unflatten(theta, self.random_tensors()))
        f = Head(psi).mean(batch.features)
        if f.requires_grad:
            f.register_hook(lambda _: self.calibration.expire())
        return sites.observe(self.prefix, self.likelihood, f, y, self.num_data)

    def _guide(self, x: Any, y: Any = None) -> None:
        pyro.sample(self.prefix + "theta", self.all_layers(self._mean()))
        if sites.predicting():
            sites.send_weights(self.prefix, self.posterior().weights())
            return
        self._register_parameters()
        pyro.sample(self.prefix + "psi", self.posterior().weights())
