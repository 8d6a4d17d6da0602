import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from ... import guides
from ...models import BNN
from ...priors import Prior
from ...trajectory import Trajectory
from ..settings import Settings
from ..splits import Splits


class Run(Protocol):
    """What a recipe builds its priors from."""

    bnn: BNN
    trajectory: Trajectory
    data: Splits
    settings: Settings
    frozen: bool  # whether only the last layer trains


@dataclass(frozen=True)
class Recipe:
    """A method for `fit`. Pass one of your own as `method=`::

        Recipe("mine", lambda run: [priors.TrajectoryPrior(run.trajectory, top_k=3)], switch=0.8, snapshots=5)

    :param priors: builds the priors from the `Run`, which has `bnn`, `trajectory` and `data`.
    :param switch: the share of the steps that pass before it is called.
    :param snapshots: how many the trajectory takes, each 2% of the run apart, up to the switch.
    :param weight_decay: whether the optimiser's weight decay is on by default.
    :param on_features: whether a frozen backbone's priors ignore the inputs, so that its features can be cached.
    :param discriminant: whether calibration may add a linear discriminant to a classifier's logits.
    :param early_stopping: whether the run returns the state that was best on the validation data, and, without
        `epochs=`, goes on for as long as those gain.
    :param stackable: whether its priors and their contexts all declare `stackable`, so that `fit_ensemble` may
        train plain MLPs as one batched network.
    """

    name: str
    priors: Callable[[Run], Sequence[Prior]] | None = None
    switch: float = 0.0
    snapshots: int = 0
    posterior: type[guides.Point] = guides.MeanField
    weight_noise: float = 0.0
    weight_decay: bool = True
    on_features: bool = False
    discriminant: bool = False
    early_stopping: bool = False
    stackable: bool = False

    def __post_init__(self) -> None:
        if not 0 <= self.switch < 1:
            raise ValueError(f"switch must be at least 0 and below 1, got {self.switch}.")

    def schedule(self, epochs: int, steps_per_epoch: int) -> tuple[int, range]:
        """The number of steps in phase I, and the steps after which a snapshot is taken.

        Phase I is whole epochs, unless the run is very short. Two snapshots take two steps.
        """
        planned, unit = epochs * steps_per_epoch, steps_per_epoch if epochs >= 5 else 1
        switch = max(min(unit * round(self.switch * planned / unit), planned - unit), 2 if self.snapshots else 0)
        spacing = max(min(planned // 50, switch - 1), 1)
        return switch, range(switch, 0, -spacing)[: self.snapshots]

    def describe(self, bnn: BNN) -> dict[str, Any]:
        """What it resolved to in training `bnn`, as a saved file gives it back: with lists for tuples."""
        return {
            "method": self.name,
            "switch": self.switch,
            "snapshots": self.snapshots,
            "posterior": type(bnn.posterior).__name__,
            "discriminant": self.discriminant,
            "novelty": type(bnn.calibration.novelty).__name__,
            "priors": json.loads(json.dumps([prior.describe() for prior in bnn.priors])),
        }
