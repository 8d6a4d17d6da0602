"""Showing a module's own parameters to SVI.

`pyro.module` trains whatever the global store holds under a parameter's name. That may be another model's
tensor or a contiguous copy, and the module then silently stays as it is. Here the module is the truth, and the
store is pointed at it.
"""

import weakref
from collections.abc import Mapping
from typing import Any

import pyro
from pyro.poutine.runtime import effectful
from torch import Tensor, nn
from torch.distributions import constraints

from .names import check_unused

_stored: weakref.WeakKeyDictionary[nn.Module, set[Tensor]] = weakref.WeakKeyDictionary()


@effectful(type="param")
def _announce(label: str, parameter: Tensor, **options: Any) -> Tensor:
    # SVI finds the tensor to train through `unconstrained`. On the parameter itself, that would break pickling.
    alias: Any = parameter.detach()
    alias.unconstrained = weakref.ref(parameter)
    return alias


def register_parameters(owner: nn.Module, names: Mapping[Tensor, str]) -> None:
    """Declare each trainable parameter as a Pyro param site of that name, for as long as `owner` lives."""
    store = pyro.get_param_store()
    for parameter, name in names.items():
        if parameter.requires_grad:
            if store._params.get(name) is not parameter:
                check_unused(name)
                store.set_state({"params": {name: parameter}, "constraints": {name: constraints.real}})
                if owner not in _stored:
                    weakref.finalize(owner, _release, _stored.setdefault(owner, set()))
                _stored[owner].add(parameter)
            _announce(name, parameter, constraint=constraints.real, name=name)


def _release(parameters: set[Tensor]) -> None:
    """Take a deleted module's parameters out of the store, which would otherwise keep them alive.

    They go under all their names. A module that shares them, and lives on, puts them back at its next step.
    """
    store = pyro.get_param_store()
    for name, parameter in store._params.copy().items():
        if parameter in parameters:
            store._params.pop(name, None)
            store._constraints.pop(name, None)
    for parameter in parameters:
        store._param_to_name.pop(parameter, None)
