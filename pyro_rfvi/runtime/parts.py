"""What a part says about itself."""

from typing import Any, Literal

import numpy as np
from torch import nn


def declares(part: object, capability: Literal["recordable", "stackable"]) -> bool:
    """Whether the part's own class sets this to True. A subclass may add any code, so it inherits neither.

    A `recordable` part runs the same tensor operations at every step, so `RecordedELBO` can repeat them. A
    `stackable` one broadcasts over a leading dimension, so an ensemble's members can train as one.
    """
    return vars(type(part)).get(capability, False)


def public_attributes(module: nn.Module) -> dict[str, Any]:
    """Its settings and the like: all but its weights, buffers, children and mode."""
    return {name: value for name, value in vars(module).items() if name[0] != "_" and name != "training"}


def settings_of(part: nn.Module) -> dict[str, Any]:
    """The public attributes that JSON can hold: numbers, strings, None and sequences of them."""
    values = {name: v.item() if isinstance(v, np.generic) else v for name, v in public_attributes(part).items()}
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
