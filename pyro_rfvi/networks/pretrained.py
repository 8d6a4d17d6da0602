"""Image classifiers from timm, by name."""

from difflib import get_close_matches

from torch import nn

from ..data.images import Preprocessing


def from_timm(name: str, num_outputs: int, *, pretrained: bool = True) -> tuple[nn.Module, Preprocessing]:
    """A timm network with a new head of `num_outputs`, and the preprocessing that its weights expect.

    Example::

        network, preprocessing = from_timm("resnet18.a1_in1k", num_outputs=17)
        logits = network(preprocessing(image)[None])
    """
    import timm

    if num_outputs < 1:
        raise ValueError(f"num_outputs must be 1 or more; got {num_outputs}.")
    _check_name(name)
    network = timm.create_model(name, pretrained=pretrained, num_classes=num_outputs)
    head = network.get_classifier()
    if pretrained and isinstance(head, nn.Linear) and num_outputs == network.pretrained_cfg.get("num_classes"):
        head.reset_parameters()  # timm keeps the old head when the number of classes happens to match
    return network, Preprocessing(**timm.data.resolve_model_data_config(network))


def _check_name(name: str) -> None:
    import timm

    if ":" in name:  # "hf-hub:..." and "local-dir:..." are not in timm's registry
        return
    try:
        timm.models.get_pretrained_cfg(name, allow_unregistered=False)
    except RuntimeError:
        similar = get_close_matches(name, timm.list_models() + timm.list_pretrained())
        hint = f"Similar names: {', '.join(similar)}. " if similar else ""
        raise ValueError(f"timm has no model {name!r}. {hint}timm.list_pretrained() lists them all.") from None
