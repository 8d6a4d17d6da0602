"""--group, --time and --weight: the columns that say how a table's rows are split and weighted."""

from typing import NamedTuple

import pandas as pd

from .cells import Spelling, canonical
from .console import listed, note


class RowColumns(NamedTuple):
    """The column that each of the three options names."""

    group: str | None = None
    time: str | None = None
    weight: str | None = None

    @property
    def roles(self) -> dict[str, str]:
        """From each column's name to its option's."""
        return {name: option for option, name in self._asdict().items() if name is not None}


def read_groups(cells: pd.Series, spelling: Spelling) -> pd.Series:
    """Each row's group. "007" and "7" are one group, and so are "a" and "A": joining them cannot leak."""
    gaps = [cell for cell in cells.unique() if spelling.is_gap(cell)]
    words = [cell for cell in gaps if spelling.may_be_value(cell)]
    _refuse(cells, cells.isin(gaps) & ~cells.isin(words), "--group needs the name of a group")
    if words:
        note(f"Warning: the rows of {cells.name!r} that have {listed(words)} are taken for a group of that name.")
    return cells.groupby(cells.map(canonical), sort=False).transform("min")


def read_times(cells: pd.Series, spelling: Spelling) -> pd.Series:
    """Dates or numbers. Cells such as 01.2024 are dates if --date-format fits them."""
    are_numbers = spelling.kind(cells) == "number" and not spelling.fits_date_format(cells.iloc[0])
    times = spelling.numbers(cells) if are_numbers else spelling.dates(cells)
    _refuse(cells, times.isna(), "--time needs a date or a number")
    if times.nunique() == 1:
        raise ValueError(f"{cells.name!r} is always {cells.iloc[0]!r}, so it orders nothing: pass another --time.")
    return times


def read_weights(cells: pd.Series, spelling: Spelling) -> pd.Series:
    weights = spelling.numbers(cells)
    _refuse(cells, ~(weights >= 0), "--weight needs a number of 0 or more")
    if not weights.any():
        raise ValueError(f"{cells.name!r} is 0 in every row, which leaves none to learn from: pass another --weight.")
    return weights


def in_order(times: pd.Series, table: pd.DataFrame) -> pd.Index:
    """The rows from earliest to latest. Rows of one time are shuffled, in one way whatever the file's order."""
    keys = pd.DataFrame({"time": times, "hash": pd.util.hash_pandas_object(table, index=False)})
    return keys.sort_values(["time", "hash"]).index


def _refuse(cells: pd.Series, is_bad: pd.Series, need: str) -> None:
    if is_bad.any():
        row = is_bad.idxmax()
        raise ValueError(
            f"Row {row} of {cells.name!r} has {cells[row]!r}, where {need}: correct it, or delete the row."
        )
