"""From a column of text cells to numbers, dates or categories. A cell that could mean two things is an error."""

import math
import re
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal

import pandas as pd

from ..estimators.kinds import IN_FILES, majority_kind

GAPS = {"", "?", "na", "n/a", "#n/a", "<na>", "nan", "nat", "null"}
"""What people write for a missing value, in any letter case."""

_NUMERIC_GAPS = GAPS | {"none", "-", "–", "."}  # among text, these are values
_PLAIN = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?", re.IGNORECASE)
_GROUPED = {
    mark: re.compile(rf"[+-]?[1-9]\d{{0,2}}([{other}\s'’]\d{{3}})+([{mark}]\d*)?") for mark, other in (".,", ",.")
}


@dataclass(frozen=True)
class Spelling:
    """How one file writes its cells.

    :param decimal: the decimal mark. Only if it is given may numbers have a comma, or marks between thousands.
    :param date_format: as for `strptime`; needed unless the year comes first.
    :param missing: more ways to write a missing value.
    :param expects_commas: whether the model's training file had decimal commas, which makes 1.234 ambiguous.
    """

    encoding: str = "utf-8"
    decimal: str | None = None
    date_format: str | None = None
    missing: Sequence[str] = ()
    expects_commas: bool = False

    def kind(self, cells: pd.Series) -> str:
        """What most of a column's cells, or most of its distinct ones, look like: date, number, text or empty."""
        filled = cells[~cells.isin([cell for cell in cells.unique() if self.is_gap(cell, _NUMERIC_GAPS)])]
        return "empty" if all(map(self.is_gap, cells.unique())) else majority_kind(filled, IN_FILES)

    def is_gap(self, cell: str, words: Collection[str] = GAPS) -> bool:
        return cell.lower() in words or self._is_declared_gap(cell)

    def may_be_value(self, gap: str) -> bool:
        """Whether a gap is a word that --missing did not declare: NA may be North America."""
        return gap.isalpha() and not self._is_declared_gap(gap)

    def fits_date_format(self, cell: str) -> bool:
        with suppress(ValueError):
            return self.date_format is not None and bool(self._date(cell))
        return False

    def numbers(self, cells: pd.Series, remedy: str = "") -> pd.Series:
        """Floats, with NaN for the gaps. `remedy` is one more way out, for the message about a stray word."""
        return self._parsed(cells, lambda cell: self._number(cell, remedy)).astype(float)

    def dates(self, cells: pd.Series) -> pd.Series:
        """Times in UTC, with NaT for the gaps."""
        return pd.to_datetime(self._parsed(cells, self._date), utc=True)

    def categories(self, cells: pd.Series, known: Collection[str]) -> pd.Series:
        """The cells as `known` spells them, with None for the gaps. Values that it lacks stay as they are."""
        exact = set(known) - {""}
        alike = {canonical(value): value for value, *others in spellings(exact) if not others}

        def category(cell: str) -> str | None:
            if self._is_declared_gap(cell):
                return None
            return cell if cell in exact else None if self.is_gap(cell) else alike.get(canonical(cell), cell)

        return _each(cells, category)

    def _is_declared_gap(self, cell: str) -> bool:
        forms = (cell, cell.replace(",", ".")) if self.decimal == "," else (cell,)
        return any(canonical(form) == canonical(word) for word in self.missing for form in forms)

    def _parsed(self, cells: pd.Series, parse: Callable[[str], object]) -> pd.Series:
        def value(cell: str) -> object:
            try:
                return None if self.is_gap(cell, _NUMERIC_GAPS) else parse(cell)
            except ValueError as error:
                raise ValueError(f"Row {(cells == cell).idxmax()} of {cells.name!r} has {cell!r}, {error}") from None

        return _each(cells, value)

    def _number(self, cell: str, remedy: str) -> float:
        cell = cell.replace("\N{MINUS SIGN}", "-")
        if self.decimal is None and self.expects_commas and _GROUPED[","].fullmatch(cell):
            raise ValueError("and the training file had decimal commas: pass --decimal , or --decimal . for this one.")
        if (number := _read_number(cell, self.decimal)) is not None:
            return number
        if any(_read_number(cell, mark) is not None for mark in ".,"):
            raise ValueError("so the decimal mark is unclear: pass --decimal , for 1.234,5 or --decimal . for 1,234.5")
        raise ValueError(f"where a finite number belongs: correct it, or pass --missing {cell!r}{remedy}.")

    def _date(self, cell: str) -> datetime:
        try:
            if self.date_format is None or (re.match(r"\d{4}-", cell) and not self.date_format.startswith("%Y")):
                date = datetime.fromisoformat(cell.replace("/", "-"))
            else:
                date = datetime.strptime(cell, self.date_format)
        except (ValueError, re.error):
            raise ValueError(
                f"which is not a date like {self.date_format or '2024-01-31'}: correct it, or pass its form, "
                "such as --date-format %d/%m/%Y or --date-format %m/%d/%Y."
            ) from None
        return date.replace(tzinfo=date.tzinfo or UTC)


def canonical(cell: str) -> str | Decimal:
    """One key for all that a spreadsheet may make of a value: for "007", "7" and "7.0", or for "true" and "TRUE"."""
    return Decimal(cell) if _PLAIN.fullmatch(cell) and len(cell) < 20 else cell.casefold()


def spellings(values: Collection[str]) -> list[list[str]]:
    """The values in groups that have one `canonical` key."""
    groups: dict[str | Decimal, list[str]] = {}
    for value in sorted(values):
        groups.setdefault(canonical(value), []).append(value)
    return list(groups.values())


def _read_number(cell: str, mark: str | None) -> float | None:
    if mark is not None and _GROUPED[mark].fullmatch(cell):
        cell = re.sub(rf"[^\d+\-{mark}]", "", cell)
    if mark == ",":
        cell = cell.translate(str.maketrans(",.", ".,"))
    return float(cell) if _PLAIN.fullmatch(cell) and math.isfinite(float(cell)) else None


def _each(cells: pd.Series, function: Callable[[str], object]) -> pd.Series:
    """Apply a function once to each distinct cell."""
    values = {cell: function(cell) for cell in cells.unique()}
    return pd.Series([values[cell] for cell in cells], cells.index, object, cells.name)
