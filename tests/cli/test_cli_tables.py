"""The command line's table reader, on files as people save them."""

import csv
import io
import math

import duckdb
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pyro_rfvi.cli import columns
from pyro_rfvi.cli.cells import Spelling
from pyro_rfvi.cli.tables import read_table
from pyro_rfvi.cli.training_table import RowColumns, TrainingTable

CLEAN = "size,town,y\n1.5,Café,a\n2.5,#2,b\n3.5,O'Hare,a\n"
CELLS = {"size": ["1.5", "2.5", "3.5"], "town": ["Café", "#2", "O'Hare"], "y": ["a", "b", "a"]}


def read(folder, content, name="table.csv", **options):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_table(folder / name, ["y"], **options).to_dict("list")


def column(*cells, name="x"):
    return pd.Series([str(cell) for cell in cells], range(1, len(cells) + 1), object, name)


SAME = {
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "spaces": CLEAN.replace(",", " , "),
    "mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "mixed ends": CLEAN.replace("\n", "\r\n", 2),
    "title": 'Survey, of, "the, year, 2024\n\nTarget,y\n' + CLEAN,
    "padded title": "Survey,,\n,,\n" + CLEAN,
    "empty rows": CLEAN.replace("b\n", "b\n\n  \n,,\n") + ",,\n\n",
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "reordered": "y,town,size\na,Café,1.5\nb,#2,2.5\na,O'Hare,3.5",
    "header's case": CLEAN.replace(",y", ",Y "),
    "split accent": CLEAN.replace("é", "e\u0301"),
}


@pytest.mark.parametrize("name", SAME)
def test_a_saved_file_reads_as_the_clean_one(name, tmp_path):
    assert read(tmp_path, SAME[name]) == CELLS


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_another_encoding_needs_the_option(encoding, tmp_path):
    with pytest.raises(ValueError, match="not utf-8 text: pass --encoding"):
        read(tmp_path, CLEAN.encode(encoding))
    assert read(tmp_path, CLEAN.encode(encoding), encoding=encoding) == CELLS


def test_commas_in_cells_do_not_outvote_the_separator(tmp_path):
    assert read(tmp_path, "a (m, s);y\n1,5;2,5\n3,5;4,5\n") == {"a (m, s)": ["1,5", "3,5"], "y": ["2,5", "4,5"]}


def test_an_empty_line_of_a_lone_column_is_a_row(tmp_path):
    assert read(tmp_path, "Title\ny\n1\n\n3\n\n") == {"y": ["1", "", "3"]}


def test_a_name_is_not_a_pattern_and_a_folder_is_not_a_column(tmp_path):
    (folder := tmp_path / "k=1").mkdir()
    for name, value in (("t[1]*.parquet", 1.5), ("t1.parquet", 9.5)):
        duckdb.sql(f"SELECT {value} AS y, NULL AS gap").write_parquet(str(folder / name))
    assert read_table(folder / "t[1]*.parquet", ["y"]).to_dict("list") == {"y": ["1.5"], "gap": [""]}
    assert read(tmp_path, CLEAN, "t[1]?.csv") == CELLS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN + "4.5,Rome,b,extra\n", "Line 5 .*too many columns.*extra"),
        ("Title\n" + CLEAN.replace(",#2", ""), "Line 4 .*missing columns"),
        (CLEAN.replace("#2", '"open'), "Line 3 "),
        (CLEAN + "7.5,Total,\n", "last row .* 'Total'"),
        (CLEAN.replace(",y", ",z"), "no column 'y'.*'size', 'town', 'z'"),
        (CLEAN.replace("town", "size"), "several columns named 'size'"),
        ("size,y\n", "no rows"),
        ("\n", "is empty"),
    ],
)
def test_a_broken_file_is_refused(content, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, content)


@settings(max_examples=12)
@given(st.lists(st.text("ab,;\t|\"'#\n\\é ", max_size=6).map("<{}>".format), min_size=1), st.sampled_from(",;\t|"))
def test_any_text_survives_any_separator(tmp_path_factory, texts, separator):
    file = io.StringIO()
    csv.writer(file, delimiter=separator).writerows([("x", "y"), *zip(texts, texts[::-1], strict=True)])
    assert read(tmp_path_factory.mktemp("any"), file.getvalue()) == {"x": texts, "y": texts[::-1]}


@given(st.floats(-1e12, 1e12))
def test_numbers_read_alike_under_either_mark(number):
    english, expected = f"{number:,.3f}", [round(number, 3)]
    assert Spelling(decimal=".").numbers(column(english)).tolist() == expected
    assert Spelling(decimal=",").numbers(column(english.translate(str.maketrans(",.", ".,")))).tolist() == expected
    assert Spelling().numbers(column(repr(number))).tolist() == [number]


def test_gaps_among_numbers():
    numbers = Spelling(decimal=",", missing=["-999"]).numbers(column("", "NA", "?", "None", "-999,0", "−2"))
    assert numbers.iloc[:5].isna().all() and numbers[6] == -2


@pytest.mark.parametrize(
    ("cells", "spelling", "message"),
    [
        ((1, 2, "3,5"), Spelling(), "Row 3 of 'x' has '3,5'.*--decimal"),
        ((1, 2, "1.5"), Spelling(decimal=","), "Row 3 .*--decimal"),
        ((1, "1.234"), Spelling(expects_commas=True), "Row 2 .*--decimal"),
        ((1, 2, "oops"), Spelling(), "Row 3 .*--missing 'oops'.*--category 'x'"),
        ((1, 2, *["unknown"] * 9), Spelling(), "--missing 'unknown'"),
        (("$1.50", "2 kg", "5%"), Spelling(), "Row 1 .*finite number"),
        ((1, "inf"), Spelling(), "finite number"),
        ((1, "1e999"), Spelling(), "finite number"),
        (("01/02/2024", "03/04/2024"), Spelling(), "--date-format"),
        (("red", "Red", "red"), Spelling(), "'Red', 'red'.*--category"),
        (range(5, 20), Spelling(), "--id 'x'.*--number 'x'"),
    ],
)
def test_an_ambiguous_column_names_its_option(cells, spelling, message):
    with pytest.raises(ValueError, match=message):
        columns.read_input(column(*cells), columns.guess_role(column(*cells), spelling), spelling)


@pytest.mark.parametrize(
    ("name", "cells", "role"),
    [
        ("PassengerId", (7, 3, 9), "id"),
        ("unnamed 1", (7, 3, 9), "id"),
        ("name", ("Ann", "Bo", "Cy"), "id"),
        ("humid", (7, 3, 9), "number"),
        ("index", (1.33, 1.52, 1.41), "number"),
        ("deck", ("1st", "2nd", "1st"), "text"),
        ("when", ("2024-01-31", "2024-02-01 10:00"), "date"),
        ("notes", ("", "NA"), "empty"),
    ],
)
def test_roles(name, cells, role):
    assert columns.guess_role(column(*cells, name=name), Spelling()) == role


def test_dates_are_read_in_utc():
    dates = Spelling(date_format="%d/%m/%Y").dates(column("02/01/1970", "1970-01-02 02:00:00+02", "NA"))
    assert [date.timestamp() for date in dates.dropna()] == [86400, 86400]


def test_categories_survive_a_spreadsheet():
    cells, known = column("7", "TRUE", "NA", "?", "1.0", "a", "new"), ["007", "true", "NA", "1", "A", "a"]
    assert Spelling().categories(cells, known).tolist() == ["007", "true", "NA", None, "1", "a", "new"]


def target(*cells, task=None, as_written=False, **spelling):
    return columns.read_target(column(*cells), Spelling(**spelling), task, as_written).tolist()


def test_targets():
    assert target(-1, 1, "1.0", -1) == ["-1", "1", "1", "-1"]
    assert target(0.5, 1, 2) == [0.5, 1, 2] == target(0.5, 1, 2, task="regression")
    assert target(*range(30)) == list(range(30))
    assert target(3, 5, 8, 3, task="classification") == ["3", "5", "8", "3"]
    assert target("EU", "NA", "EU", "NA", as_written=True) == ["EU", "NA", "EU", "NA"]
    assert math.isnan(target("NA", *"mf" * 5)[0]) and math.isnan(target("None", *"01" * 5)[0])
    assert math.isnan(target("NA", "EU", "US", missing=["NA"])[0])


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ((3, 5, 8), "classes or amounts: pass --task"),
        ((0, 1, 1, "oops"), "--missing 'oops'"),
        ((2.5, 2.5), "always 2.5"),
        (("a", "a", ""), "one class, 'a'"),
        (("", "?"), "no values"),
        ("abcdefgh", "8 classes in 8 rows"),
        (("NA", *["EU", "US"] * 9), "--missing NA .*--category 'x'"),
        (("NA", "cat", "dog") * 5, "--missing NA .*--category 'x'"),
    ],
)
def test_an_ambiguous_target_is_refused(cells, message):
    with pytest.raises(ValueError, match=message):
        target(*cells)


VISITS = "store,when,w,x,y\n007,10,1,.1,.5\nA,9,0,.2,1.5\n7,100,2.5,.3,2.5\n,,,.4,\na,9,3,.5,3.5\n"


def visits(folder, text=VISITS, given=None, **spelling):
    (folder / "visits.csv").write_text(text)
    row_columns = RowColumns("store", "when", "w")
    return TrainingTable(folder / "visits.csv", "y", None, given or {}, row_columns, Spelling(**spelling))


@settings(max_examples=6)
@given(st.permutations(VISITS.splitlines()[1:]))
def test_rows_go_in_order_of_time_with_their_groups_and_weights(tmp_path_factory, lines):
    folder = tmp_path_factory.mktemp("visits")
    table = visits(folder, "\n".join([VISITS.splitlines()[0], *lines]))
    rows = list(zip(table.x.loc[table.y.index, "x"], table.y, table.groups, table.weights, strict=True))
    assert [*sorted(rows[:2]), *rows[2:]] == [
        (0.2, 1.5, "A", 0),
        (0.5, 3.5, "A", 3),
        (0.1, 0.5, "007", 1),
        (0.3, 2.5, "007", 2.5),
    ]
    assert table.y.tolist() == visits(folder).y.tolist() and list(table.x) == ["x"]


@pytest.mark.parametrize(
    ("times", "date_format"),
    [
        (("01/02/2024", "02/01/2024"), "%d/%m/%Y"),
        (("01.2025", "12.2024"), "%m.%Y"),
        (("2024-01-01 10:00Z", "2024-01-01 11:00+02:00"), None),
        (("10", "9"), "%d/%m/%Y"),
    ],
)
def test_times_are_ordered_by_their_meaning(times, date_format, tmp_path):
    text = "store,when,w,x,y\na,{},1,.1,.5\nb,{},1,.2,1.5\n".format(*times)
    table = visits(tmp_path, text, {"when": "number", "store": "category"}, date_format=date_format)
    assert table.y.index.tolist() == [2, 1] and list(table.x) == ["store", "when", "x"]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("\n7,", "\n,", "Row 3 of 'store' has '', where --group"),
        (",100,", ",NA,", "Row 3 of 'when' has 'NA', where --time"),
        (",100,", ",soon,", "Row 3 of 'when' has 'soon'"),
        (",2.5,.3", ",-1,.3", "Row 3 of 'w' has '-1', where --weight"),
        (",2.5,.3", ",,.3", "Row 3 of 'w' has '', where --weight"),
        (",2.5,.3", ",inf,.3", "Row 3 of 'w' has 'inf'"),
        ("store", "shop", "no column 'store'"),
    ],
)
def test_a_bad_group_time_or_weight_is_named_by_its_row(old, new, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        visits(tmp_path, VISITS.replace(old, new))
