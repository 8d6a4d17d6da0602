"""The papers' methods, each as a choice of posterior, priors and the time when the priors begin."""

import torch

from ... import contexts, guides, priors
from ...contexts.corruptions import fseb
from ...data import inputs
from ...priors import Prior
from .base import Recipe, Run


def _rfvi(run: Run) -> list[Prior]:
    if run.bnn.likelihood.is_discrete:
        top_k = 3 if run.bnn.likelihood.num_functions <= 10 else 10
        return [priors.TrajectoryPrior(run.trajectory, kl_weight=0.1, relative=True, top_k=top_k, subsets=(4, 32))]
    return [priors.TrajectoryPrior(run.trajectory)]


def _gp(run: Run) -> list[Prior]:
    batches, y = zip(*run.data.sample.data, strict=True)
    if not (isinstance(first := batches[0], torch.Tensor) and first.is_floating_point()):
        raise ValueError(
            f'"tfvi-gp" has a kernel on one tensor of real inputs, got {inputs.describe(first)}: for tokens use "rfvi".'
        )
    return [priors.GPPrior.fit(inputs.concatenate(batches), run.bnn.likelihood.ideal_outputs(torch.cat(y)))]


def _empirical_bayes(run: Run) -> list[Prior]:
    is_image = any(tensor.ndim == 4 for tensor in inputs.tensors(run.data.train.first_batch()[0]))
    context = contexts.Corrupted([fseb] if is_image else None, size=run.settings.batch_size, with_batch=True)
    return [priors.EmpiricalBayesPrior(run.bnn, context, weight_precision=10.0)]


RECIPES = {
    recipe.name: recipe
    for recipe in (
        Recipe("map", posterior=guides.Point, on_features=True),
        Recipe("rfvi", _rfvi, switch=0.8, snapshots=5, on_features=True, stackable=True),
        Recipe("tfvi-isotropic", lambda run: [priors.IsotropicPrior()]),
        Recipe("tfvi-linearized", lambda run: [priors.LinearizedPrior(run.bnn)]),
        Recipe("tfvi-gp", _gp),
        Recipe("fseb", _empirical_bayes, posterior=guides.Point, weight_decay=False),
        Recipe("fseb-vi", _empirical_bayes, posterior=guides.Point, weight_decay=False, weight_noise=1e-3),
        Recipe("wvi-last-layer", lambda run: [priors.WeightPrior()], on_features=True),
    )
}
