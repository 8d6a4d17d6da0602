"""Showing a module's own parameters to SVI.

`pyro.module` trains whatever the global store holds under a parameter's name. That may be another model's
tensor or a contiguous copy, and the module then silently stays as it is. Here the module is the truth, and the
store is pointed at it.
"""

import weakref
from typing import Any

import pyro
from pyro.poutine.runtime import effectful
from torch import Tensor, nn
from torch.distributions import constraints

_stored: weakref.WeakKeyDictionary[nn.Module, set[Tensor]] = weakref.WeakKeyDictionary()


@effectful(type="param")
def _announce(label: str, parameter: Tensor, **options: Any) -> Tensor:
    # SVI finds the tensor to train through `unconstrained`. On the parameter itself, that would break pickling.
    alias: Any = parameter.detach()
    alias.unconstrained = weakref.ref(parameter)
    return alias


def register_parameters(module: nn.Module, prefix: str) -> None:
    """Declare each trainable parameter as a Pyro param site, under its name in `module`."""
    store = pyro.get_param_store()
    for name, parameter in module.named_parameters(prefix):
        if parameter.requires_grad:
            if store._params.get(name) is not parameter:
                store.set_state({"params": {name: parameter}, "constraints": {name: constraints.real}})
                _remember(module, parameter)
            _announce(name, parameter, constraint=constraints.real, name=name)


def _remember(module: nn.Module, parameter: Tensor) -> None:
    if module not in _stored:
        _stored[module] = set()
        weakref.finalize(module, _release, _stored[module])
    _stored[module].add(parameter)


def _release(parameters: set[Tensor]) -> None:
    """Take a deleted module's parameters out of the store, which would otherwise keep them alive."""
    store = pyro.get_param_store()
    for parameter in parameters:
        name = store.param_name(parameter)
        if name is not None and store._params.get(name) is parameter:
            del store[name]
        store._param_to_name.pop(parameter, None)
