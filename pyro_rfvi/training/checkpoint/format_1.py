"""Reading the checkpoints of version 0.1.0."""

from pathlib import Path
from typing import Any


def upgrade(saved: dict[str, Any], path: Path, stops_early: bool) -> dict[str, Any]:
    """The content in today's layout. That version kept no priors' state, and had no early stopping."""
    if "loop" not in saved:
        return saved
    if stops_early:
        raise ValueError(
            f"{path} is from version 0.1.0, which had no early stopping, and is left as it is: "
            "finish the run with that version, or pass another folder."
        )
    own, *members = (
        {"history": each["history"], "trajectory": each["trajectory"] | {"grouping": each["grouping"]}}
        for each in saved["loop"]["records"]
    )
    return saved | saved["loop"] | own | {"members": members, "stopping": {}, "priors": saved["switch"] and []}
