"""Phase I of R-FVI: statistics of the features and the last layer along the training trajectory."""

from dataclasses import asdict
from functools import reduce
from typing import Any, Protocol

import torch
from torch import Tensor

from ..data import Batches, Data
from ..guides import Point
from ..likelihoods import Likelihood
from ..likelihoods.grouping import Grouping
from .prototypes import Prototypes

_STATISTICS = ("sightings", "means", "variance", "weight_mean", "weight_variance")


class Network(Protocol):
    """What a trajectory reads from a `BNN`."""

    likelihood: Likelihood
    posterior: Point

    def batches(self, data: Data) -> Batches: ...

    def features(self, x: Data) -> Tensor: ...


class Trajectory:
    """Time averages over snapshots of a `BNN` (Eq. 7-9), from which `TrajectoryPrior` is built.

    The statistics are running moments in float64 on the CPU, so memory does not grow with the snapshots:
    `means` m (K, H), `variance` s (H,), and `weight_mean` μ and `weight_variance` σ², both (Q, H + 1).

    :param bins: how many groups a regression's targets are split into; the first snapshot fixes them.

    Example::

        trajectory = Trajectory(bnn)
        for epoch in range(40):
            ...
            if epoch in (31, 33, 35, 37, 39):
                trajectory.record(loader)
    """

    def __init__(self, bnn: Network, bins: int = 10) -> None:
        if bins < 1:
            raise ValueError(f"bins must be at least 1, got {bins}.")
        self.bnn, self.bins = bnn, bins
        self.num_snapshots = 0
        self.grouping: Grouping | None = None
        # These scalars broadcast to their full shapes at the first snapshot.
        zero = torch.zeros((), dtype=torch.float64, device="cpu")
        self.sightings = self.means = self.variance = self.weight_mean = self.weight_variance = zero

    @torch.no_grad()
    def record(self, data: Data) -> None:
        """Take a snapshot, by one eval-mode pass over `data`: the training set, or a sample that covers its classes."""
        batches = self.bnn.batches(data)
        grouping = self.grouping or self.bnn.likelihood.grouping(batches.targets, self.bins)
        counts, means, variance = self._feature_moments(batches, grouping)
        weight = self.bnn.posterior.loc[: self.bnn.likelihood.num_functions].cpu().double()
        if not (variance.isfinite().all() and weight.isfinite().all()):
            raise ValueError(
                "The features or weights are not finite: check the inputs for NaN, or lower the learning rate."
            )

        self.grouping = grouping
        self.num_snapshots += 1
        share, seen = 1 / self.num_snapshots, (counts > 0).double()
        self.sightings = self.sightings + seen
        self.means = self.means + (means - self.means) * (seen / self.sightings.clamp_min(1)).unsqueeze(1)
        self.variance = self.variance + share * (variance - self.variance)
        deviation = weight - self.weight_mean
        self.weight_mean = torch.add(self.weight_mean, deviation, alpha=share)
        self.weight_variance = deviation.square_().mul_(share).add_(self.weight_variance).mul_(1 - share)

    def prototypes(self, temperature: float | None = None) -> Prototypes:
        """A frozen copy of the feature statistics, without absent groups, on the network's device."""
        if self.grouping is None:
            raise ValueError("The trajectory has no snapshots: call trajectory.record(loader) during training.")
        are_classes = self.grouping.centres is None
        prototypes = Prototypes(self.means[self.sightings > 0], self.variance, are_classes, temperature)
        return prototypes.to(self.bnn.posterior.loc)

    def state_dict(self) -> dict[str, Any]:
        """All that the snapshots gave, as tensors and numbers that `torch.load(weights_only=True)` reads."""
        statistics = {name: getattr(self, name) for name in _STATISTICS}
        grouping = self.grouping and asdict(self.grouping)
        return {"bins": self.bins, "num_snapshots": self.num_snapshots, "grouping": grouping, **statistics}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.bins, self.num_snapshots = state["bins"], state["num_snapshots"]
        self.grouping = state["grouping"] and Grouping(**state["grouping"])
        for name in _STATISTICS:
            setattr(self, name, state[name].cpu())

    def _feature_moments(self, batches: Batches, grouping: Grouping) -> tuple[Tensor, Tensor, Tensor]:
        """Eq. 7: the counts (K,), the means (K, H) and the variance within groups (H,)."""
        counts = self.variance.new_zeros(grouping.size)
        sums = self.variance.new_zeros(grouping.size, self.bnn.posterior.loc.shape[1] - 1)
        squares, origin = sums.new_zeros(sums.shape[1]), None
        for x, y in batches:
            self.bnn.likelihood.check(y)
            h, groups = self.bnn.features(x).cpu().double(), grouping(y)
            origin = batches.gather(h.mean(0))[0] if origin is None else origin  # keeps the squares from cancelling
            h = h - origin
            counts += groups.bincount(minlength=grouping.size)
            sums.index_add_(0, groups, h)
            squares += h.square().sum(0)
        counts, sums, squares = (reduce(torch.add, batches.gather(total)) for total in (counts, sums, squares))
        means = sums / counts.clamp_min(1).unsqueeze(1)
        variance = (squares - sums.mul_(means).sum(0)).clamp_min(0) / counts.sum()
        assert origin is not None
        # A feature that is dead in one group must have a mean of exactly 0, or rounding would steer the attack.
        return counts, means.add_(origin).masked_fill_(means.abs() < 1e-10 * origin.abs(), 0), variance
