"""What a convolutional network's inner layers saw, which its last layer's features have forgotten."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ..runtime.modes import briefly_locked

NUM_LAYERS, MAX_CHANNELS, MIN_SIDE = 4, 128, 14


def convolutions(backbone: nn.Module) -> list[nn.Conv2d]:
    return [layer for layer in backbone.modules() if isinstance(layer, nn.Conv2d)]


def profiled_layers(backbone: nn.Module) -> tuple[nn.Conv2d, ...]:
    """Up to four convolutions, evenly spaced over the network's first half.

    A transformer's lone patch embedding says too little to count, and compiled code would not run a new hook.
    """
    modules, layers = backbone.modules(), convolutions(backbone)
    if len(layers) < 2 or any("_orig_mod" in layer._modules or layer._compiled_call_impl for layer in modules):
        return ()
    last = min(max(len(layers) // 2, NUM_LAYERS - 1), len(layers) - 1)
    return tuple(layers[index] for index in sorted({round(i * last / (NUM_LAYERS - 1)) for i in range(NUM_LAYERS)}))


@contextmanager
def profiling(layers: Sequence[nn.Conv2d], size: int) -> Iterator[dict[nn.Module, Tensor]]:
    """Collect the `channel_moments` of each layer's first output for `size` examples, in this thread only."""
    moments: dict[nn.Module, Tensor] = {}
    thread = threading.get_ident()

    def record(layer: nn.Module, _: Any, output: Tensor) -> None:
        if threading.get_ident() != thread or layer in moments or output.ndim != 4:
            return
        if output.shape[0] == size or output.shape[0] == 1:  # a constant must count at every size, as it does at 1
            moments[layer] = channel_moments(output).expand(size, -1)

    with briefly_locked():  # torch numbers its hooks with a plain counter
        handles = [layer.register_forward_hook(record) for layer in layers]
    try:
        yield moments
    finally:
        for handle in handles:
            handle.remove()


def channel_moments(maps: Tensor) -> Tensor:
    """Each channel's mean, log std and asinh(mean / std) over a grid of positions: from (B, C, H, W) to (B, 3C).

    Flat images have small means and would pass for very ordinary ones; the ratio is what shows them up.
    """
    down, across = (max(side // MIN_SIDE, 1) for side in maps.shape[2:])
    grid = maps[:, :MAX_CHANNELS, ::down, ::across].permute(0, 2, 3, 1).flatten(1, 2)
    grid = grid.to(torch.promote_types(maps.dtype, torch.float32))
    mean = grid.mean(1)
    std = (grid - mean.unsqueeze(1)).square_().mean(1).sqrt() + 1e-3  # torch.std is several times slower on a CPU
    return torch.cat([mean, std.log(), (mean / std).asinh()], dim=1)
