"""What method="auto" does for a regression."""

from typing import TYPE_CHECKING

from torch import Tensor

from ... import contexts, priors
from ...distributions import with_bias
from ...priors import Prior
from ...trajectory import Trajectory
from .base import Recipe

if TYPE_CHECKING:
    from ..trainer import Trainer

KL_WEIGHT = 0.3


def _priors(run: "Trainer") -> list[Prior]:
    """On a table, the trajectory prior acts at redrawn rows, where it teaches the backbone to be unsure.

    Other inputs have no such context, and a frozen backbone cannot learn from one: they get the paper's prior.
    """
    x = run.data.train.first_batch()[0]
    if run.frozen or not (isinstance(x, Tensor) and x.ndim == 2 and x.is_floating_point()):
        return [priors.TrajectoryPrior(run.trajectory)]
    return [priors.TrajectoryPrior(run.trajectory, contexts.Redrawn(), KL_WEIGHT, std_scale=unit_scale(run.trajectory))]


def unit_scale(trajectory: Trajectory) -> float:
    """The `std_scale` at which the prior's variance is about 1, that of the standardised targets."""
    means = with_bias(trajectory.means[trajectory.sightings > 0])
    return (means.square() @ trajectory.weight_variance.T).mean().rsqrt().item()


AUTO = Recipe("auto", _priors, switch=0.3, snapshots=5, on_features=True, early_stopping=True)
