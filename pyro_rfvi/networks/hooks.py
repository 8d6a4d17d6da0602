from collections.abc import Callable
from contextlib import ExitStack

from torch import nn


def hooked(
    network: nn.Module, kinds: type | tuple[type, ...], hook: Callable[..., None], after: bool = False
) -> ExitStack:
    """A context in which layers of these `kinds` call `hook(layer, args, kwargs)`, or `after` with their output too."""
    hooks = ExitStack()
    for layer in network.modules():
        if isinstance(layer, kinds):
            register = layer.register_forward_hook if after else layer.register_forward_pre_hook
            hooks.enter_context(register(hook, with_kwargs=True))
    return hooks
