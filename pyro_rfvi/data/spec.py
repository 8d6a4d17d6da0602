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

    def check_columns(self, names: list[str] | None) -> None:
        """Raise if a frame's columns are not those of training. A network reads them by position."""
        if None not in (names, self.columns) and names != self.columns:
            raise ValueError(
                f"The model was trained on the columns {self.columns!s:.200}, got {names!s:.200}: "
                "select them in that order, as frame[model.input_spec.columns] does."
            )
