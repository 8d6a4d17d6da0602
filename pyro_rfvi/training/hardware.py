"""Choosing the device, the precision and the memory layout."""

import copy
import warnings

import torch
from torch import Tensor, nn

from ..data import Inputs
from ..data.targets import needs_float64, units_of
from ..models import BNN
from ..networks.hooks import hooked
from ..runtime import distributed, has_float64
from ..runtime.private import ConvNd

PRECISIONS = ("auto", "float32", "bfloat16")


def choose_device(device: torch.device | str | None, weight: Tensor, targets: Tensor | None = None) -> torch.device:
    """`device`, or by default the GPU that holds the network, another that can train it, or the CPU.

    :param weight: the weight of the network's last layer.
    :param targets: all of them. Some, such as 1e9 ± 100, rule out a device without float64.
    """
    if device is not None:
        return _checked(device, weight, targets)
    # Of several processes each has its own GPU, and a plain `.cuda()` would have sent them all to the first.
    if not weight.is_cpu and (distributed.world_size() == 1 or weight.device.index):
        device = weight.device
    elif torch.cuda.is_available() or torch.backends.mps.is_available():
        device = "cuda" if torch.cuda.is_available() else "mps"
    try:
        return _checked(device or "cpu", weight, targets)
    except _NoFloat64:
        return torch.device("cpu")
    except ValueError as error:
        warnings.warn(f"Training on the CPU. {error}", stacklevel=2)
        return torch.device("cpu")


class _NoFloat64(ValueError):
    pass


def _checked(name: torch.device | str, weight: Tensor, targets: Tensor | None) -> torch.device:
    """The device, once it has computed something: a GPU may be present, and yet too old for this build of torch."""
    try:
        probe = torch.ones((), device=torch.device(name))
        probe.item()
    except (RuntimeError, AssertionError, ImportError, TypeError) as error:  # each backend fails in its own way
        reason = str(error).strip().partition("\n")[0].partition(". ")[0].rstrip(".")
        raise ValueError(
            f'torch {torch.__version__} cannot compute on device={name!r} ({reason}): pass "cpu", or a GPU that this '
            'build of torch supports, such as "cuda", "cuda:1" or "mps".'
        ) from error
    if not has_float64(probe.device):
        if weight.dtype == torch.float64:
            raise _NoFloat64(f'{name} has no float64: pass network.float(), or device="cpu".')
        if targets is not None and needs_float64(*units_of(targets)):
            raise _NoFloat64(f'These targets need float64, which {name} lacks: standardise them, or pass device="cpu".')
    return probe.device


def upcast(network: nn.Module) -> nn.Module:
    """The network or, if it has half-precision weights, a copy in float32: their updates would round to nothing."""
    halves = (torch.float16, torch.bfloat16)
    if any(weight.dtype in halves for weight in network.parameters()):
        network = copy.deepcopy(network)
        for tensor in (*network.parameters(), *network.buffers()):
            tensor.data = tensor.data.float() if tensor.dtype in halves else tensor.data
    return network


def has_bfloat16(device: torch.device) -> bool:
    """Whether the hardware computes in bfloat16 itself. Emulating it is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def choose_precision(precision: str, bnn: BNN, x: Inputs) -> str:
    """For "auto", bfloat16 if the hardware has it, it is safe for inputs like x, and the network is large enough."""
    if precision not in PRECISIONS:
        raise ValueError(f"precision must be one of {PRECISIONS}, got {precision!r}.")
    if precision == "bfloat16" and _breaks_bfloat16(bnn, x):
        raise ValueError(
            "A convolution gets a map smaller than its stride, or in 3-D than its kernel, for which torch's bfloat16 "
            'gradients on a CPU are wrong: pass precision="float32", or larger inputs.'
        )
    if precision != "auto":
        return precision
    size = sum(parameter.numel() for parameter in bnn.backbone.parameters())
    # A regression's answers would show bfloat16's three digits.
    pays = bnn.likelihood.is_discrete and size > (50_000 if _has_convolutions(bnn.backbone) else 2_000_000)
    is_usable = bnn.posterior.loc.dtype == torch.float32 and has_bfloat16(bnn.device)
    return "bfloat16" if pays and is_usable and not _breaks_bfloat16(bnn, x) else "float32"


def _breaks_bfloat16(bnn: BNN, x: Inputs) -> bool:
    """Whether a convolution on the CPU gets a map smaller than its stride, or in 3-D than its kernel.

    In bfloat16, and in either layout, oneDNN may then give garbage as the weights' gradient.
    """
    if bnn.device.type != "cpu":
        return False
    too_small: list[bool] = []

    def note(layer: ConvNd, args: tuple[Tensor, ...], keywords: dict[str, Tensor]) -> None:
        if any(weight.requires_grad for weight in layer.parameters()):
            least = layer.kernel_size if len(layer.stride) == 3 else layer.stride
            sides = (*args, *keywords.values())[0].shape[-len(least) :]
            too_small.extend(side < bound for side, bound in zip(sides, least, strict=True))

    with hooked(bnn.backbone, ConvNd, note):
        bnn.features(x)
    return any(too_small)


def try_channels_last(bnn: BNN, x: Inputs) -> None:
    """Give a convolutional backbone the faster layout, unless its code depends on the usual one, as `view` does."""
    if not _has_convolutions(bnn.backbone) or any(parameter.ndim == 5 for parameter in bnn.backbone.parameters()):
        return
    bnn.backbone.to(memory_format=torch.channels_last)
    try:
        bnn.features(x)
    except RuntimeError:
        bnn.backbone.to(memory_format=torch.contiguous_format)


def _has_convolutions(network: nn.Module) -> bool:
    return any(isinstance(layer, nn.Conv2d) for layer in network.modules())
