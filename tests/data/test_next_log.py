"""A dataset's next log is read as its first was."""

import tempfile
from pathlib import Path

import pyarrow as pa
import pytest
from log_files import SECOND, START, csv_text, from_text, moment, sample_rows, write

from distrib.data.database import open_database, scratch_database
from distrib.data.logs.carried import read_more, read_next
from distrib.errors import UserError

ROWS = [(int(user[1:]), *rest) for user, *rest in sample_rows()]
LATER = START + 10**7


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    """Integer users and zero-padded items, with a filter on a fifth column."""
    text = csv_text([(*row, "web") for row in ROWS], ["user_id", "movieId", "rating", "timestamp", "source"])
    return from_text(tmp_path_factory.mktemp("first"), text, "since=2023-12-01", "where=source = 'web'")


def next_rows(dataset, location):
    with tempfile.TemporaryDirectory() as scratch, open_database(Path(scratch)) as database:
        log = read_next(database, dataset, location if isinstance(location, pa.Table) else str(location))
        assert log.columns == dataset.manifest["columns"]
        return database.rows("SELECT user_id, item_id, time // 1000000000, rating FROM log ORDER BY ALL")


def day(*rows, header="user_id,movieId,rating,timestamp,source\n"):
    return header + "".join(f"{user},{item},4,{LATER},web\n" for user, item in rows)


@pytest.mark.parametrize(
    "text",
    [
        day((1, "007"), (99, "new")),
        day((1, "007"), (99, "new"), header=""),
        day((1, "007"), (99, "new"), header="user,item_id,stars,ts,source\n"),
        day((1.0, 7), (99.0, "new")),
        day((" 1", "7.0"), ("099", "new")) + f"2,001,4,{START},web\n2,001,4,{LATER},app\n",
    ],
    ids=["same", "no header", "usual names", "floats", "padded and filtered"],
)
def test_a_day_has_the_first_log_s_ids_and_filters(text, first, tmp_path):
    assert next_rows(first, write(tmp_path / "day", text)) == [("1", "007", LATER, 4), ("99", "new", LATER, 4)]


@pytest.mark.parametrize("text", [None, "", day(), day((1, 2)).replace("web", "app")])
def test_a_day_may_be_empty(text, first, tmp_path):
    write(tmp_path / ("_SUCCESS" if text is None else "day.csv"), text or "")
    assert next_rows(first, tmp_path) == [] and not len(read_more(first, str(tmp_path)))


@pytest.mark.parametrize(
    "text, expected",
    [
        (day((1, 2)).replace("user_id", "session_id"), "has 'session_id' where the run's log has 'user_id'"),
        ("user_id,movieId,rating,source\n1,2,4,web\n", "has no time column"),
        (day((1, 2)).replace(str(LATER), "01/02/2024"), "cannot be told; write it as the run's first log was"),
    ],
)
def test_a_day_that_does_not_continue_the_log_is_refused(text, expected, first, tmp_path):
    with pytest.raises(UserError, match=expected) as caught:
        next_rows(first, write(tmp_path / "day", text))
    assert "columns." not in str(caught.value)


def test_columns_without_names_and_the_order_of_dates_are_not_guessed_again(tmp_path):
    text = csv_text([(item, user, f"{moment(time):%d/%m/%Y}", "x") for user, item, _, time in ROWS], None)
    dataset = from_text(tmp_path, text, "columns.user=2", "columns.item=1", "columns.time=3")
    rows = next_rows(dataset, write(tmp_path / "day", "book,1,01/03/2024,x\n002,1,01/03/2024,x\n"))
    assert [(*row[:2], f"{moment(row[2]):%B}") for row in rows] == [("1", "002", "March"), ("1", "book", "March")]
    history = read_more(dataset, pa.table({"user_id": ["new"], "item_id": [2]}))
    assert history.select([0, 1]).to_pylist() == [{"user_id": "new", "item_id": "002"}]


def test_a_history_needs_only_users_and_items_and_keeps_its_order(first, tmp_path):
    pairs = [(f"visitor {place % 7}", f"{place * 7919 % 30:03}") for place in range(5000)] + [("001", "001")]
    history = read_more(first, str(write(tmp_path / "history", csv_text(pairs, ["user_id", "item_id"]))))
    assert history.column_names == ["user_id", "item_id", "liked", "weight", "hit", "seen"]
    assert [(row["user_id"], row["item_id"], row["liked"]) for row in history.to_pylist()] == [
        (*pair, True) for pair in pairs
    ]
    rated = {"user_id": [1.0, 1.0], "item_id": ["1", "2"], "rating": [1, 5], "timestamp": [LATER, LATER]}
    assert read_more(first, pa.table(rated)).select(["user_id", "item_id", "liked", "time"]).to_pylist() == [
        {"user_id": "1", "item_id": item, "liked": liked, "time": LATER * SECOND}
        for item, liked in [("001", False), ("002", True)]
    ]


def test_a_new_event_is_pointed_out_where_all_count_alike(tmp_path):
    dataset = from_text(tmp_path, csv_text([(*row[:2], "view") for row in ROWS], ["user", "item", "event"]))
    day = pa.table({"user": [1, 1, 1], "item": ["001", "002", "003"], "event": ["view", "share", "dislike"]})
    with scratch_database() as database:
        assert "had no 'dislike', 'share'" in read_next(database, dataset, day).notes[0]
        assert database.rows("SELECT positive FROM log ORDER BY item_id") == [(True,), (True,), (False,)]
