from dataclasses import dataclass

from .inputs import Shape


@dataclass(frozen=True)
class InputSpec:
    """What a model takes. None lifts a check."""

    shape: Shape | None = None
    """Of one example."""
    columns: list[str] | None = None
    """Of a data frame, in order."""
    chunk_size: int | None = None
    """The most rows that go through the network at once, outside training."""
