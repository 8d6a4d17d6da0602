"""Networks of stock layers as JSON. A file can name only the classes that are listed here."""

import inspect
import sys
from typing import Any

from torch import nn

from ..networks.cut import Tap
from ..networks.ramps import Ramps
from ..networks.standardize import Standardize

_DROPOUTS = ["AlphaDropout", "Dropout", "Dropout1d", "Dropout2d", "Dropout3d"]
_ACTIVATIONS = "CELU ELU GELU Hardsigmoid Hardswish Hardtanh LeakyReLU Mish PReLU ReLU ReLU6 SELU SiLU Sigmoid Tanh"
_OTHERS = "Embedding Flatten GroupNorm Identity LayerNorm Linear RMSNorm Softplus Unflatten"
_SPATIAL = "AdaptiveAvgPool AdaptiveMaxPool AvgPool BatchNorm Conv InstanceNorm MaxPool"
_NAMES = [*_DROPOUTS, *_ACTIVATIONS.split(), *_OTHERS.split()]
_NAMES += [f"{name}{rank}d" for name in _SPATIAL.split() for rank in (1, 2, 3)]

LAYERS: dict[str, type[nn.Module]] = {name: getattr(nn, name) for name in _NAMES}
LAYERS |= {"Ramps": Ramps, "Standardize": Standardize, "Tap": Tap}
BLOCKS = ("BasicBlock", "Bottleneck")
"""torchvision's residual blocks. Like a `Sequential`, they only call their children."""


def describe(network: nn.Module) -> dict[str, Any] | None:
    """Each module by its name, parents first; None if one of them is not stock."""
    layers: dict[str, Any] = {}
    first: dict[nn.Module, str] = {}
    resnet = sys.modules.get("torchvision.models.resnet")  # no block exists until that has been imported
    for name, layer in network.named_modules(remove_duplicate=False):
        kind = type(layer)
        if first.setdefault(layer, name) != name:
            layers[name] = {"same_as": first[layer]}
        elif kind is nn.Sequential:
            layers[name] = {"type": "Sequential"}
        elif kind.__name__ in BLOCKS and kind is getattr(resnet, kind.__name__, None):
            layers[name] = {"type": kind.__name__, "stride": layer.stride}
        elif kind in LAYERS.values():
            layers[name] = _call_that_builds(layer)
        else:
            return None
    return layers


def build(layers: dict[str, Any]) -> nn.Module:
    """Undo `describe`, with new weights."""
    built: dict[str, nn.Module] = {}
    for name, layer in layers.items():
        built[name] = built[layer["same_as"]] if "same_as" in layer else _build_layer(**layer)
        if name:
            parent, _, child = name.rpartition(".")
            setattr(built[parent], child, built[name])
    # `describe` lists every path to a layer. Unlisted ones could double with each level, or never end.
    if any(name not in layers for name, _ in built[""].named_modules(remove_duplicate=False)):
        raise RuntimeError("its layers repeat in ways that it does not list")
    return built[""]


def outline(network: nn.Module) -> dict[str, str]:
    """The stock layers that act in a prediction, such as {"1": "LeakyReLU(negative_slope=0.2)"}."""
    calls = {name: _call_that_builds(part) for name, part in network.named_modules() if type(part) in LAYERS.values()}
    return {
        name: f"{call.pop('type')}({', '.join(f'{key}={call[key]}' for key in sorted(call) if key != 'inplace')})"
        for name, call in calls.items()
        if call["type"] not in (*_DROPOUTS, "Identity", "Tap")
    }


def _call_that_builds(layer: nn.Module) -> dict[str, Any]:
    """Its type and arguments. Defaults are left out, since a later torch may add some that an earlier one lacks."""
    call: dict[str, Any] = {"type": type(layer).__name__}
    for name, parameter in inspect.signature(type(layer)).parameters.items():
        if name in ("device", "dtype") or not hasattr(layer, name):
            continue
        value = getattr(layer, name)
        if name == "bias":
            value = value is not None or layer.weight is None
        if value != parameter.default:
            call[name] = value
    return call


def _build_layer(type: str, **arguments: Any) -> nn.Module:
    if type == "Sequential":
        return nn.Sequential()
    if type in BLOCKS:
        from torchvision.models import resnet

        return getattr(resnet, type)(1, 1, arguments["stride"])  # all its children are then replaced
    if type not in LAYERS:
        raise ValueError(f"The file names a layer {type!r} that this release cannot build: upgrade pyro-rfvi.")
    if "device" in arguments:
        raise RuntimeError(f"a {type} layer names a device")
    return LAYERS[type](**{key: tuple(value) if isinstance(value, list) else value for key, value in arguments.items()})
