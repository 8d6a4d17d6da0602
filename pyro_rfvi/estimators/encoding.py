"""From a table's columns to a network's inputs. What is learned about a column is a dict that JSON can hold."""

from numbers import Real
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from sklearn.preprocessing import StandardScaler

from ..data.copies import MIN_COMMON
from .kinds import IN_FRAMES, majority_kind

Column: TypeAlias = dict[str, Any]

MAX_CATEGORIES = 256
"""A text column gives an input for each of its commonest values, up to this many, that occur at least twice."""

MAX_DEVIATIONS = 1e4
"""Numbers are clipped this many standard deviations from their median, so that float32 can square them."""


def without_arrow(values: Any) -> Any:
    """An Arrow-backed Series or Index as pandas holds it by default. Anything else comes back as it is."""
    if not isinstance(getattr(values, "dtype", None), pd.ArrowDtype):
        return values
    values = pd.Series(values)
    return values.array.__arrow_array__().to_pandas().set_axis(values.index).rename(values.name)


def are_copies(table: pd.DataFrame, y: np.ndarray) -> np.ndarray:
    """Whether each row and its target equal an earlier row and its target."""
    parts = [*(without_arrow(values) for _, values in table.items()), pd.Series(y)]
    hashes = [pd.util.hash_pandas_object(values, index=False, categorize=False).to_numpy() for values in parts]
    return pd.DataFrame(np.column_stack(hashes)).duplicated().to_numpy()


def learn(values: pd.Series, repeats: np.ndarray | int = 1, is_copy: np.ndarray | bool = False) -> Column:
    """How to encode a column like this one. Neither weights nor a few copies of a row make a category of its name.

    :param repeats: how many times each row counts in the scaling of numbers.
    :param is_copy: whether each row equals an earlier one, in all the columns and the target.
    """
    values = without_arrow(values)
    if (kind := _kind(values)) == "text":
        rows = pd.DataFrame({"text": _texts(values), "is_copy": is_copy}).groupby("text")["is_copy"]
        counts, copies = rows.size(), rows.sum()
        recurs = (counts - copies > 1) | (counts >= MIN_COMMON)
        common = counts[recurs & (counts < len(values))].nlargest(MAX_CATEGORIES)
        return {"kind": "text", "categories": sorted(common.index)}
    numbers = _numbers(values, kind).repeat(repeats)
    known = np.sort(numbers[~np.isnan(numbers)])  # so that the rows' order does not change the sums' rounding
    column: Column = {"kind": kind, "has_gaps": 0 < len(known) < len(numbers)}
    if len(np.unique(known)) > 1:
        # The median stands in for the mean: around it, float32 tells typical values apart despite any outlier.
        median, span = np.median(known), np.ptp(known)
        scaler = StandardScaler().fit((known[:, None] - median) / span)  # it would take 1e-200 for a constant
        column |= {"median": float(median), "std": float(span * scaler.scale_[0])}
    return column


def encode(values: pd.Series, column: Column) -> np.ndarray:
    """The inputs (N, K) that a column gives. K is 0 for one that was constant, empty or an identifier.

    A missing number becomes the median, and has a flag if some were missing in training. Missing text is a category.
    A rare or unseen category is all zeros.
    """
    values, nothing = without_arrow(values), np.empty((len(values), 0))
    if column["kind"] == "text":
        codes = pd.Index(column["categories"], dtype=object).get_indexer(_texts(values))
        return (codes[:, None] == np.arange(len(column["categories"]))).astype(float)
    numbers = _numbers(values, column["kind"])[:, None]
    scaled = (numbers - column["median"]) / column["std"] if "std" in column else nothing
    flags = np.isnan(numbers) if column["has_gaps"] else nothing
    return np.hstack([np.nan_to_num(scaled).clip(-MAX_DEVIATIONS, MAX_DEVIATIONS), flags])


def _is_date(values: pd.Series) -> bool:
    return pd.api.types.infer_dtype(values) in ("datetime64", "datetime", "date")


def _kind(values: pd.Series) -> str:
    """Text is read as numbers or dates if most of its different values look so: a stray word then raises."""
    if isinstance(values.dtype, pd.CategoricalDtype):
        return "text"
    if _is_date(values):
        return "date"
    if values.dtype.kind != "O" or pd.api.types.infer_dtype(values) == "boolean":
        return "number"
    return majority_kind(_texts(values[~_is_blank(values)]).drop_duplicates(), IN_FRAMES)


def _is_blank(values: pd.Series) -> pd.Series:
    return values.isna() | (values.astype(str).str.strip() == "")


def _texts(values: pd.Series) -> pd.Series:
    """The cells as text, with "" where they are missing. 1, 1.0 and "1" are one category."""

    def text(cell: Any) -> str:
        is_whole = isinstance(cell, Real) and not isinstance(cell, bool) and cell % 1 == 0
        return str(int(cell)) if is_whole else str(cell).strip()

    return pd.Series(["" if gap else text(cell) for cell, gap in zip(values, values.isna(), strict=True)], dtype=object)


def _numbers(values: pd.Series, kind: str) -> np.ndarray:
    """The cells in float64, with NaN where they are missing. Dates and durations count seconds."""
    if values.dtype.kind == "c":
        raise ValueError(f"Complex data not supported: split column {values.name!r} into its two parts.")
    if kind == "date" and values.dtype.kind not in "iuf":
        parsed = pd.to_datetime(values, utc=True, errors="coerce", format="ISO8601") - pd.Timestamp(0, tz="UTC")
        parsed = parsed.dt.total_seconds()
    elif kind == "date" or _is_date(values):
        parsed = pd.Series(np.nan, values.index)
    elif values.dtype.kind == "m":
        parsed = values.dt.total_seconds()
    else:
        parsed = pd.to_numeric(values.astype(object), errors="coerce") if values.dtype.kind == "O" else values
    numbers = parsed.to_numpy(np.float64, na_value=np.nan)
    unread = values[np.isnan(numbers)]
    if len(stray := unread[~_is_blank(unread)]):
        raise ValueError(
            f"Column {values.name!r} holds {kind}s, but row {stray.index[0]!r} has {stray.iloc[0]!r}: "
            'write it plainly, make it missing, or fit with the column as categories, by astype("category").'
        )
    if len(infinite := values[np.isinf(numbers)]):
        raise ValueError(
            f"Column {values.name!r} has infinity in row {infinite.index[0]!r}: make it a number or a missing value."
        )
    return numbers
