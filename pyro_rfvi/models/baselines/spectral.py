"""An upper bound on how much each layer can stretch its input."""

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize
from torch.nn.utils import parametrize

_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)


class SpectralBound(nn.Module):
    """The parametrisation W → W · min(1, bound / σ), where σ is W's largest singular value.

    A kernel counts as the matrix (outputs, everything else). Each training pass takes one step of power
    iteration. PyTorch's `spectral_norm` forces σ to be 1, where this leaves a smaller W as it is.
    """

    def __init__(self, weight: Tensor, bound: float) -> None:
        super().__init__()
        self.bound = bound
        self.u = nn.Buffer(weight.new_empty(len(weight)).normal_())
        for _ in range(30):
            self._iterate(weight.flatten(1))

    def forward(self, weight: Tensor) -> Tensor:
        matrix = weight.flatten(1)
        with torch.autocast(weight.device.type, enabled=False):
            if self.training:
                self._iterate(matrix)
            sigma = (self.u.clone() @ matrix).norm()
        return weight * (self.bound / sigma.clamp_min(self.bound))

    @torch.no_grad()
    def _iterate(self, matrix: Tensor) -> None:
        u = normalize(matrix @ (self.u @ matrix), dim=0)
        self.u.copy_(torch.where(u.any(), u, self.u))  # a layer that starts at zero must not lose u for good


def bound_spectral_norms(network: nn.Module, bound: float) -> None:
    """Put a `SpectralBound` on each trainable linear and convolutional layer, in place."""
    for layer in list(network.modules()):
        if isinstance(layer, _LAYERS) and layer.weight.requires_grad:
            parametrize.register_parametrization(layer, "weight", SpectralBound(layer.weight, bound))
