"""What each column of a training table is, and how it is read: as an input, the target, groups, times or weights."""

import re

import pandas as pd

from .cells import Spelling, canonical, spellings
from .console import listed, note

INPUT_ROLES = ("number", "date", "text", "category")

_ID_NAME = re.compile(
    r"(.*[\W_])?(id|uuid|guid|no|nr|number)\.?|id[\W_].*|index|idx|key|row|#|unnamed:? \d+|__index_level_\d+__",
    re.IGNORECASE,
)


def guess_role(cells: pd.Series, spelling: Spelling) -> str:
    """One of "number", "date", "text", "empty" and "id", which also covers names and free text."""
    kind, name = spelling.kind(cells), str(cells.name)
    if kind in ("empty", "date"):
        return kind
    filled, words = cells[cells != ""], re.sub("(?<=[a-z])(?=[A-Z])", " ", name)
    are_whole = kind == "number" and not filled.str.fullmatch(r"-?\d*[.,]\d*[1-9]\d*").any()
    if filled.nunique() > 0.9 * len(filled) and (kind == "text" or (are_whole and _ID_NAME.fullmatch(words))):
        return "id"
    counts_rows = are_whole and len(cells) >= 10 and (pd.to_numeric(cells, "coerce").diff().iloc[1:] == 1).all()
    if counts_rows or (are_whole and re.fullmatch(r"(.*[\W_])?id", words, re.IGNORECASE)):
        raise ValueError(
            f"{name!r} may only name the rows or their groups: pass --id {name!r} or --group {name!r} if so, or else "
            f"learn from it with --number {name!r} or --category {name!r}."
        )
    return kind


def read_input(cells: pd.Series, role: str, spelling: Spelling) -> pd.Series:
    """A training column as the estimators take it. The role "category" is text that is taken as it is written."""
    if role == "number":
        return spelling.numbers(cells, f", or --category {cells.name!r}, or --ignore {cells.name!r}")
    if role == "date":
        return spelling.dates(cells)
    values = [cell for cell in cells.unique() if role == "category" or not spelling.is_gap(cell)]
    if role != "category" and (alike := next((group for group in spellings(values) if len(group) > 1), None)):
        raise ValueError(
            f"{cells.name!r} has the values {listed(alike)}: spell them alike, or pass --category {cells.name!r} "
            "to keep them apart."
        )
    return spelling.categories(cells, values).astype("category")


def read_target(cells: pd.Series, spelling: Spelling, task: str | None, as_written: bool) -> pd.Series:
    """Floats for a regression, or else categories. Either may have gaps."""
    kind, name = spelling.kind(cells), cells.name
    if kind == "empty" and not as_written:
        raise ValueError(f"The target {name!r} has no values: fill it in, or pass another --target.")
    if task == "regression":
        return spelling.numbers(cells)
    if kind == "number" and not as_written:
        numbers = spelling.numbers(cells, f", or --category {name!r}")
        if task is None and _are_amounts(numbers.dropna()):
            return numbers
        labels = cells.groupby(numbers).transform("min").astype("category")  # so 1 and 1.0 are one class
    else:
        labels = read_input(cells, "category" if as_written else "text", spelling)
    counts = labels.value_counts()
    if len(counts) < 2:
        raise ValueError(f"The target {name!r} has one class, {listed(counts.index)}: a classifier needs at least 2.")
    if len(counts) > max(counts.sum() / 2, 5):
        raise ValueError(
            f"The target {name!r} has {len(counts)} classes in {counts.sum()} rows: pass another --target."
        )
    _check_gaps_are_no_class(cells[labels.isna()], counts, spelling)
    return labels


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


def _refuse(cells: pd.Series, is_bad: pd.Series, need: str) -> None:
    if is_bad.any():
        row = is_bad.idxmax()
        raise ValueError(
            f"Row {row} of {cells.name!r} has {cells[row]!r}, where {need}: correct it, or delete the row."
        )


def _are_amounts(numbers: pd.Series) -> bool:
    """Whether a numeric target is one of amounts, rather than of classes. An error if it could be either."""
    distinct = numbers.nunique()
    if distinct == 1:
        raise ValueError(f"The target {numbers.name!r} is always {numbers.iloc[0]:g}: there is nothing to learn.")
    if (numbers % 1).any() or distinct > min(max(len(numbers) / 5, 20), 1000):
        return True
    if distinct > 2:
        raise ValueError(
            f"The target {numbers.name!r} holds {distinct} whole numbers from {numbers.min():g} to {numbers.max():g}, "
            "which could be classes or amounts: pass --task classification or --task regression."
        )
    return False


def _check_gaps_are_no_class(gaps: pd.Series, classes: pd.Series, spelling: Spelling) -> None:
    """NA may be North America, if it is nearly as common as a class, or stands among other abbreviations."""
    among_codes = any(re.fullmatch("[A-Z]{2,4}", name) and name not in ("YES", "NO", "TRUE") for name in classes.index)
    for word, count in gaps.value_counts().items():
        if spelling.may_be_value(word) and (among_codes or count >= classes.min() / 2):
            raise ValueError(
                f"The target {gaps.name!r} has {word!r} in {count} rows: pass --missing {word} to leave them out, "
                f"or --category {gaps.name!r} if it is a class."
            )
