import copy
from functools import partial
from typing import cast

import pyro
import torch
from pyro import poutine
from torch import Tensor

from ..data import Inputs
from ..distributions import Head
from ..priors import Prior, WeightPrior
from ..priors.weight import weight_prior_among
from ..runtime import evaluating, seeded
from . import sites
from .pyro_network import PyroNetwork
from .training_pass import points_of, training_features


class WeightSpaceModel:
    """A `BNN`'s model in weight space, whose only latent is the site `psi` (Q, H + 1)::

        p(Ψ) · Π_n p(y_n | Ψ h_n)^(N/B) · Π_priors Π_points p(f = Ψ z)^(λN/M)

    The backbone and the likelihood's noise stay as they are, and calibration does not apply. Contexts are drawn
    from a fixed seed, since NUTS needs the same density at every call. p(Ψ) is the `WeightPrior` if one is set,
    flat if only function-space priors are, and N(0, 1) with no prior at all. A prior's factor over all weights,
    such as `weight_precision`, acts on Ψ too. Every call runs the backbone.
    """

    def __init__(self, bnn: PyroNetwork) -> None:
        self.bnn = bnn
        self._acting_priors()
        self.likelihood = copy.deepcopy(bnn.likelihood).requires_grad_(False)

    def __call__(self, x: Inputs, y: Tensor | None = None) -> Tensor:
        bnn, loc = self.bnn, self.bnn.posterior.loc
        acting = self._acting_priors()
        in_function_space = {index: prior for index, prior in acting.items() if not prior.in_weight_space}
        weight_prior = weight_prior_among(bnn.priors)
        is_flat = bool(acting) and len(in_function_space) == len(acting)
        # A power of a normal density is a narrower one. TraceMeanField_ELBO would ignore a scale on the model alone.
        tempered = WeightPrior(weight_prior.std / (weight_prior.site_scale(bnn.num_data) or 1.0) ** 0.5)
        psi = pyro.sample(bnn.prefix + "psi", tempered.weights(loc).mask(not is_flat))
        head = Head(sites.per_plate(psi))

        with seeded(0, loc.device):
            with torch.no_grad(), evaluating(bnn.backbone):
                features = partial(training_features, bnn, None)
                batch, points = points_of(bnn.as_inputs(x), in_function_space, bnn.likelihood.num_functions, features)
            terms = {index: prior.term(head, points[index], bnn.num_data) for index, prior in in_function_space.items()}
        for index, term in terms.items():
            context = sites.plate(f"{bnn.prefix}context_{index}", term.size, loc.device)
            with poutine.scale(scale=term.scale), context, poutine.mask(mask=term.mask):
                pyro.sample(f"{bnn.prefix}f_context_{index}", term.p, obs=term.q.mean)
            log_factors = [acting[index].weight_factor([one]) for one in psi.reshape(-1, *loc.shape)]
            if log_factors[0] is not None:
                log_factor = torch.stack(cast(list[Tensor], log_factors)).reshape(psi.shape[:-2])
                pyro.factor(f"{bnn.prefix}weights_{index}", log_factor)
        return sites.observe(bnn.prefix, self.likelihood, head.mean(batch.features), y, bnn.num_data)

    def _acting_priors(self) -> dict[int, Prior]:
        acting = self.bnn.acting_priors()
        if any(prior.relative for prior in acting.values()):
            raise ValueError("A relative kl_weight changes at every step, so it defines no posterior: use a number.")
        return acting
