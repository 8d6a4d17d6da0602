"""Whether a column of text holds numbers, dates or categories, for the estimators and for the command line.

A cell may look like a number and still not parse, as "2 kg" does. Its column then raises an error that names the cell,
rather than silently becoming categories. So a wider pattern here needs a wider parser in `encoding` or `cli.cells`.
"""

import re
from collections.abc import Callable, Mapping

import pandas as pd

Looks = Mapping[str, Callable[[pd.Series], pd.Series]]
"""For each kind, in order of precedence, which of the given cells look like it."""

_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_DATE = rf"(\d{{1,4}}[-/.]\d\d?[-/.]\d{{2,4}}|\d\d?[- ]{_MONTH}[- ]\d{{2,4}}|{_MONTH} \d\d?,? \d{{4}})([ T,].*)?"
_NUMBER_WITH_UNIT = r"(\W{0,3}|[A-Z]{3} )\d[\d.,\s'’]*([eE][+-]?\d+)?(?!st|nd|rd|th)\D{0,8}|[+-]?(?i:inf(inity)?)"
_AMOUNT = r"[-+]?[$€£]?\d[\d., ]*[%$€£]?"

IN_FILES: Looks = {
    "date": lambda cells: cells.str.fullmatch(_DATE, flags=re.IGNORECASE),
    "number": lambda cells: cells.str.fullmatch(_NUMBER_WITH_UNIT),
}
IN_FRAMES: Looks = {
    "date": lambda cells: cells.str.match(r"\d{4}-\d\d-\d\d"),
    "number": lambda cells: pd.to_numeric(cells, errors="coerce").notna() | cells.str.fullmatch(_AMOUNT),
}


def majority_kind(cells: pd.Series, looks: Looks) -> str:
    """The first kind that most of the cells, or most of the distinct ones, look like; or else "text"."""
    counts = cells.value_counts()
    for kind, look_like in looks.items():
        alike = counts[look_like(pd.Series(counts.index, dtype=object)).to_numpy(bool)]
        if 2 * len(alike) > len(counts) or 2 * alike.sum() > counts.sum():
            return kind
    return "text"
