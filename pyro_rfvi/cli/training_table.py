"""A table, read for `fit`."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import pandas as pd

from . import columns, rows
from .cells import Spelling
from .console import note
from .rows import RowColumns
from .tables import read_table


@dataclass(frozen=True)
class TrainingTable:
    """What the estimators take. Each frame and series is indexed by the file's rows.

    :param x: the inputs of all rows.
    :param y: the rows that have a target, in order of time if there is one. `groups` and `weights` follow it.
    :param roles: what each column other than the target was taken for.
    """

    x: pd.DataFrame
    y: pd.Series
    groups: pd.Series | None
    weights: pd.Series | None
    roles: dict[str, str]
    row_columns: RowColumns

    @classmethod
    def read(
        cls,
        path: Path,
        target: str,
        task: str | None,
        given: Mapping[str, str],
        row_columns: RowColumns,
        spelling: Spelling,
    ) -> Self:
        """`given` holds the roles that the user chose. Only it can make an input of one of the `row_columns`."""
        for chosen in (given, row_columns.roles):
            if chosen.get(target, "category") != "category":
                raise ValueError(f"{target!r} is the target, so it cannot also be passed to --{chosen[target]}.")
        chosen = {**row_columns.roles, **given}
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
        groups = None if group is None else rows.read_groups(cells[group], spelling)
        weights = None if weight is None else rows.read_weights(cells[weight], spelling)
        if time is not None:
            contents = pd.concat([x.loc[y.index], y, groups, weights], axis=1)
            order = rows.in_order(rows.read_times(cells[time], spelling), contents)
            y, groups, weights = (None if values is None else values.loc[order] for values in (y, groups, weights))
        return cls(x, y, groups, weights, roles, row_columns)
