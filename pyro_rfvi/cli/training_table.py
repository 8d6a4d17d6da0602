"""A table, read for `fit`."""

from pathlib import Path
from typing import NamedTuple

import pandas as pd

from . import columns
from .cells import Spelling
from .console import note
from .tables import read_table

Roles = dict[str, str]  # by column name


class RowColumns(NamedTuple):
    """The columns that --group, --time and --weight name, which say how the rows are split and weighted."""

    group: str | None = None
    time: str | None = None
    weight: str | None = None


class TrainingTable:
    """A file, read as the estimators take it. Each frame and series is indexed by the file's rows.

    `x` has the inputs of all rows. `y` has the rows with a target, in order of time if there is one, and `groups` and
    `weights` follow it. `roles` says what each column other than the target was taken for.

    :param given: the roles that the user chose. Only it can make an input of one of the `row_columns`.
    """

    def __init__(
        self, path: Path, target: str, task: str | None, given: Roles, row_columns: RowColumns, spelling: Spelling
    ) -> None:
        row_roles = {name: option for option, name in row_columns._asdict().items() if name is not None}
        for chosen in (given, row_roles):
            if chosen.get(target, "category") != "category":
                raise ValueError(f"{target!r} is the target, so it cannot also be passed to --{chosen[target]}.")
        chosen = {**row_roles, **given}
        cells = read_table(path, [target, *chosen], encoding=spelling.encoding)
        y = columns.read_target(cells.pop(target), spelling, task, as_written=target in given).rename(target)
        roles = {name: chosen.get(name) or columns.guess_role(column, spelling) for name, column in cells.items()}
        group, time, weight = row_columns
        if time is not None and roles[time] == "number" and spelling.kind(cells[time]) == "date":
            roles[time] = "date"
        # In order of name, so that the order of the file's columns does not change the model.
        names = sorted((name for name in roles if roles[name] in columns.INPUT_ROLES), key=str.casefold)
        if not names:
            raise ValueError(
                f"{path} has no column to learn {target!r} from: all others are empty, ignored, identifiers, or "
                "passed to --group, --time or --weight."
            )
        x = pd.DataFrame({name: columns.read_input(cells[name], roles[name], spelling) for name in names})
        if y.isna().any():
            note(f"Left out {y.isna().sum()} rows that have no {target!r}, the first being row {y.isna().idxmax()}.")
        y = y.dropna()
        cells = cells.loc[y.index]
        groups = None if group is None else columns.read_groups(cells[group], spelling)
        weights = None if weight is None else columns.read_weights(cells[weight], spelling)
        if time is not None:
            contents = pd.concat([x.loc[y.index], y, groups, weights], axis=1)
            order = _in_order(columns.read_times(cells[time], spelling), contents)
            y, groups, weights = (None if values is None else values.loc[order] for values in (y, groups, weights))
        self.x, self.y, self.groups, self.weights = x, y, groups, weights
        self.roles, self.row_columns = roles, row_columns


def _in_order(times: pd.Series, table: pd.DataFrame) -> pd.Index:
    """The rows from earliest to latest. Rows of one time are shuffled, in one way whatever the file's order."""
    keys = pd.DataFrame({"time": times, "hash": pd.util.hash_pandas_object(table, index=False)})
    return keys.sort_values(["time", "hash"]).index
