"""A file that could be misread is read rightly, or refused in a line that names the option that chooses."""

import json
import random
from decimal import Decimal

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from log_files import SECOND, START, csv_text, moment, parquet, read, sample_rows, unread, write

from distrib.data.ids import codes_of, unwrapped_id
from distrib.data.logs.sources import find_sources, given_splits, input_signature
from distrib.data.spreadsheet import escaped
from distrib.data.tables import arrow_of
from distrib.errors import UserError

ROWS = sample_rows(1300, users=60, items=50)
PAIRS = sorted(row[:2] for row in ROWS)
TIMES = sorted(row[3] * SECOND for row in ROWS)


def pairs_of(rows):
    return sorted(zip(rows.user_id, rows.item_id, strict=True))


def titled(titles, separator="\t"):
    lines = [separator.join([*row[:2], titles.get(place, "Plain")]) for place, row in enumerate(ROWS)]
    return "\n".join([separator.join(["user", "item", "title"]), *lines]) + "\n"


def with_columns(**cells):
    """The rows' users and items, and columns that are functions of a row."""
    return csv_text([(*row[:2], *(cell(row) for cell in cells.values())) for row in ROWS], ["user", "item", *cells])


WHOLE = {
    "late quote": titled({1250: '"Live" edit'}),
    "open quote": titled({1250: '"Live'}),
    "inch marks": titled({5: '12" mix', 900: '7" mix'}, ","),
    "late comma in quotes": titled({1250: '"Red, white"'}, ","),
    "late backslash": titled({3: '"a, b"', 1250: '"say \\"hi\\", twice"'}, ","),
    "windows path": titled({3: '"C:\\music\\"', 1250: '"a ""b"", c"'}, ","),
    "lines in a cell": titled({1250: '"Good, long\nand, well\nmade"'}, ","),
    "quoted title": '"Sales,\nfirst quarter"\n' + titled({}, ","),
    "nul": titled({0: "cut\0"}),
    "padded": "user  | item|title\n" + "".join(f"{row[0]:<6}| {row[1]}|x\n" for row in ROWS),
    "aligned": "user   item   title\n" + "".join(f" {row[0]:<6}{row[1]:<7}x  \n" for row in ROWS),
}


@pytest.mark.parametrize("name", WHOLE)
def test_no_row_is_lost_to_quotes_or_spaces(name, tmp_path):
    assert pairs_of(read(write(tmp_path / "log", WHOLE[name]))[1]) == PAIRS


@pytest.mark.parametrize("separator", "\t,")
@pytest.mark.parametrize("first, last", [(10, 11), (1100, 1290)])
def test_stray_quotes_that_would_swallow_rows_are_asked_about(separator, first, last, tmp_path):
    log = write(tmp_path / "log", titled({first: '"Live', last: '12"'}, separator))
    assert "quote=none" in unread(log)
    assert pairs_of(read(log, "quote=none")[1]) == PAIRS
    assert len(read(log, 'quote="')[1]) == len(ROWS) - (last - first)


def test_stray_quotes_are_found_in_the_header_and_beside_proper_ones(tmp_path):
    assert "quote=" in unread(write(tmp_path / "header", titled({2: '12"'}).replace("title", '"title')))
    assert "quote=" in unread(write(tmp_path / "log", titled({1: '"a, b"', 50: '"Live', 90: '12"'}, ",")))


def test_another_quote_can_be_named(tmp_path):
    assert pairs_of(read(write(tmp_path / "log", titled({1: "'a, b'"}, ",")), "quote='")[1]) == PAIRS


@pytest.mark.parametrize("marker", ["NA", "null", "None", "-1"])
def test_a_common_placeholder_is_asked_about_and_a_rare_one_is_an_id(marker, tmp_path):
    common = write(tmp_path / "common", csv_text([(marker, *row[1:]) for row in ROWS[:900]] + ROWS[900:]))
    assert f"missing=[{marker}]" in unread(common)
    assert read(common, "missing=[]")[1].user_id.eq(marker).sum() == 900
    assert read(common, f"missing=[{marker}]")[0].dropped == {"missing_user": 900}
    rare = write(tmp_path / "rare", csv_text(ROWS).replace("u7,", f"{marker},"))
    assert marker in set(read(rare)[1].user_id)


def test_a_database_s_null_is_missing(tmp_path):
    log, rows = read(write(tmp_path / "log", csv_text([("\\N", "a", 3, START), ("u", "\\N", 3, START), *ROWS])))
    assert log.dropped == {"missing_user": 1, "missing_item": 1} and pairs_of(rows) == PAIRS


@pytest.mark.parametrize(
    "ids, expected",
    [
        (pa.array(["café's".encode(), b"a\\b"]), ["a\\b", "café's"]),
        (pa.array([Decimal(10), Decimal(0)], pa.decimal128(38, 10)), ["0", "10"]),
        (pa.array([Decimal(10**30 + 1), Decimal(7)], pa.decimal128(38, 0)), [str(10**30 + 1), "7"]),
    ],
    ids=["binary", "scaled", "long"],
)
def test_typed_ids_stay_as_written(ids, expected, tmp_path):
    assert sorted(read(write(tmp_path / "log", parquet(user=[1, 2], item=ids)))[1].item_id) == expected


def test_ids_that_text_cannot_hold_are_refused(tmp_path):
    assert "not UTF-8" in unread(write(tmp_path / "bytes", parquet(user=[1], item=[b"\xff\x01"])))
    assert "NUL" in unread(write(tmp_path / "nul", csv_text([*ROWS, ("\0\0u1", "a", 3, START)])))


def test_spark_s_instants_do_not_move_with_the_zone(tmp_path):
    table = pa.table({"user": [1], "item": [2], "ts": pa.array([START], pa.timestamp("s", "UTC"))})
    pq.write_table(table, tmp_path / "log", use_deprecated_int96_timestamps=True)
    assert list(read(tmp_path / "log", "timezone=Asia/Tokyo")[1].time) == [START * SECOND]


def test_a_day_that_pandas_wrote_as_floats_has_the_other_days_ids(tmp_path):
    write(tmp_path / "a.csv", "user,item\n1,5\n2,6\n")
    write(tmp_path / "b.csv", "user,item\n1.0,7\n,7\n2.0,8\n")
    assert set(read(tmp_path)[1].user_id) == {"1", "2"}


@pytest.mark.parametrize("kind", [dict, pd.DataFrame])
def test_a_column_of_numbers_and_words_is_text(kind):
    table = arrow_of(kind({"user": [9, "guest", None, float("nan"), 3.0, 2**70], "item": range(6)}))
    assert table["user"].to_pylist() == ["9", "guest", None, None, "3", str(2**70)]


def test_listed_ids_are_found_whatever_is_around_them():
    written = ["1 ", "2.0", '"3"', "04", "5x"]
    assert codes_of(pa.array([1, 2, 3, 4, 5]), written).tolist() == [0, 1, 2, -1, -1]
    assert codes_of(pa.array([1, 2, 3, 4, 5]), written, loosely=True).tolist() == [0, 1, 2, 3, -1]
    assert list(map(unwrapped_id, written)) == ["1", "2", "3", "04", "5x"]
    assert codes_of(pa.array(["7", "7.0", "07"]), ["7.0", "007"], loosely=True).tolist() == [1, -1]


def test_only_formulas_are_marked_and_they_are_read_back():
    tokens, formulas = ["+9eTq/Zx+bA=", "+abcd/efgh+1", "-x_9-Zq0aBc=", "-7"], ["=1+1", "+1+1", "@SUM(A1)", "+a|b!c"]
    table, changed = escaped(pa.table({"id": tokens + formulas}), every_sign=False)
    assert table["id"].to_pylist() == tokens + [f"'{id}" for id in formulas] and changed == 4
    assert codes_of(pa.array(tokens + formulas), table["id"]).tolist() == list(range(8))


@pytest.mark.parametrize("name, yes, no", [("label:float", 1, 0), ("clicked", "True", "False"), ("is_like", 1, -1)])
def test_rows_labelled_no_are_not_positive(name, yes, no, tmp_path):
    rows = read(write(tmp_path / "log", with_columns(**{name: lambda row: yes if row[2] > 4 else no})))[1]
    assert len(rows) == len(ROWS) and pairs_of(rows[rows.positive]) == sorted(row[:2] for row in ROWS if row[2] > 4)


def test_a_record_label_is_no_rating(tmp_path):
    assert not read(write(tmp_path / "log", with_columns(label=lambda row: "Motown")))[0].has_ratings


def test_unrated_rows_are_seen_and_a_log_of_mostly_such_is_asked_about(tmp_path):
    rows = read(write(tmp_path / "some", with_columns(rating=lambda row: "" if row[2] < 3 else row[2])))[1]
    assert len(rows) == len(ROWS) and rows.seen.all() and rows.positive.sum() == sum(row[2] >= 3 for row in ROWS)
    most = write(tmp_path / "most", with_columns(rating=lambda row: "" if row[2] < 5 else row[2]))
    assert "columns.rating=none" in unread(most)
    assert read(most, "min_rating=4")[1].positive.sum() == sum(row[2] == 5 for row in ROWS)


def test_a_third_column_that_is_no_rating_is_asked_about(tmp_path):
    generator = random.Random(0)
    log = write(tmp_path / "log", csv_text([(*row[:2], int(generator.paretovariate(1))) for row in ROWS], None))
    assert "columns.weight=3" in unread(log)
    assert read(log, "columns.rating=none")[1].positive.all() and read(log, "columns.weight=3")[1].weight.max() > 10


def joined(row):
    return START - 86_400 * int(row[0][1:])


def spelt(pattern):
    return lambda row: moment(row[3]).strftime(pattern)


@pytest.mark.parametrize(
    "cells",
    [
        {"offset": lambda row: -240, "utcTimestamp": spelt("%a %b %d %H:%M:%S +0000 %Y")},
        {"Zeitpunkt": spelt("%Y-%m-%d %H:%M")},
        {"account_created_at": joined, "day": spelt("%Y-%m-%d %H:%M")},
        {"birth_date": joined, "played_on": lambda row: row[3], "updated_at": lambda row: row[3] + 9},
        {"basket_id": lambda row: row[3] + 5, "when": spelt("%Y%m%d%H%M")},
    ],
    ids=lambda cells: list(cells)[-1],
)
def test_the_time_is_found_under_an_unusual_name(cells, tmp_path):
    assert sorted(read(write(tmp_path / "log", with_columns(**cells)))[1].time) == TIMES


@pytest.mark.parametrize(
    "cells, advice",
    [
        ({"t": lambda row: row[3]}, "columns.time=t or columns.time=none"),
        ({"DAY": lambda row: (row[3] - START) // 86_400}, "columns.time=DAY or columns.time=none"),
        ({"signup_date": joined}, "columns.time=signup_date or columns.time=none"),
        ({"created_at": joined, "day": spelt("%Y-%m-%d")}, "columns.time=created_at or columns.time=day"),
        ({"opened_at": spelt("%F"), "paid_at": spelt("%F")}, "columns.time=opened_at or columns.time=paid_at"),
        ({"time": spelt("%m%d")}, "time_format=%m%d or time_format=s"),
        ({"time": spelt("%y%m%d")}, "time_format=%y%m%d or time_format=s"),
        ({"time": spelt("%Y%m%d%H")}, "time_format=%Y%m%d%H or time_format=s"),
    ],
)
def test_a_doubtful_time_is_asked_about(cells, advice, tmp_path):
    assert advice in unread(write(tmp_path / "log", with_columns(**cells)))


def test_a_month_and_day_are_read_with_their_pattern(tmp_path):
    rows = read(write(tmp_path / "log", parquet(user=[1, 1], item=[1, 2], time=[229, 1101])), "time_format=%m%d")[1]
    assert [f"{moment(time // SECOND):%m-%d}" for time in sorted(rows.time)] == ["02-29", "11-01"]


@pytest.mark.parametrize(
    "marker, name", [("_delta_log/0.json", "Delta"), ("metadata/v1.metadata.json", "Iceberg"), (".hoodie/x", "Hudi")]
)
def test_a_table_with_a_log_of_its_own_is_refused_by_name(marker, name, tmp_path):
    write(tmp_path / "table" / marker, "{}")
    write(tmp_path / "table/data/dt=2024-01-01/a.parquet", parquet(user=[1], item=[2]))
    for input in ("", "table", "table/**/*.parquet", "table/data", "table/data/dt=2024-01-01"):
        assert name in unread(tmp_path / input)


@pytest.mark.parametrize(
    "names, expected",
    [
        (["books.csv", "training_courses.csv", "value_packs.csv", "test_kits.csv"], [0, 0, 0]),
        (["trains.csv", "valves.csv", "testers.csv"], [0, 0, 0]),
        (["train.txt", "valid.txt", "test_ood.txt", "users.txt"], [1, 1, 1]),
        (["train_ratings.csv", "val_ratings.csv", "test_ratings.csv"], [1, 1, 1]),
        (["train-00000-of-00002.csv", "train-00001-of-00002.csv", "validation/a.csv", "testset.csv"], [2, 1, 1]),
        (["train_toys.csv", "val_shoes.csv", "test_kits.csv"], None),
    ],
)
def test_a_given_split_is_more_than_first_letters(names, expected, tmp_path):
    for name in names:
        write(tmp_path / name, "")
    sources = find_sources(str(tmp_path))
    assert all(given_splits(sources, insisted=True).values())
    if expected is None:
        with pytest.raises(UserError, match="split=given or split=random"):
            given_splits(sources)
    else:
        assert list(map(len, given_splits(sources).values())) == expected


def test_popshift_s_own_outputs_in_the_folder_are_not_the_log(tmp_path):
    write(tmp_path / "log.csv", csv_text(ROWS))
    signature = input_signature(str(tmp_path))
    lists = {"user_id": ["a"], "item_id": ["b"], "rank": [1], "score": [0.5], "fallback": [False]}
    write(tmp_path / "top.csv", ",".join(lists) + "\na,b,1,0.5,false\n")
    write(tmp_path / "top/day=2024-01-01/top-00000-00000.parquet", parquet(**lists))
    write(tmp_path / "runs/first/manifest.json", json.dumps({"popshift": "run"}))
    write(tmp_path / "runs/first/dataset/rows.parquet", parquet(user=[1], item=[2]))
    write(tmp_path / "scores.json", json.dumps({"popular": {"test": {"users": 3}}}))
    write(tmp_path / "report.html", "<!doctype html>")
    assert pairs_of(read(tmp_path)[1]) == pairs_of(read(tmp_path / "**/*.csv")[1]) == PAIRS
    assert input_signature(str(tmp_path)) == signature
    assert "own output" in unread(tmp_path / "top.csv") and "is a popshift run" in unread(tmp_path / "runs/first")
