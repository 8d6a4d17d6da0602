import copy
from typing import Any, cast

import pyro
import torch
from torch import Tensor

from ..distributions import Head
from ..priors import Prior, WeightPrior
from ..runtime.modes import evaluating, seeded
from . import sites


class WeightSpaceModel:
    """A `BNN`'s twin, whose only latent is the site `psi` (Q, H + 1)::

        p(Ψ) · Π_n p(y_n | Ψ h_n)^(N/B) · Π_priors Π_points p(f = Ψ z)^(λN/M)

    The backbone and the likelihood's noise stay as they are, and calibration does not apply. Contexts are drawn
    from a fixed seed, since NUTS needs the same density at every call. p(Ψ) is the `WeightPrior` if one is set,
    flat if only function-space priors are, and N(0, 1) with no prior at all. A prior's factor over all weights,
    such as `weight_precision`, acts on Ψ too. Every call runs the backbone.
    """

    def __init__(self, bnn: Any) -> None:
        self.bnn = bnn
        bnn.check_likelihood()
        self._acting_priors()
        self.likelihood = copy.deepcopy(bnn.likelihood).requires_grad_(False)

    def __call__(self, x: Any, y: Any = None) -> Tensor:
        bnn, loc = self.bnn, self.bnn.posterior.loc
        acting = self._acting_priors()
        in_function_space = {index: prior for index, prior in acting.items() if not isinstance(prior, WeightPrior)}
        weight_prior = bnn.weight_prior()
        is_flat = bool(acting) and len(in_function_space) == len(acting)
        # A power of a normal density is a narrower one. TraceMeanField_ELBO would ignore a scale on the model alone.
        tempered = WeightPrior(weight_prior.std / (weight_prior.site_scale(bnn.num_data) or 1.0) ** 0.5)
        psi = pyro.sample(bnn.prefix + "psi", tempered.weights(loc).mask(not is_flat))
        head = Head(sites.per_plate(psi))

        with seeded(0, loc.device):
            with torch.no_grad(), evaluating(bnn.backbone):
                batch, points = bnn.context_points(bnn.as_inputs(x), in_function_space)
            terms = {index: prior.term(head, points[index], bnn.num_data) for index, prior in in_function_space.items()}
        for index, term in terms.items():
            sites.declare(bnn.prefix, index, term, term.p, loc.device, obs=term.q.mean)
            log_factors = [acting[index].weight_factor([one]) for one in psi.reshape(-1, *loc.shape)]
            if log_factors[0] is not None:
                log_factor = torch.stack(cast(list[Tensor], log_factors)).reshape(psi.shape[:-2])
                pyro.factor(f"{bnn.prefix}weights_{index}", log_factor)
        return sites.observe(bnn.prefix, self.likelihood, head.mean(batch.features), y, bnn.num_data)

    def _acting_priors(self) -> dict[int, Prior]:
        acting = {index: prior for index, prior in enumerate(self.bnn.priors) if prior.kl_weight != 0}
        if any(prior.relative for prior in acting.values()):
            raise ValueError("A relative kl_weight changes at every step, so it defines no posterior: use a number.")
        return acting
