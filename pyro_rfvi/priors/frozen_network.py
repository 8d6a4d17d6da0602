"""The frozen network on which `LinearizedPrior` and `EmpiricalBayesPrior` rest."""

import copy
from typing import Any, Self

import torch
from torch import Tensor, nn

from ..data import inputs
from ..data.inputs import Inputs
from ..distributions import Head, with_bias
from ..guides import Point
from ..networks import cut_head
from ..runtime.precision import in_float64, moved_to
from ..runtime.private import BatchNorm


class Reference(nn.Module):
    """A frozen copy of a `BNN`'s mean network, or of a plain network that ends in a Linear layer.

    :param batch_statistics: whether BatchNorm uses the points' own statistics. An untrained network has no others.
    """

    weight: Tensor | None

    def __init__(self, network: Any, batch_statistics: bool) -> None:
        super().__init__()
        if not isinstance(network, nn.Module):
            raise TypeError(f"The reference must be a BNN or a torch.nn.Module, got {type(network).__name__}.")
        is_bnn = isinstance(getattr(network, "posterior", None), Point)
        source: Any = network
        self.network = copy.deepcopy(source.backbone if is_bnn else source).requires_grad_(False).eval()
        weight = source.posterior.loc[: source.likelihood.num_functions].detach().clone() if is_bnn else None
        self.register_buffer("weight", weight)
        self.batch_statistics = batch_statistics

    def train(self, mode: bool = True) -> Self:
        """Stay in eval mode: with dropout, the prior would change at every step."""
        return self

    @torch.no_grad()
    def forward(self, x: Inputs) -> tuple[Tensor, Tensor]:
        """The mean outputs (M, Q) and the Gram matrix [h, 1] [h, 1]ᵀ (M, M) of the features, in float64.

        If the device has no float64, the outputs are float32 and the Gram matrix is on the CPU.
        """
        if self.weight is None:  # only an input shows where a plain network's last layer is
            self.network, linear = cut_head(self.network, x)
            self.weight = Head.of_linear(linear).loc
        for layer in self.network.modules():
            if isinstance(layer, BatchNorm):
                layer.training = self.batch_statistics and inputs.count(x) > 1
                layer.track_running_stats = not layer.training
        h = with_bias(in_float64(inputs.call(self.network, inputs.move(x, self.weight))))
        return moved_to(h @ in_float64(self.weight).T, self.weight.device), h @ h.T
