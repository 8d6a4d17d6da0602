"""What a convolutional network's inner layers saw, which its last layer's features have forgotten."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ..runtime import Configured
from ..runtime.modes import briefly_locked
from ..runtime.private import is_compiled

NUM_LAYERS = 4


def convolutions(backbone: nn.Module) -> list[nn.Conv2d]:
    return [layer for layer in backbone.modules() if isinstance(layer, nn.Conv2d)]


class ChannelStats(Configured):
    """The channels' moments in up to four convolutions, evenly spaced over the backbone's first half.

    `positions` count among its convolutions, and so hold for a copy or a wrapper of it too. There are none for a
    transformer's lone patch embedding, which says too little, or for compiled code, which would not run a new hook.
    """

    def __init__(self, backbone: nn.Module) -> None:
        super().__init__()
        count = len(convolutions(backbone))
        last = min(max(count // 2, NUM_LAYERS - 1), count - 1)
        spaced = {round(i * last / (NUM_LAYERS - 1)) for i in range(NUM_LAYERS)}
        self.positions = [] if count < 2 or any(map(is_compiled, backbone.modules())) else sorted(spaced)
        self.max_channels, self.min_side = 128, 14

    @contextmanager
    def recording(self, backbone: nn.Module, size: int) -> Iterator[dict[nn.Module, Tensor]]:
        """Collect the moments of each layer's first output for `size` examples, in this thread only."""
        moments: dict[nn.Module, Tensor] = {}
        layers, thread = convolutions(backbone), threading.get_ident()

        def record(layer: nn.Module, _: Any, output: Tensor) -> None:
            if threading.get_ident() != thread or layer in moments or output.ndim != 4:
                return
            if output.shape[0] == size or output.shape[0] == 1:  # a constant must count at every size, as it does at 1
                moments[layer] = self.moments(output).expand(size, -1)

        with briefly_locked():  # torch numbers its hooks with a plain counter
            handles = [layers[index].register_forward_hook(record) for index in self.positions if index < len(layers)]
        try:
            yield moments
        finally:
            for handle in handles:
                handle.remove()

    def moments(self, maps: Tensor) -> Tensor:
        """Each channel's mean, log std and asinh(mean / std) over a grid of positions: from (B, C, H, W) to (B, 3C).

        A flat image's small means would pass for typical ones. The ratio is what shows it up.
        """
        down, across = (max(side // self.min_side, 1) for side in maps.shape[2:])
        grid = maps[:, : self.max_channels, ::down, ::across].permute(0, 2, 3, 1).flatten(1, 2)
        grid = grid.to(torch.promote_types(maps.dtype, torch.float32))
        mean = grid.mean(1)
        std = (grid - mean.unsqueeze(1)).square_().mean(1).sqrt() + 1e-3  # torch.std is several times slower on a CPU
        return torch.cat([mean, std.log(), (mean / std).asinh()], dim=1)
