"""From a CSV, TSV or Parquet file to a frame of text cells.

DuckDB does the reading, but not the guessing: its sniffer takes everything above a row with one field too many for a
title. We know a column that the header must name, which settles both the separator and where the table begins.
"""

import csv
import glob
import re
import tempfile
import unicodedata
from collections import Counter
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

import duckdb
import pandas as pd

from .console import listed, note

Names = Collection[str]

SEPARATORS = "\t;|,"
MAX_TITLE_LINES = 100
UNNAMED = "unnamed {}"

_OTHER_FORMATS = re.compile(r"\.(xls[xmb]?|ods|numbers|jsonl?|zip|gz|npz|npy|safetensors|jpe?g|png)", re.IGNORECASE)
_TOTAL = re.compile(r"(grand )?(totals?|sum):?", re.IGNORECASE)


class Header(NamedTuple):
    lines: int  # of the title above it
    separator: str
    names: list[str]


def read_table(path: Path, needed: Names, optional: Names = (), encoding: str = "utf-8") -> pd.DataFrame:
    """Every cell as text, "" where it is empty. Rows count from 1, and the columns asked for get those spellings."""
    if _OTHER_FORMATS.fullmatch(path.suffix):
        raise ValueError(f"{path} is a {path.suffix} file: pass a CSV, TSV or Parquet file, or a folder of images.")
    with duckdb.connect(config={"autoinstall_known_extensions": False, "autoload_known_extensions": False}) as db:
        db.execute("SET enable_progress_bar = false")
        try:
            if path.suffix.lower() in (".parquet", ".pq"):
                cells = _read_parquet(db, path)
                cells.columns = _names(path, list(cells.columns), needed, optional)
            else:
                cells = _read_text(db, path, needed, optional, encoding)
        except duckdb.Error as error:
            raise ValueError(f"Cannot read {path}: {str(error).splitlines()[0]}") from error
    if cells.empty:
        raise ValueError(f"{path} has no rows below its header.")
    cells.index = pd.RangeIndex(1, len(cells) + 1)
    for _, column in cells.items():
        if _TOTAL.fullmatch(last := column.iloc[-1]) and (column == last).sum() == 1 < len(column):
            raise ValueError(f"The last row of {path} says {last!r}: delete it if it holds totals, or else move it up.")
    return cells


def _read_parquet(db: duckdb.DuckDBPyConnection, path: Path) -> pd.DataFrame:
    query = "SELECT COLUMNS(*)::VARCHAR FROM read_parquet(?, hive_partitioning = false)"
    return _tidied(db.execute(query, [glob.escape(str(path.resolve()))]).df())


def _read_text(
    db: duckdb.DuckDBPyConnection, path: Path, needed: Names, optional: Names, encoding: str
) -> pd.DataFrame:
    try:
        text = path.read_text(encoding).removeprefix("\N{BYTE ORDER MARK}")
    except UnicodeError as error:
        raise ValueError(
            f"{path} is not {encoding} text: pass --encoding, such as cp1252 or utf-16 for a file from Excel."
        ) from error
    except LookupError as error:
        raise ValueError(f"There is no encoding {encoding!r}: pass one such as --encoding cp1252.") from error
    if not text.strip():
        raise ValueError(f"{path} is empty.")
    header = _find_header(text, [*needed, *optional])
    names = _names(path, header.names, needed, optional)
    with tempfile.TemporaryDirectory() as folder:
        plain = Path(folder, "table.csv")
        plain.write_text("\n" * header.lines + text.split("\n", header.lines)[-1], "utf-8")
        query = """FROM read_csv(?, delim = ?, columns = ?, quote = '"', escape = '"', header = false,
                                 auto_detect = false, store_rejects = true)"""
        columns = {str(number): "VARCHAR" for number in range(len(names))}
        cells = _tidied(db.execute(query, [glob.escape(str(plain)), header.separator, columns]).df())
    query = "SELECT line, error_type, csv_line FROM reject_errors WHERE regexp_matches(csv_line, ?) ORDER BY line"
    if reject := db.execute(query, [rf"[^\s{header.separator}]"]).fetchone():
        raise ValueError(
            f"Line {reject[0]} of {path} does not fit the header's {len(columns)} columns ({reject[1].lower()}): "
            f"{reject[2].strip()[:60]!r}. Mend it, with quotes around any cell that holds a {header.separator!r}."
        )
    if header.lines:
        note(f"The header of {path} is on line {header.lines + 1}; what is above it is left out.")
    return _without_empty_rows(cells).iloc[1:].set_axis(names, axis=1)


def _without_empty_rows(cells: pd.DataFrame) -> pd.DataFrame:
    """In a table of one column, an empty line between two others is a missing value, and stays."""
    filled = (cells != "").any(axis=1)
    inside = filled.cummax() & filled[::-1].cummax()
    if cells.shape[1] == 1:
        return cells[inside]
    if count := (inside & ~filled).sum():
        note(f"Left out {count} rows whose cells are all empty.")
    return cells[filled]


def _find_header(text: str, wanted: Names) -> Header:
    """The first line, and the separator, that give the most wanted names, and then the most words."""
    keys = {_tidy(name).casefold() for name in wanted}
    lines = text.split("\n", MAX_TITLE_LINES)[:MAX_TITLE_LINES]

    def parse(start: int, separator: str) -> Header:
        try:
            names = next(
                csv.reader((f"{line}\n" for line in lines[start:]), delimiter=separator, skipinitialspace=True)
            )
        except csv.Error:  # one huge field, so this is not the separator
            names = []
        while names and not names[-1].strip():
            names.pop()
        return Header(start, separator, [_tidy(name) for name in names])

    def merit(header: Header) -> tuple[int, int]:
        names = {name.casefold() for name in header.names}
        return len(names & keys), sum(name[:1].isalpha() for name in names)

    return max((parse(start, separator) for start in range(len(lines)) for separator in SEPARATORS), key=merit)


def _names(path: Path, found: list[str], needed: Names, optional: Names) -> list[str]:
    """The columns' names, spelled as they were asked for where only letter case or spaces differ."""
    wanted = dict.fromkeys([*optional, *needed])
    spellings = {_tidy(name).casefold(): name for name in wanted if name not in found}
    names = [
        name if name in wanted else spellings.get(_tidy(name).casefold(), _tidy(name) or UNNAMED.format(number))
        for number, name in enumerate(found, 1)
    ]
    if absent := [name for name in needed if name not in names]:
        raise ValueError(f"{path} has no column {listed(absent)}. Its header seems to be {listed(names, 20)}.")
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(f"{path} has several columns named {listed(twice)}: give each a name of its own.")
    return names


def _tidied(cells: pd.DataFrame) -> pd.DataFrame:
    return cells.fillna("").map(_tidy).astype(object)


def _tidy(text: str) -> str:
    return unicodedata.normalize("NFC", text).strip().strip("\0")
