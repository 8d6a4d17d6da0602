from typing import Literal

import pyro.distributions as dist
from torch import Tensor, nn

from ..contexts import Adversarial, Batch, Context, InputContext, Points
from ..data import check_positive
from ..distributions import Head, with_bias
from ..trajectory import Trajectory, TrajectoryNormal
from .base import KLWeight, Prior


class TrajectoryPrior(Prior):
    """R-FVI's prior: what the last layer said along its own trajectory, less surely between classes (Eq. 6).

    Its mean is computed from the features, so a backbone that was pulled towards it would chase its own output, and
    collapse. The mean therefore trains the last layer alone. At new inputs, the variance trains the backbone too.

    It copies the trajectory's statistics, and later snapshots do not change it. The defaults are the paper's,
    which differ by task:

    ============  ================  ================
    parameter     classes           regression
    ============  ================  ================
    `context`     Adversarial(0.1)  Adversarial(0.5)
    `kl_weight`   0.001             0.1
    `std_scale`   10                100
    `mean`        "smoothed"        "features"
    ============  ================  ================

    :param std_scale: the paper's "variance scale". It multiplies the weights' standard deviation σ.
    :param top_k: at each point, act only on the k outputs with the largest prior mean.
    :param mean: "smoothed" is the paper's μ·ĥ. "features" is μ·z, which agrees with the network at its own data.
        It is the default on `Batch` too, since the paper's form is a staircase over bins or overlapping classes.
    :param temperature: multiplies the distances in Eq. 10; by default 1/(2H).

    See `Prior` for `relative` and `subsets`; the paper's experiments use `subsets=(4, 32)`.
    """

    recordable = stackable = True

    def __init__(
        self,
        trajectory: Trajectory,
        context: Context | None = None,
        kl_weight: KLWeight | None = None,
        *,
        std_scale: float | None = None,
        top_k: int | None = None,
        mean: Literal["smoothed", "features"] | None = None,
        temperature: float | None = None,
        relative: bool = False,
        subsets: tuple[int, int] | None = None,
    ) -> None:
        if not isinstance(trajectory, Trajectory):
            raise TypeError(f"Expected a Trajectory(bnn) with its snapshots, got a {type(trajectory).__name__}.")
        if trajectory.num_snapshots < 2:
            raise ValueError(
                f"TrajectoryPrior needs at least 2 snapshots, got {trajectory.num_snapshots}: "
                "call trajectory.record(loader) at several points of training."
            )
        if not trajectory.weight_variance.any():
            raise ValueError(
                "The last layer is the same in every snapshot, so the prior has no variance: train between them."
            )
        if top_k is not None and top_k < 1:
            raise ValueError(f"top_k must be at least 1, got {top_k}.")
        if mean not in (None, "smoothed", "features"):
            raise ValueError(f'mean must be "smoothed" or "features", got {mean!r}.')
        prototypes = trajectory.prototypes(temperature)
        radius, weight, scale, form = (
            (0.1, 1e-3, 10, "smoothed") if prototypes.are_classes else (0.5, 0.1, 100, "features")
        )
        std_scale = scale if std_scale is None else std_scale
        check_positive(std_scale=std_scale)
        context, kl_weight = context or Adversarial(radius), weight if kl_weight is None else kl_weight
        super().__init__(context, kl_weight, relative=relative, subsets=subsets, prototypes=prototypes)

        self.prototypes, self.top_k = prototypes, top_k
        self.mean = mean or ("features" if isinstance(self.context, Batch) else form)
        variance = trajectory.weight_variance * std_scale**2
        # The bias's feature is always 1, so this keeps every output's variance above 0 at every point.
        variance[:, -1].clamp_(min=1e-6 * variance.mean().item())
        self.means = nn.Buffer(with_bias(prototypes.means))
        self.weight_mean = nn.Buffer(trajectory.weight_mean.to(self.means, copy=True))
        self.weight_variance = nn.Buffer(variance.to(self.means))

    def distribution(self, points: Points) -> TrajectoryNormal:
        return self._at(points.features.detach(), None)

    def pair(self, head: Head, points: Points) -> tuple[dist.TorchDistribution, dist.TorchDistribution]:
        z = points.features.detach()
        p = self._at(z, self.top_k)
        variance_at = points.features if isinstance(self.context, InputContext) else z
        return head.at(z, outputs=p.outputs, variance_at=variance_at), p

    def check(self, head: Head) -> None:
        if head.loc.shape != self.weight_mean.shape:
            raise ValueError(
                f"The trajectory is of a last layer of shape {tuple(self.weight_mean.shape)}, and this network's is "
                f"{tuple(head.loc.shape)}: record the trajectory of this network."
            )
        super().check(head)

    def _at(self, z: Tensor, top_k: int | None) -> TrajectoryNormal:
        mean_features = with_bias(z) if self.mean == "features" else None
        w = self.prototypes.responsibilities(z)
        return TrajectoryNormal(w, self.means, self.weight_mean, self.weight_variance, mean_features, top_k)
