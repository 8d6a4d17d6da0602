"""Keeping apart the names of several networks in one Pyro model."""

from pyro.contrib.autoname.scoping import ScopeMessenger
from pyro.poutine.runtime import _PYRO_STACK
from pyro.poutine.trace_messenger import TraceMessenger


def scoped(name: str) -> str:
    """The name as the `autoname.scope`s in force would give it to a sample site. Pyro does not scope parameters."""
    return "".join(f"{handler.prefix}/" for handler in _PYRO_STACK if isinstance(handler, ScopeMessenger)) + name


def check_unused(name: str) -> None:
    """Raise if this step has a site or a parameter of that name already. Of two parameters, Pyro would train one."""
    if any(isinstance(handler, TraceMessenger) and name in handler.trace for handler in _PYRO_STACK):
        raise ValueError(
            f"{name!r} is declared twice in one step. Give each network a name of its own, as in "
            'BNN(..., name="a"), and run each once, on all its inputs together.'
        )
