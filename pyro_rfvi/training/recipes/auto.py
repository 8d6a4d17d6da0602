"""What method="auto" does for classes and labels."""

from typing import TYPE_CHECKING

from torch import Tensor

from ... import contexts, priors
from ...contexts.corruptions import IMAGE_CORRUPTIONS
from ...likelihoods import Categorical
from ...priors import Prior
from .base import Recipe
from .screening import destructive

if TYPE_CHECKING:
    from ..trainer import Trainer


def on_the_trajectory(run: "Trainer") -> list[Prior]:
    """The paper's prior at adversarial features, with a mean that cannot blur classes that overlap."""
    return [priors.TrajectoryPrior(run.trajectory, kl_weight=0.1, relative=True, mean="features")]


def on_corruptions(run: "Trainer") -> list[Prior]:
    """A prior of "no class" at corrupted images, if the backbone can learn it and any corruption is safe."""
    x = run.bnn.as_inputs(run.data.train.first_batch()[0])
    is_image = isinstance(x, Tensor) and x.ndim == 4 and x.is_floating_point()
    if run.frozen or not is_image or not isinstance(run.bnn.likelihood, Categorical):
        return []
    corruptions = destructive(IMAGE_CORRUPTIONS, run.bnn, run.data.sample)
    if not corruptions:
        return []
    context = contexts.Corrupted(corruptions, size=max(run.settings.batch_size // 16, 2))
    return [priors.IsotropicPrior(context, kl_weight=0.004, std=1.0)]


def _priors(run: "Trainer") -> list[Prior]:
    return on_the_trajectory(run) + on_corruptions(run)


AUTO = Recipe("auto", _priors, switch=0.6, snapshots=5, on_features=True, discriminant=True, early_stopping=True)
