"""Torch's private names that several modules need. docs/architecture.md lists all that are in use."""

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase
from torch.nn.modules.conv import _ConvNd
from torch.nn.modules.dropout import _DropoutNd

BatchNorm = _BatchNorm
NormBase = _NormBase
ConvNd = _ConvNd
DropoutNd = _DropoutNd


def has_hooks(layer: nn.Module) -> bool:
    """Whether code runs with the layer that its class does not show."""
    return bool(layer._forward_hooks or layer._forward_pre_hooks or layer._backward_hooks) or "forward" in vars(layer)


def is_compiled(layer: nn.Module) -> bool:
    return "_orig_mod" in layer._modules or layer._compiled_call_impl is not None
