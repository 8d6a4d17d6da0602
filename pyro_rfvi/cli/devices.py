"""--device: choosing where a command runs, and saying so."""

import torch
from torch import Tensor

from ..training.hardware import choose_device
from .console import note


def for_images(name: str | None, weight: Tensor | None = None) -> torch.device:
    """The named device, or the best one. `weight` is one of the network's, if it is built yet."""
    device = choose_device(name, torch.empty(0) if weight is None else weight)
    note(f"Device: {device}")
    return device


def for_tables(name: str | None) -> None:
    """The estimators run on the CPU, whichever device is named."""
    if name is not None and choose_device(name, torch.empty(0)).type != "cpu":
        note(f"Warning: --device {name} is for images. Tables run on the CPU.")
    note("Device: cpu")
