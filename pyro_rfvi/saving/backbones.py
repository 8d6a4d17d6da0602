"""A backbone's architecture as JSON, and back: from stock layers, from timm's registry, or from the user's network."""

import copy
from contextlib import suppress
from typing import Any

from torch import nn

from ..networks.cut import Backbone, Tap
from ..networks.standardize import Standardize
from ..runtime.private import has_hooks
from . import layers

_INCIDENTAL = ("training", "feature_info", "_flat_weights", "_flat_weight_refs")


class Mismatch(RuntimeError):
    """How a network differs from the saved one."""


def describe(backbone: nn.Module) -> dict[str, Any]:
    """`plan` is None unless a trial shows that it rebuilds this very architecture."""
    network, first = _unwrapped(backbone)
    taps = [name for name, layer in network.named_modules() if isinstance(layer, Tap)]
    description = {
        "name": type(network).__name__,
        "head": taps[0] if network is not backbone else None,
        "num_features": backbone.num_features if network is not backbone else None,
        "standardize": None if first is None else first.shape,
        "outline": layers.outline(backbone),
        "plan": _plan(network),
    }
    with suppress(Exception):  # however the trial fails, the weights can still be saved
        if _settings(build(description)) == _settings(backbone):
            return description
    return description | {"plan": None}


def build(description: dict[str, Any], given: nn.Module | None = None) -> nn.Module:
    """The backbone, still without its saved weights. `given` is copied."""
    plan, name = description["plan"], description["name"]
    if given is not None:
        network = _without_weights(_unwrapped(given)[0])
    elif plan is None:
        raise ValueError(
            f"This model's network is a {name} with code or settings of its own, and a file holds no code: "
            "build one as for training, and call load(path, network)."
        )
    else:
        network = layers.build(plan["layers"]) if "layers" in plan else _from_registry(plan["timm"], plan["outputs"])
    backbone = network if description["head"] is None else _cut(network, description)
    saved, found = description["outline"], layers.outline(backbone)
    for layer in saved | found:
        if saved.get(layer) != found.get(layer):
            raise Mismatch(f"its layer {layer!r} is {found.get(layer, 'missing')}, not {saved.get(layer, 'absent')}")
    return backbone


def _without_weights(network: nn.Module) -> nn.Module:
    """A copy whose parameters are on the meta device."""
    blanks = {id(weight): nn.Parameter(weight.to("meta"), weight.requires_grad) for weight in network.parameters()}
    return copy.deepcopy(network, blanks)


def _unwrapped(backbone: nn.Module) -> tuple[nn.Module, Standardize | None]:
    """The user's network, and the layer that `fit` may have put before it."""
    if type(backbone) is not Backbone:
        return backbone, None
    network = backbone.network
    if type(network) is nn.Sequential and list(network._modules) == ["0", "1"] and type(network[0]) is Standardize:
        return network[1], network[0]
    return network, None


def _plan(network: nn.Module) -> dict[str, Any] | None:
    """Its stock layers, or else the name in timm's registry that its `pretrained_cfg` declares."""
    if (stock := layers.describe(network)) is not None:
        return {"layers": stock}
    config = getattr(network, "pretrained_cfg", None)
    if not isinstance(config, dict) or "architecture" not in config:
        return None
    import timm

    tagged = f"{config['architecture']}.{config.get('tag')}"  # the name that it was fetched by may be a hub's
    name = tagged if tagged in timm.list_pretrained() else config["architecture"]
    return {"timm": name, "outputs": getattr(network, "num_classes", 0)}


def _from_registry(name: str, num_outputs: int) -> nn.Module:
    import timm

    if name not in (*timm.list_models(), *timm.list_pretrained()):
        raise ValueError(
            f"The file names the network {name!r}, which timm {timm.__version__} does not list, and load fetches "
            "nothing: upgrade timm, or call load(path, network)."
        )
    return timm.create_model(name, pretrained=False, num_classes=num_outputs)


def _cut(network: nn.Module, description: dict[str, Any]) -> Backbone:
    name, width = description["head"], description["num_features"]
    head = dict(network.named_modules()).get(name)
    if isinstance(head, Tap):
        head = nn.Linear(width, head.out_features, device="meta")
    if not isinstance(head, nn.Linear) or head.in_features != width:
        raise Mismatch(f"its layer {name!r} is {head or 'missing'}, not a last Linear layer with {width} inputs")
    backbone = Backbone(network, head)
    if description["standardize"] is not None:
        backbone.network = nn.Sequential(Standardize(description["standardize"]), backbone.network)
    return backbone


def _settings(backbone: nn.Module) -> list[object]:
    """All that can be seen of a network but its weights' values: classes, shapes, hooks, and settings, private too."""
    return [
        (
            name,
            type(layer),
            {key: tensor.shape for key, tensor in layer.named_parameters(recurse=False)},
            {
                key: tuple(value) if isinstance(value, list | tuple) else value
                for key, value in vars(layer).items()
                if isinstance(value, int | float | str | tuple | list) and key not in _INCIDENTAL
            },
            has_hooks(layer),
        )
        for name, layer in backbone.named_modules(remove_duplicate=False)
    ]
