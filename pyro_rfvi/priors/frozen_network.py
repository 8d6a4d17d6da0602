import copy
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from ..data import Inputs, inputs
from ..distributions import Head, with_bias
from ..guides import Point
from ..networks import cut_head
from ..runtime import in_float64, moved_to
from ..runtime.private import BatchNorm


class Reference(nn.Module):
    """A frozen copy of a `BNN`'s mean network, or of a plain network that ends in a Linear layer.

    :param batch_statistics: whether BatchNorm uses the points' own statistics. An untrained network has no others.
    """

    weight: Tensor | None

    def __init__(self, network: nn.Module, batch_statistics: bool) -> None:
        super().__init__()
        if not isinstance(network, nn.Module):
            raise TypeError(f"The reference must be a BNN or a torch.nn.Module, got {type(network).__name__}.")
        source: Any = network
        is_bnn = isinstance(getattr(source, "posterior", None), Point)
        self.network = copy.deepcopy(source.backbone if is_bnn else source).requires_grad_(False).eval()
        weight = source.posterior.loc[: source.likelihood.num_functions].detach().clone() if is_bnn else None
        self.register_buffer("weight", weight)
        self.batch_statistics = batch_statistics
        self._cut: tuple[nn.Module, Tensor] | None = None  # outside the state_dict, whose keys a call must not change

    @property
    def recordable(self) -> bool:
        """A plain network's first call branches on its values."""
        return self.weight is not None

    def train(self, mode: bool = True) -> Self:
        """Stay in eval mode: with dropout, the prior would change at every step."""
        return self

    @torch.no_grad()
    def forward(self, x: Inputs) -> tuple[Tensor, Tensor]:
        """The mean outputs (M, Q) and the Gram matrix [h, 1] [h, 1]ᵀ (M, M) of the features, in float64.

        If the device has no float64, the outputs are float32 and the Gram matrix is on the CPU.
        """
        backbone, weight = self._parts(x)
        for layer in backbone.modules():
            if isinstance(layer, BatchNorm):
                layer.training = self.batch_statistics and inputs.count(x) > 1
                layer.track_running_stats = not layer.training
        h = with_bias(in_float64(inputs.call(backbone, inputs.move(x, weight))))
        return moved_to(h @ in_float64(weight).T, weight.device), h @ h.T

    def _parts(self, x: Inputs) -> tuple[nn.Module, Tensor]:
        """The backbone and Ψ. Only an input shows where a plain network's last layer is."""
        if self.weight is not None:
            return self.network, self.weight
        if self._cut is None:
            backbone, linear = cut_head(self.network, x)
            shared = self.network.state_dict(prefix="network.")  # rather than a second copy of the weights
            backbone.load_state_dict(shared, strict=False, assign=True)
            self._cut = backbone, Head.of_linear(linear).loc
        return self._cut

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self._cut = None
        return super()._apply(fn, recurse)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._cut = None
        super()._load_from_state_dict(*args, **kwargs)
