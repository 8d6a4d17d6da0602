"""What method="auto" does: `CLASSES` for classes and labels, and `VALUES` for a regression."""

from dataclasses import replace

from torch import Tensor

from ... import contexts, priors
from ...contexts.corruptions import IMAGE_CORRUPTIONS
from ...distributions import with_bias
from ...priors import Prior
from .base import Recipe, Run
from .screening import destructive

REDRAWN_KL_WEIGHT = 0.3


def on_the_trajectory(run: Run) -> list[Prior]:
    """The paper's prior at adversarial features, with a mean that cannot blur classes that overlap."""
    return [priors.TrajectoryPrior(run.trajectory, kl_weight=0.1, relative=True, mean="features")]


def on_corruptions(run: Run) -> list[Prior]:
    """A prior of "no class" at corrupted images, if the backbone can learn it and any corruption is safe."""
    if run.frozen or not _has_real_inputs(run, ndim=4) or not run.bnn.likelihood.is_multiclass:
        return []
    corruptions = destructive(IMAGE_CORRUPTIONS, run.bnn, run.data.sample)
    if not corruptions:
        return []
    context = contexts.Corrupted(corruptions, size=max(run.settings.batch_size // 16, 2))
    return [priors.IsotropicPrior(context, kl_weight=0.004, std=1.0)]


def _for_classes(run: Run) -> list[Prior]:
    return on_the_trajectory(run) + on_corruptions(run)


def _for_values(run: Run) -> list[Prior]:
    """On a table, the trajectory prior acts at redrawn rows, where it teaches the backbone to be unsure.

    Its variance is scaled to about 1, that of the standardised targets. Other inputs have no such context, and a
    frozen backbone cannot learn from one: they get the paper's prior.
    """
    trajectory = run.trajectory
    if run.frozen or not _has_real_inputs(run, ndim=2):
        return [priors.TrajectoryPrior(trajectory)]
    means = with_bias(trajectory.means[trajectory.sightings > 0])
    std_scale = (means.square() @ trajectory.weight_variance.T).mean().rsqrt().item()
    return [priors.TrajectoryPrior(trajectory, contexts.Redrawn(), REDRAWN_KL_WEIGHT, std_scale=std_scale)]


def _has_real_inputs(run: Run, ndim: int) -> bool:
    x = run.data.train.first_batch()[0]
    return isinstance(x, Tensor) and x.ndim == ndim and x.is_floating_point()


VALUES = Recipe("auto", _for_values, switch=0.3, snapshots=5, on_features=True, early_stopping=True, stackable=True)
CLASSES = replace(VALUES, priors=_for_classes, switch=0.6, discriminant=True)
