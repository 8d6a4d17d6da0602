"""Splitting a network into a backbone, x → h, and its last Linear layer, h → f."""

import copy
import threading
from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor, nn

from ..data import Inputs, inputs
from ..runtime import converted, evaluating, seeded
from .hooks import hooked

_REMEDY = "Make the network end in one nn.Linear, or pass its feature extractor to BNN(backbone, num_features=...)."
_tapped = threading.local()  # carries features from a `Tap` to its `Backbone`, within one forward pass


def cut_head(network: nn.Module, example_input: Inputs) -> tuple[nn.Module, nn.Linear]:
    """Split a copy of `network` into `(backbone, head)`, with `head(backbone(x))` equal to `network(x)`.

    The head is the last `nn.Linear` that runs on `example_input`, a batch of any size. The backbone maps a
    tensor or a mapping to features (B, H), and keeps the network's modes and `requires_grad` flags.

    Raises `ValueError` unless the head's output, up to a reshape, is the network's output or its `.logits`.

    Example::

        backbone, head = cut_head(torchvision.models.resnet18(), torch.zeros(1, 3, 224, 224))
    """
    network = copy.deepcopy(network)
    if not any(isinstance(layer, nn.Linear) for layer in network.modules()):
        raise ValueError(f"{type(network).__name__} has no nn.Linear layer. {_REMEDY}")
    x = inputs.take(inputs.move(example_input, like=next(network.parameters())), slice(2))

    head = _last_linear(network, x)
    _check_head_is_output(network, head, x)
    expected = _run(network, x)

    backbone = Backbone(network, head)
    actual = nn.functional.linear(_run(backbone, x), head.weight, head.bias)
    if not torch.allclose(actual.flatten(), expected.flatten().to(actual), 1e-3, 1e-4, equal_nan=True):
        raise ValueError(f"The last layer, a {type(head).__name__}, does not compute weight·h + bias. {_REMEDY}")
    return backbone, head


class Backbone(nn.Module):
    """A network without its head, which returns the features (B, H) that the head would have received."""

    recordable = True

    def __init__(self, network: nn.Module, head: nn.Linear) -> None:
        super().__init__()
        self.network = network
        self.num_features = head.in_features
        self.training = network.training
        for name, layer in list(self.named_modules(remove_duplicate=False)):
            if layer is head:
                self.set_submodule(name, Tap(head.out_features).train(head.training))

    def forward(self, x: Inputs, /) -> Tensor:
        _tapped.features = None
        inputs.call(self.network, x)
        features, _tapped.features = _tapped.features, None
        if features is None:
            raise RuntimeError(f"The network's last Linear layer did not run on this batch. {_REMEDY}")
        return features.reshape(inputs.count(x), self.num_features)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Refuse a cast that makes a running variance infinite: its layer would then ignore the input."""
        for name, values in self.named_buffers():
            is_halved = name.endswith("running_var") and converted(fn, values).dtype == torch.float16
            if is_halved and values.half().isinf().any():
                raise ValueError(f"{name} is {values.max():.3g}, which float16 cannot hold: use bfloat16 or float32.")
        return super()._apply(fn, recurse)


class Tap(nn.Module):
    """Stands in for the head. An identity would not do: the code after it expects outputs, not features."""

    recordable = True

    def __init__(self, out_features: int) -> None:
        super().__init__()
        self.out_features = out_features

    def forward(self, input: Tensor) -> Tensor:
        _tapped.features = input
        return input.new_zeros(*input.shape[:-1], self.out_features)


def _last_linear(network: nn.Module, x: Inputs) -> nn.Linear:
    """The last Linear to run, which must run once, on one vector per example."""
    calls: list[tuple[nn.Linear, torch.Size]] = []
    with hooked(network, nn.Linear, lambda layer, _, __, f: calls.append((layer, f.shape)), after=True):
        _run(network, x)
    if not calls:
        raise ValueError(f"No nn.Linear layer of {type(network).__name__} runs on this input. {_REMEDY}")

    head, shape = calls[-1]
    if (runs := sum(layer is head for layer, _ in calls)) > 1:
        raise ValueError(f"{_describe(network, head)} runs {runs} times in one pass. {_REMEDY}")
    if shape.numel() != inputs.count(x) * head.out_features:
        raise ValueError(
            f"{_describe(network, head)} gives shape {tuple(shape)} for a batch of {inputs.count(x)}, "
            "not one vector per example. Pass a batch as the example, and pool features before that layer."
        )
    return head


def _check_head_is_output(network: nn.Module, head: nn.Linear, x: Inputs) -> None:
    """Send a wide ramp from the head, and require it to arrive unchanged.

    The head's own output would prove little: it may be all zeros, or happen to pass through a ReLU.
    """
    size = inputs.count(x) * head.out_features
    ramp = torch.linspace(-100, 100, size, dtype=head.weight.dtype, device=head.weight.device).requires_grad_()
    with head.register_forward_hook(lambda _, __, f: ramp.view_as(f).clone()):
        output = _run(network, x, grad=True)
    if not torch.equal(output.flatten().to(ramp), ramp):
        operation = output.grad_fn.name().partition("Backward")[0] if output.grad_fn else "another operation"
        raise ValueError(
            f"{_describe(network, head)} does not give the network's output, which comes from {operation}. "
            f"Remove any final softmax or sigmoid: the likelihood applies it. {_REMEDY}"
        )


def _run(network: nn.Module, x: Inputs, grad: bool = False) -> Tensor:
    """The output tensor in eval mode, with the same random numbers on every call."""
    device = inputs.tensors(x)[0].device
    with evaluating(network), seeded(torch.initial_seed(), device), torch.set_grad_enabled(grad):
        output = inputs.call(network, x)
    logits = getattr(output, "logits", output)
    if not isinstance(logits, Tensor):
        raise ValueError(
            f"{type(network).__name__} returns a {type(output).__name__}; "
            "make it return a tensor, or an object with `.logits`."
        )
    return logits


def _describe(network: nn.Module, head: nn.Linear) -> str:
    name = next(name for name, layer in network.named_modules() if layer is head)
    return f"The last Linear layer of {type(network).__name__}, {name!r},"
