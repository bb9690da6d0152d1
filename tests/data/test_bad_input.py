"""Input that is wrong, or could be read in two ways, is named and never guessed at."""

import gzip
import signal
import subprocess
import sys
import threading
import time

import pyarrow as pa
import pytest
from log_files import START, csv_text, from_text, parquet, prepared, refusal, sample_rows, write

from distrib.data.database import open_database
from distrib.data.limits import MAX_ID_BYTES, MAX_LINE_CHARACTERS
from distrib.data.preparation import coding
from distrib.errors import UserError

ROWS = sample_rows()
CLEAN = csv_text(ROWS)


def with_line(number, text):
    lines = CLEAN.splitlines()
    return "\n".join([*lines[: number - 1], text, *lines[number - 1 :]]) + "\n"


FILES = {
    "short-row.csv": (with_line(40, "u1,5"), "line 40: expected 4 columns, found 2"),
    "long-row.csv": ("A title\n\n" + with_line(40, "u1,5,3,1700000000,9"), "line 42: expected 4 columns"),
    "short-row.txt": (with_line(40, "u1,5").replace(",", " ").partition("\n")[2], "line 39: expected 4"),
    "open-quote.csv": (with_line(40, 'u1,"5,3,1700000000'), "line 40"),
    "cut.csv": (CLEAN[:-3], "line 121: the file ends in the middle of a time"),
    "cut.csv.gz": (gzip.compress(CLEAN.encode())[:-40], "truncated"),
    "cut.csv.zst": (pa.compress(CLEAN.encode(), "zstd", asbytes=True)[:-40], "truncated"),
    "cut.parquet": (parquet(user=[1], item=[2])[:-9], "truncated"),
    "cut.jsonl": ('{"user": 1, "item": 2}\n{"user": 1, "item": 3}\n{"user": 1, "it\n', "line 3: malformed JSON"),
    "array.json": ('[{"user": 1, "item": 2},\n{"user": 1, "it', "truncated"),
    "python.json": ("{'user': 1, 'item': 2}\n", "line 1: malformed JSON; this is not JSON"),
    "book.xlsx": (b"PK", "save it as CSV"),
    "latin.csv": ("user,item\nZoë,1\n".encode("cp1252"), "encoding="),
    "empty.csv": ("", "is empty"),
    "header.csv": ("user,item\n", "has no rows"),
    "one-column.csv": ("user\n1\n2\n", "one column"),
    "one-item.csv": ("user,item\n" + "".join(f"{user},shop\n" for user in range(30)), "only one item in 'item'"),
    "no-user.csv": ("a,b\n1,2\n", "columns.user=a columns.item=b (its first row is 1, 2)"),
    "two-items.csv": ("user,movie_id,product_id\n1,2,3\n", "columns.item=movie_id or columns.item=product_id"),
    "three-ids.csv": ("11,200,3000\n11,300,4000\n", "columns.rating=none or columns.weight=3"),
    "four-ids.csv": ("11,200,3000,70\n11,300,4000,80\n", "columns.user=1"),
    "saved-index.csv": ("0,55,3\n1,55,4\n2,66,3\n", "columns.user=2 columns.item=3"),
    "item-first.csv": ("0132793040,A1B2C3D4E5F6G7,5\nB00ABCDEFG,A9B8C7D6E5F4G3,4\n", "columns.user=2 columns.item=1"),
    "table-or-lists.txt": ("1 5 3\n2 6 4\n", "format=delimited or format=lists"),
    "day-month.csv": ("user,item,date\n1,2,01/02/2024\n", "time_format=day_first"),
    "both-orders.csv": ("user,item,date\n1,2,13/02/2024\n1,3,02/13/2024\n", "'13/02/2024' has the day first"),
    "two-units.csv": (with_line(9, f"u1,5,3,{START}000"), "epoch s and some like epoch ms"),
    "year-first.csv": ("user,item,date\n1,2,24-01-05\n1,3,24-02-20\n", "may begin with the year"),
    "half-named.csv": ("user,thing\nann,hat\n", "columns.item=thing"),
    "baskets.jsonl": ('{"user": 1, "item": [1, 2]}\n', "holds lists or records"),
    "serial.csv": ("user,item,date\n1,2,45321\n", "time_format=spreadsheet"),
    "words.csv": ("user,item,time\n1,2,soon\n1,3,later\n1,4,1700000000\n", "2 of 3 rows cannot be used"),
    "float-ids.parquet": (parquet(user=[2.0**53], item=[1]), "cannot be exact ids"),
    "list-ids.parquet": (parquet(user=[1], item=[[1, 2]]), "holds lists or records"),
    "long-id.csv": (f"user,item\n{'x' * (MAX_ID_BYTES + 1)},1\n", "limit of 1,024 bytes"),
    "long-line.csv": (f"user,item\n1,{'x' * MAX_LINE_CHARACTERS}\n", "line 2: longer than the limit"),
    "wide.csv": ("user,item" + ",x" * 5000 + "\n", "the limit is 4,096"),
}


@pytest.mark.parametrize("name", FILES)
def test_a_bad_file_is_named(name, tmp_path):
    content, expected = FILES[name]
    message = refusal(write(tmp_path / name, content), tmp_path / "out")
    assert name in message
    assert expected in message


@pytest.mark.parametrize(
    "argument, expected",
    [
        ("columns.user=shopper", "there is no column 'shopper'"),
        ("where=rating >", "is not an SQL condition"),
        ("where=true; DROP TABLE log", "is not an SQL condition"),
        ("where=price > 3", "whose columns are user_id, item_id"),
        ("where=rating > 9", "where= left none of 120 rows"),
        ("since=yesterday", "is not a date"),
        ("timezone=Mars/Olympus", "is not a zone"),
        ("time_format=weeks", "is not one of"),
        ("encoding=klingon", "is not a text encoding"),
        ("ratios=[8,2]", "three positive numbers"),
        ("cuts=[2030-01-01,2031-01-01]", "leaves valid empty"),
        ("min_count=100", "leaves no rows"),
        ("min_rating=1e300", "must be at most"),
        ("quote=ab", "not one punctuation mark"),
        ("min_rating=6", "lower min_rating"),
        ("split=given", "has none for train"),
        ("split=longtail", "at least 50 items"),
    ],
)
def test_a_bad_option_is_named(argument, expected, tmp_path):
    assert expected in refusal(write(tmp_path / "log.csv", CLEAN), tmp_path / "out", argument)


@pytest.mark.parametrize("argument", ["split=temporal", "split=weekend", "since=2024-01-01", "min_rating=3"])
def test_an_option_that_needs_a_column_says_so(argument, tmp_path):
    assert " needs " in refusal(write(tmp_path / "log.csv", "user,item\n1,2\n"), tmp_path / "out", argument)


@pytest.mark.parametrize("other", ["user_id,item_id,rating\n1,2,3\n", f"session,item_id,rating,time\n1,2,3,{START}\n"])
def test_files_that_do_not_join_are_both_named(other, tmp_path):
    write(tmp_path / "log/a.csv", CLEAN)
    write(tmp_path / "log/b.csv", other)
    message = refusal(tmp_path / "log", tmp_path / "out")
    assert "a.csv" in message and "b.csv" in message


def test_a_few_bad_values_are_dropped_counted_and_placed(tmp_path, capsys):
    bad = [f"u1,a,great,{START}", "u1,b,3,2024-02-31", f"u1,c,NaN,{START}", "u1,d,3,", f"u1, ,3,{START}"]
    dropped = from_text(tmp_path, with_line(10, "\n".join(bad))).manifest["dropped"]
    reasons = ["unreadable_rating", "unreadable_time", "missing_time", "missing_item"]
    assert dropped == dict.fromkeys(reasons, 1)
    printed = capsys.readouterr().out
    assert "log.csv, line 10: the rating 'great'" in printed
    assert "log.csv, line 11: the time '2024-02-31'" in printed


def test_likely_accidents_are_kept_and_pointed_out(tmp_path, capsys):
    dataset = from_text(tmp_path, with_line(10, "u1 ,1.23457E+11,3,0"))
    assert not dataset.manifest["dropped"]
    printed = capsys.readouterr().out
    assert "'u1 ' is not the same as 'u1'" in printed
    assert "a spreadsheet has rounded" in printed


def test_too_many_ids_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(coding, "MAX_IDS", 10)
    assert "15 users; the limit is 10" in refusal(write(tmp_path / "log.csv", CLEAN), tmp_path / "out")


def test_an_endless_line_is_refused_without_unpacking_it(tmp_path):
    sixty_four_gigabytes = gzip.compress(b"x" * 2**24) * 4096
    started = time.monotonic()
    assert "line 1: longer" in refusal(write(tmp_path / "log.csv.gz", sixty_four_gigabytes), tmp_path / "out")
    assert time.monotonic() - started < 10


def test_ctrl_c_inside_a_query_is_an_interrupt(tmp_path):
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt), open_database(tmp_path) as database:
            threading.Timer(0.05, signal.raise_signal, [signal.SIGINT]).start()
            database.value("SELECT sum(hash(range)) FROM range(2000000000)")
    finally:
        signal.signal(signal.SIGINT, previous)


def test_nothing_that_exists_is_replaced(tmp_path):
    dataset = from_text(tmp_path, CLEAN)
    inside = write(dataset.path / "log.csv", CLEAN)
    with pytest.raises(UserError, match="overwrite=true"):
        prepared(tmp_path / "log.csv", dataset.path)
    prepared(inside, dataset.path, "overwrite=true")
    with pytest.raises(UserError, match="not a popshift dataset"):
        prepared(tmp_path / "log.csv", write(tmp_path / "notes/todo.txt", "").parent, "overwrite=true")
    assert inside.read_text() == CLEAN


def test_a_killed_prepare_leaves_no_dataset_and_imports_no_torch(tmp_path):
    log, out = write(tmp_path / "log.csv", CLEAN), tmp_path / "out"
    script = """
import os, sys
from distrib import cli
from distrib.commands import download, splits, synth
from distrib.data import ids, tables
from distrib.data.preparation import assemble
from distrib.data.preparation import extend
assert "torch" not in sys.modules
assemble.Assembly.finish = lambda *_: os.kill(os.getpid(), 9)
cli.main(sys.argv[1:])
"""
    assert subprocess.run([sys.executable, "-c", script, "prepare", f"input={log}", f"out={out}"]).returncode == -9
    assert not out.exists()
    prepared(log, out)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["log.csv", "out"]
    assert log.read_text() == CLEAN
