"""`select=` reshapes a log, reads nothing else, is bounded, and applies to later files too."""

import json

import pyarrow as pa
import pytest
from log_files import csv_text, prepared, read, sample_rows, unread, write

from distrib.data.logs import selecting
from distrib.data.logs.carried import read_more

ROWS = sample_rows()


def test_the_query_sees_all_files_with_their_numbers_and_ids_intact(tmp_path):
    for name, rows in (("a.csv", ROWS[:50]), ("b.csv", ROWS[40:])):
        write(tmp_path / name, csv_text([(f"98765{row[0][1:]}.1700000010", *row[1:]) for row in rows]))
    rows = read(tmp_path, "select=SELECT DISTINCT * FROM log WHERE rating > 4;")[1]
    expected = [(f"98765{user[1:]}.1700000010", item) for user, item, rating, _ in ROWS if rating > 4]
    assert sorted(zip(rows.user_id, rows.item_id, strict=True)) == sorted(expected)


def test_the_query_is_stored_for_later_files(tmp_path):
    def nested(rows):
        return "".join(json.dumps({"user": row[0], "cart": [{"sku": row[1]}]}) + "\n" for row in rows)

    query = "select=SELECT user, unnest(cart).sku AS item FROM log"
    dataset = prepared(write(tmp_path / "log", nested(ROWS)), tmp_path / "out", query)
    for history in (str(write(tmp_path / "new", nested([("v", "003")]))), pa.table({"user": ["v"], "item": ["003"]})):
        assert read_more(dataset, history).select([0, 1]).to_pylist() == [{"user_id": "v", "item_id": "003"}]


@pytest.mark.parametrize(
    "query, cause",
    [
        ("FROM read_csv('{other}')", "it can read that file alone"),
        ("COPY log TO '{other}'", "it must be one query"),
        ("SET enable_external_access = true; FROM '{other}'", "it must be one query"),
        ("SELECT who FROM log", "whose columns are user_id, item_id, rating, timestamp: Binder Error"),
        ("WITH RECURSIVE t(n) AS (SELECT 1 UNION ALL FROM t) SELECT max(n) FROM t", "has not ended after 1 s"),
    ],
)
def test_a_query_stays_within_its_file_and_its_time(query, cause, tmp_path, monkeypatch):
    if "RECURSIVE" in query:
        monkeypatch.setattr(selecting, "SECONDS", 1)
    log, other = (write(tmp_path / name, csv_text(ROWS)) for name in ("log.csv", "other.csv"))
    assert cause in unread(log, f"select={query.format(other=other)}")
    assert other.read_text() == csv_text(ROWS)


def test_a_query_stays_within_the_job_s_memory(tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "1000")
    query = "select=SELECT * FROM log WHERE reverse(repeat(user_id, 600000000)) <> ''"
    assert "memory" in unread(write(tmp_path / "log.csv", csv_text(ROWS)), query).lower()
