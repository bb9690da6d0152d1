"""Forgetting takes exactly those who are listed, and lasts."""

import pyarrow.parquet as pq
import pytest
from dataset_views import DAY, START, logged
from log_files import csv_text, from_text, write

from distrib.data.preparation.extend import extend
from distrib.errors import UserError

HEADER = ["user", "item", "timestamp"]
USERS = ["aB3x", "Ab3X", "007", "7", "7.0", "stayer"]
ROWS = [(user, f"i{item}", START + item) for user in USERS for item in range(3)]


@pytest.fixture
def after(tmp_path_factory):
    def night(dataset, rows=None, forget=None):
        folder = tmp_path_factory.mktemp("night")
        log = rows and str(write(folder / "day.csv", csv_text(rows, HEADER)))
        ids = forget and str(write(folder / "ids.txt", "\n".join(forget)))
        return extend(dataset, dataset.splits, log, folder / "dataset", forget_users=ids, night="judged")

    return night


def users_of(dataset):
    return set(dataset.ids("user").to_pylist())


def on_day(number, *users):
    return [(user, f"new{number}", START + number * DAY) for user in (*users, "stayer", "7")]


def test_neither_the_list_nor_the_log_again_touches_anyone_else(tmp_path, after):
    gone, dataset = ["aB3x", "007", "7.0"], from_text(tmp_path, csv_text(ROWS, HEADER), "split=none", "repeats=true")
    for step in ({"forget": gone}, {"forget": gone}, {"rows": ROWS}):
        dataset = after(dataset, **step)
        assert sorted(logged(dataset, "user", "item")) == sorted(row[:2] for row in ROWS if row[0] not in gone)
    assert dataset.manifest["dropped"]["forgotten"] == 9
    for path in (path for path in dataset.path.rglob("*") if path.is_file()):
        assert b"aB3x" not in (str(pq.read_table(path)).encode() if path.suffix == ".parquet" else path.read_bytes())


def test_the_last_hours_stay_out_too_and_a_later_visit_is_a_new_start(tmp_path, after):
    dataset = after(from_text(tmp_path, csv_text(ROWS, HEADER), "split=none"), forget=["aB3x"])
    dataset = after(dataset, on_day(1, "aB3x"))
    assert "aB3x" not in users_of(dataset)
    dataset = after(dataset, [*ROWS, *on_day(1, "aB3x"), *on_day(2, "aB3x")])
    assert [item for user, item in logged(dataset, "user", "item") if user == "aB3x"] == ["new2"]


def test_ids_that_match_nobody_are_reported(tmp_path, after, caplog):
    rows = [(user, item, START) for user in (7, 8, 9) for item in "ab"]
    dataset = from_text(tmp_path, csv_text(rows, HEADER), "split=none")
    forgot = after(dataset, [(5, "a", START + 1), (9, "c", START + 1)], forget=["007", "8.0", "5"])
    assert users_of(forgot) == {7, 9} and forgot.manifest["update"]["unmatched_ids"] == 1
    assert "1 of the 3 ids to forget match no user as they are written: '007'" in caplog.text
    with pytest.raises(UserError, match="match no user"):
        after(dataset, forget=["007"])


def test_a_held_night_forgets_them_too(tmp_path, after):
    dataset = from_text(tmp_path, csv_text(ROWS, HEADER), "split=none")
    dataset = after(dataset, [(user, f"x{item}", START + 900 * DAY) for user in USERS for item in range(2)])
    held = pq.read_table(after(dataset, forget=["aB3x"]).path / "held.parquet")
    assert set(held["user_id"].to_pylist()) == set(USERS[1:])


def test_a_list_that_comes_with_a_held_night_also_covers_the_next(tmp_path, after):
    dataset = from_text(tmp_path, csv_text(ROWS, HEADER), "split=none")
    ahead = [(user, f"x{item}", START + 900 * DAY) for user in USERS[1:] for item in range(2)]
    dataset = after(after(dataset, ahead, forget=["aB3x"]), on_day(1, "aB3x"))
    assert "aB3x" not in users_of(dataset)
    # Nor does another user's time keep them out.
    assert "aB3x" in users_of(after(dataset, on_day(2, "aB3x")))


def test_their_own_stray_time_stays_out(tmp_path, after):
    rows = [(f"u{user}", item, START + 60 * user) for user in range(60) for item in "ab"]
    rows.append(("u1", "c", START + 3650 * DAY))
    dataset = after(from_text(tmp_path, csv_text(rows, HEADER), "split=none"), on_day(1), forget=["u1"])
    assert "u1" not in users_of(after(dataset, rows))


def test_a_day_in_another_case_is_neither_learnt_twice_nor_brings_anyone_back(tmp_path, after):
    rows = [(f"u{user}", item, START + 60 * user) for user in range(8) for item in "ab"]
    upper = [(f"U{user}", "c", START + DAY) for user in range(4)]
    dataset = after(after(from_text(tmp_path, csv_text(rows, HEADER), "split=none"), upper), forget=["u1"])
    caught_up = after(dataset, [*rows, *upper])
    assert users_of(caught_up) == users_of(dataset) and not caught_up.manifest["update"]["new_rows"]
