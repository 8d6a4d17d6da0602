from dataclasses import dataclass, replace

import pyro.distributions as dist
import torch
from torch import Tensor, nn

from ..runtime import in_float64
from .normal import CorrelatedNormal, diagonal_normal, joint_normal


def with_bias(h: Tensor) -> Tensor:
    """Append the constant feature whose weight is the bias: (..., H) to (..., H + 1)."""
    return torch.constant_pad_nd(h, (0, 1), 1.0)


@dataclass(frozen=True)
class Head:
    """The random weights Ψ of f = Ψ [h, 1], whose row q is N(loc_q, L diag(scale²_q) Lᵀ).

    :param loc: shape (Q, H + 1).
    :param scale: shape (Q, H + 1), or None for a point mass.
    :param mixing: the unit lower-triangular L, (H + 1, H + 1), or None for independent weights.
    """

    loc: Tensor
    scale: Tensor | None = None
    mixing: Tensor | None = None

    @classmethod
    def of_linear(cls, linear: nn.Linear) -> "Head":
        """A point mass at a copy of the layer's weights."""
        bias = linear.weight.new_zeros(linear.out_features) if linear.bias is None else linear.bias
        return cls(torch.cat([linear.weight, bias.unsqueeze(1)], dim=1).detach())

    def first(self, num_outputs: int) -> "Head":
        """The head of the first `num_outputs` outputs."""
        if num_outputs == self.loc.shape[-2]:
            return self
        scale = None if self.scale is None else self.scale[..., :num_outputs, :]
        return Head(self.loc[..., :num_outputs, :], scale, self.mixing)

    def widened(self, factor: Tensor | float) -> "Head":
        return self if self.scale is None else replace(self, scale=self.scale * factor)

    def weights(self) -> dist.TorchDistribution:
        """The distribution of Ψ, with event (Q, H + 1)."""
        if self.scale is None:
            return dist.Delta(self.loc, event_dim=2, validate_args=False)
        if self.mixing is None:
            return dist.Normal(self.loc, self.scale, validate_args=False).to_event(2)
        return CorrelatedNormal(self.loc, self.scale, self.mixing)

    def draws(self, number: int, generator: torch.Generator) -> "Head":
        """Point masses at `number` draws of Ψ, as one head whose `loc` is (number, Q, H + 1)."""
        if self.scale is None:
            return Head(self.loc.expand(number, -1, -1))
        offsets = self.loc.new_empty(number, *self.loc.shape).normal_(generator=generator).mul_(self.scale)
        return Head(self.loc + (offsets if self.mixing is None else offsets @ self.mixing.T))

    def mean(self, h: Tensor) -> Tensor:
        """E[f], from (M, H) to (M, Q)."""
        return with_bias(h) @ self.loc.mT

    def variance(self, h: Tensor) -> Tensor:
        """Var[f] (Eq. 12), from (M, H) to (M, Q)."""
        if self.scale is None:
            return h.new_zeros(()).expand(*self.loc.shape[:-2], h.shape[-2], self.loc.shape[-2])
        return self._unmixed(h).square() @ self.scale.square().mT

    def at(
        self, h: Tensor, *, outputs: Tensor | None = None, variance_at: Tensor | None = None
    ) -> dist.TorchDistribution:
        """The distribution of f at each point alone: batch (M,) and event (Q,).

        :param outputs: (M, k) indices of the outputs to keep at each point.
        :param variance_at: features that take h's place in the variance, such as `h.detach()`.
        """

        def keep(values: Tensor) -> Tensor:
            return values if outputs is None else values.gather(-1, outputs.expand(*values.shape[:-1], -1))

        mean = keep(self.mean(h))
        if self.scale is None:
            return dist.Delta(mean, event_dim=1, validate_args=False)
        return diagonal_normal(mean, keep(self.variance(h if variance_at is None else variance_at)))

    def jointly_at(self, h: Tensor, jitter: float, dtype: torch.dtype = torch.float64) -> dist.TorchDistribution:
        """The distribution of each output across the points: batch (Q,) and event (M,)."""
        mean = self.mean(h).mT.to(dtype)
        if self.scale is None:
            return dist.Delta(mean, event_dim=1, validate_args=False)
        basis, variance = in_float64(self._unmixed(h)), in_float64(self.scale).square()
        if len(basis) < len(variance):  # the smaller intermediate: M x M x H for many outputs, or else Q x M x H
            covariance = (variance @ (basis.unsqueeze(1) * basis).flatten(0, 1).T).unflatten(1, (len(h), len(h)))
        else:
            covariance = (basis * variance.unsqueeze(1)) @ basis.T
        return joint_normal(mean, covariance, jitter)

    def _unmixed(self, h: Tensor) -> Tensor:
        """Features in the basis where the weights are independent."""
        return with_bias(h) if self.mixing is None else with_bias(h) @ self.mixing
