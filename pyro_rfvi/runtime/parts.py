"""What a part says about itself."""

from typing import Any, Literal

import numpy as np
from torch import nn

_MODULES_OWN = frozenset(vars(nn.Module()))


def declares(part: object, capability: Literal["recordable", "stackable"]) -> bool:
    """Whether the part's own class sets this to True. A subclass may add any code, so it inherits neither.

    A `recordable` part runs the same tensor operations at every step, so `RecordedELBO` can repeat them. A
    `stackable` one broadcasts over a leading dimension, so an ensemble's members can train as one.
    """
    return vars(type(part)).get(capability, False)


def attributes_of(module: nn.Module, private: bool = False) -> dict[str, Any]:
    """Its settings and the like, and if asked the `private` ones: all but its weights, buffers, children and mode."""
    return {name: v for name, v in vars(module).items() if name not in _MODULES_OWN and (private or name[0] != "_")}


def settings_of(part: nn.Module, private: bool = False) -> dict[str, Any]:
    """The attributes that JSON can hold: numbers, strings, None and sequences of them."""
    values = {name: v.item() if isinstance(v, np.generic) else v for name, v in attributes_of(part, private).items()}
    return {name: value for name, value in values.items() if _is_plain(value)}


def apply_settings(part: nn.Module, settings: dict[str, Any]) -> None:
    """Undo `settings_of` and a trip through JSON, which has no tuples."""
    for name, value in settings.items():
        is_tuple = isinstance(value, list) and not isinstance(getattr(part, name, None), list)
        setattr(part, name, tuple(value) if is_tuple else value)


def _is_plain(value: object) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return isinstance(value, int | float | str | None)
