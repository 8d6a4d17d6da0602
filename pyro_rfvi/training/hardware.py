"""Choosing the device, the precision and the memory layout."""

from typing import Any

import torch
from torch import nn

from ..inputs import Inputs
from ..models import BNN

PRECISIONS = ("auto", "float32", "bfloat16")


def choose_device(device: Any, dtype: torch.dtype) -> torch.device:
    if device is not None:
        return torch.device(device)
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("mps" if torch.backends.mps.is_available() and dtype != torch.float64 else "cpu")


def has_bfloat16(device: torch.device) -> bool:
    """Whether the hardware computes in bfloat16 itself. Emulating it is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def choose_precision(precision: str, bnn: BNN) -> str:
    """ "auto" is bfloat16 where the hardware has it and the backbone is large enough for the casts to pay."""
    if precision not in PRECISIONS:
        raise ValueError(f"precision must be one of {PRECISIONS}, got {precision!r}.")
    if precision != "auto":
        return precision
    weights = bnn.posterior.loc
    size = sum(parameter.numel() for parameter in bnn.backbone.parameters())
    # A regression's answers would show bfloat16's three digits.
    pays = bnn.likelihood.is_discrete and size > (50_000 if _has_convolutions(bnn.backbone) else 2_000_000)
    return "bfloat16" if pays and weights.dtype == torch.float32 and has_bfloat16(weights.device) else "float32"


def try_channels_last(bnn: BNN, x: Inputs) -> None:
    """Give a convolutional backbone the faster layout, unless its code depends on the usual one, as `view` does."""
    if not _has_convolutions(bnn.backbone) or any(parameter.ndim == 5 for parameter in bnn.backbone.parameters()):
        return
    backbone: Any = bnn.backbone
    backbone.to(memory_format=torch.channels_last)
    try:
        bnn.features(x)
    except RuntimeError:
        backbone.to(memory_format=torch.contiguous_format)


def _has_convolutions(network: nn.Module) -> bool:
    return any(isinstance(layer, nn.Conv2d) for layer in network.modules())
