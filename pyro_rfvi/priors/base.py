import math
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Any, Literal, NamedTuple, TypeAlias, cast

import pyro.distributions as dist
import torch
from torch import Tensor, nn
from torch.distributions import kl_divergence

from ..contexts import Batch, Context, Points
from ..distributions import Head
from ..runtime import distributed, settings_of
from ..runtime.fitted import decode, encode
from ..runtime.parts import apply_settings
from ..trajectory import Prototypes

KLWeight: TypeAlias = float | Literal["elbo"]


class Term(NamedTuple):
    """One prior's part of the ELBO, -scale · Σ KL(q ‖ p), as the site that the guide and the model declare.

    `mask` picks the points that count.
    """

    q: dist.TorchDistribution
    p: dist.TorchDistribution
    scale: Tensor | float
    mask: torch.BoolTensor | bool = True

    @property
    def size(self) -> int:
        """The size of the site's plate: M for a pointwise prior, and Q for a joint one."""
        return self.p.batch_shape[-1]


class Prior(nn.Module, ABC):
    """A prior over the network's outputs. Subclass it and write `distribution`::

        class Cautious(priors.Prior):
            def distribution(self, points):
                zeros = points.features.new_zeros(len(points), points.num_outputs)
                return dist.Normal(zeros, 3.0).to_event(1)

        bnn.set_priors(Cautious(context=contexts.Corrupted(), kl_weight=0.01))

    Set `needs_inputs = True` on a class that reads `points.inputs`. A prior's own parameters are not trained.

    :param context: where the prior acts; by default on the training batch.
    :param kl_weight: λ in -ELBO = N · [mean NLL + λ · mean KL], with the KL summed over outputs and averaged
        over context points. "elbo" counts the summed KL once per data set, and 0 turns the term off.
    :param relative: rescale the KL term at each step to be λ times the size of the likelihood term.
    :param subsets: (number, size): of that many random subsets of the points, count only the one with the
        largest KL, which stands in for the supremum in Eq. 2. For pointwise priors.
    """

    needs_inputs = False
    in_weight_space = False
    """Whether its `term` is over Ψ itself rather than f, as `WeightPrior`'s is."""
    jitter = 1e-4
    """What a joint prior adds to the diagonal of the posterior's covariance, and built-in ones to their own."""

    def __init__(
        self,
        context: Context | None = None,
        kl_weight: KLWeight = 0.01,
        *,
        relative: bool = False,
        subsets: tuple[int, int] | None = None,
        prototypes: Prototypes | None = None,
    ) -> None:
        super().__init__()
        context = Batch() if context is None else context
        if not isinstance(context, Context):
            raise TypeError(f"context must be an instance such as contexts.Corrupted(), got {context!r}.")
        if self.needs_inputs and not context.has_inputs:
            raise ValueError(
                f"{type(self).__name__} needs inputs, and {type(context).__name__} gives only features: "
                "use Corrupted, External, Box or Batch."
            )
        if kl_weight is None or not (kl_weight == "elbo" if isinstance(kl_weight, str) else 0 <= kl_weight < math.inf):
            raise ValueError(f'kl_weight must be a number from 0 up or "elbo", got {kl_weight!r}.')
        if relative and kl_weight == "elbo":
            raise ValueError('A relative kl_weight must be a number, such as 0.1, not "elbo".')
        if subsets is not None and (not isinstance(subsets, tuple | list) or len(subsets) != 2 or min(subsets) < 1):
            raise ValueError(f"subsets must be (number, size), both at least 1, got {subsets}.")
        self.context = context.guided_by(prototypes)
        self.kl_weight, self.relative, self.subsets = kl_weight, relative, subsets
        self._checked_pairs: set[tuple[type, type]] = set()

    @abstractmethod
    def distribution(self, points: Points) -> dist.TorchDistribution:
        """p(f) at M points: pointwise, with batch (M,) and event (Q,), or joint, with batch (Q,) and event (M,)."""

    def is_joint(self, p: dist.TorchDistribution, points: Points) -> bool:
        """Whether p, this prior's distribution at `points`, is joint across them rather than pointwise."""
        if not isinstance(p, dist.Distribution):
            raise TypeError(
                f"{type(self).__name__}.distribution must return one of pyro.distributions, got a {type(p)}."
            )
        size, width = len(points), points.num_outputs
        shape = (tuple(p.batch_shape), tuple(p.event_shape))
        if shape not in (((size,), (width,)), ((width,), (size,))):
            raise ValueError(
                f"{type(self).__name__}.distribution gave batch {shape[0]} and event {shape[1]}. For {size} points and "
                f"{width} outputs it needs batch ({size},) and event ({width},), as from Normal(...).to_event(1), "
                "or the reverse for a joint prior."
            )
        if size != width:
            return p.event_shape == (size,)
        if size == 1:
            return isinstance(p, torch.distributions.MultivariateNormal)
        return self.distribution(points[1:]).event_shape != (width,)  # one point fewer tells the two apart

    def pair(self, head: Head, points: Points) -> tuple[dist.TorchDistribution, dist.TorchDistribution]:
        """The posterior q(f) and the prior p(f) at the points, laid out alike."""
        p = self.distribution(points)
        if not self.is_joint(p, points):
            return head.at(points.features), p
        if self.subsets is not None:
            raise ValueError(f"{type(self).__name__} is joint across points, so it cannot use subsets.")
        return head.jointly_at(points.features, self.jitter, getattr(p, "loc", points.features).dtype), p

    def term(self, head: Head, points: Points, num_data: int, misfit: Callable[[], Tensor] | None = None) -> Term:
        """This prior's term for one step. `misfit` gives the batch's mean NLL, for a relative weight."""
        q, p = self.pair(head.first(points.num_outputs), points)
        self._warn_if_sampled(q, p)
        size = len(points)
        mask: torch.BoolTensor | bool = True
        if self.subsets is not None or self.relative:
            kl = _divergence(q, p)
        if self.subsets is not None and self.subsets[1] < size:
            number, size = self.subsets
            candidates = torch.rand(number, len(points), device=kl.device).topk(size).indices
            worst = candidates[kl[..., candidates].sum(-1).argmax(-1, keepdim=True)].squeeze(-2)
            mask = cast(torch.BoolTensor, torch.zeros_like(kl, dtype=torch.bool).scatter_(-1, worst, True))
            kl = kl.gather(-1, worst)
        if self.kl_weight == "elbo":
            return Term(q, p, 1.0, mask)
        scale: Tensor | float = self.kl_weight * num_data / size
        if self.relative and misfit is not None:
            nll, kl = (distributed.in_step(total, "sum") for total in (size * misfit(), kl.sum(-1, keepdim=True)))
            scale = scale * (nll.abs().clamp_min(1e-12) / kl.abs().clamp_min(1e-6))
        return Term(q, p, scale, mask)

    def weight_factor(self, weights: Iterable[Tensor]) -> Tensor | None:
        """A log density over all the trainable weights that counts once per data set, if the prior has one."""
        return None

    def check(self, head: Head) -> None:
        """Raise if this prior cannot act on `head`."""
        self.context.check(head.loc.shape[-1] - 1)

    def describe(self) -> dict[str, Any]:
        """Its type, its context's type and settings, and its own settings, as JSON can hold them."""
        context = {"type": type(self.context).__name__, **settings_of(self.context)}
        return {"type": type(self).__name__, "context": context, **settings_of(self)}

    def get_extra_state(self) -> Tensor:
        """Put `kl_weight` and the other settings in the `state_dict`, the context's too."""
        return encode({"": settings_of(self), "context": settings_of(self.context)})

    def set_extra_state(self, state: Tensor) -> None:
        for path, settings in decode(state).items():
            apply_settings(self.get_submodule(path), settings)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        state_dict.setdefault(prefix + "_extra_state", encode({}))  # version 0.1.0 saved no settings
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def _warn_if_sampled(self, q: dist.TorchDistribution, p: dist.TorchDistribution) -> None:
        if (type(q), type(p)) in self._checked_pairs:
            return
        self._checked_pairs.add((type(q), type(p)))
        try:
            with torch.no_grad():
                kl_divergence(q, p.expand(p.batch_shape))  # a plate expands p, which can hide its type
        except NotImplementedError:
            warnings.warn(
                f"{type(self).__name__}'s distribution has no analytic KL from the posterior, so the KL is sampled, "
                "with noisier gradients. It needs torch.distributions.register_kl and an `expand` of its own.",
                stacklevel=2,
            )


@torch.no_grad()
def _divergence(q: dist.TorchDistribution, p: dist.TorchDistribution) -> Tensor:
    """The KL for each element of p's batch, or an estimate of it. It only chooses weights, and trains nothing."""
    try:
        return kl_divergence(q, p)
    except NotImplementedError:
        f = q.sample()
        return q.log_prob(f) - p.log_prob(f)
