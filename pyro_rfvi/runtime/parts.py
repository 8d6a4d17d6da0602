"""What a part says about itself."""

from typing import Any, Literal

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
