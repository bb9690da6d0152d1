"""What is in a dataset, against the same thing worked out in plain Python."""

import hashlib
import math
import random
from collections import Counter
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from dataset_views import assert_whole, built, shop_log
from log_files import (
    SECOND,
    START,
    columns_of,
    csv_text,
    from_text,
    moment,
    prepared,
    refusal,
    rows_of,
    sample_rows,
    write,
)
from test_data_pages import run_examples

from distrib import cli
from distrib.data import blocks, database
from distrib.data.ids import codes_of
from distrib.data.parts import SHUFFLED_ROW_GROUP, ParquetFile
from distrib.data.preparation import room
from distrib.data.preparation.prepare import input_signature
from distrib.data.preparation.splits import longtail_quotas
from distrib.data.prepare_options import SplitOptions
from distrib.data.tables import prepare_table

ROWS = sample_rows(400, users=40, items=60)
CLEAN = csv_text(ROWS)


@pytest.mark.parametrize("repeats", [False, True])
def test_every_file_agrees_with_the_rows(repeats, tmp_path, monkeypatch):
    generator = random.Random(1)
    log = [
        (
            int(generator.paretovariate(0.7)),
            generator.randrange(25),
            generator.randint(1, 5),
            START + generator.randrange(200),
        )
        for _ in range(600)
    ]
    unsliced = from_text(tmp_path, csv_text(log), f"repeats={repeats}").manifest
    monkeypatch.setattr(database, "BATCH_ROWS", 7)
    monkeypatch.setattr(blocks, "PILE_ROWS", 100)
    dataset = from_text(tmp_path, csv_text(log), f"repeats={repeats}")
    assert dataset.manifest == unsliced

    def split_at(time):
        return next(name for name, (_, end) in dataset.bounds.items() if time * SECOND < end)

    in_order = sorted((time * SECOND, rating, user, item, split_at(time)) for user, item, rating, time in log)
    expected = in_order if repeats else {row[2:]: row for row in in_order}.values()
    assert sorted(columns_of(dataset, "time", "rating", "user", "item", "split")) == sorted(expected)

    rows = pq.read_table(dataset.path / "rows.parquet").to_pylist()
    assert rows == sorted(rows, key=lambda row: (row["time"], row["user"], row["item"]))
    assert all(row["hit"] == (row["rating"] >= 3) for row in rows)
    for side in ("user", "item"):
        keys = [
            (min((row["split"] for row in rows if row[side] == code and row["liked"]), default=9), id)
            for code, id in enumerate(dataset.ids(side).to_pylist())
        ]
        assert keys == sorted(keys)
    assert_whole(dataset)


@pytest.mark.parametrize("unit", [1, 10**3, 10**9])
def test_events_a_second_apart_keep_their_order_and_split(unit, tmp_path):
    order = random.Random(0).sample(range(100), 100)
    dataset = from_text(tmp_path, csv_text([(n % 7, n, (START + n) * unit) for n in order], ["user", "item", "time"]))
    names = ["train"] * 80 + ["valid"] * 10 + ["test"] * 10
    assert columns_of(dataset, "item", "time", "split") == [(n, (START + n) * SECOND, names[n]) for n in range(100)]


def test_awkward_ids_stay_distinct_and_as_written(tmp_path):
    ids = [str(2**53), str(2**53 + 1), "007", "7", "NA"]
    dataset = from_text(tmp_path, csv_text([(id, 1) for id in [*ids, ""]], ["user", "item"]), "split=none")
    assert sorted(dataset.ids("user").to_pylist()) == sorted(ids)
    assert dataset.manifest["dropped"] == {"missing_user": 1}


def test_seventy_thousand_users_and_items_do_not_collide(tmp_path):
    ids = np.arange(70_000)
    table = {"user": np.tile(ids, 2), "item": np.concatenate([ids, (ids + 2**32) % 70_000])}
    dataset = prepare_table(table, tmp_path / "out", SplitOptions(split="none"))
    assert np.array_equal(dataset.indexes["train"].items.reshape(-1, 2), np.sort(table["item"].reshape(2, -1).T))
    groups = pq.read_metadata(dataset.path / "shuffled/train.parquet")
    assert max(groups.row_group(n).num_rows for n in range(groups.num_row_groups)) <= SHUFFLED_ROW_GROUP


def given(folder, train, valid, test, *arguments):
    for name, text in {"train.txt": train, "val.txt": valid, "test.txt": test}.items():
        write(folder / "log" / name, text)
    return prepared(folder / "log", folder / "out", *arguments)


@pytest.mark.parametrize("repeats, train_rows, dropped", [(False, 2, {"duplicate": 2}), (True, 4, {})])
def test_a_pair_three_times_in_train_and_once_in_test(repeats, train_rows, dropped, tmp_path):
    manifest = given(tmp_path, "1 5 5 5\n2 6\n", "1 6\n", "1 5 7\n", f"repeats={repeats}").manifest
    assert manifest["rows"] == {"train": train_rows, "valid": 1, "test": 2}
    assert manifest["dropped"] == dropped
    assert manifest["repeated_pairs"] == {"valid": 0, "test": 1}
    assert manifest["splits"]["test"] == {"liked_rows": 2, "users": 1, "items": 2, "cold_users": 0, "cold_items": 1}


def test_held_out_files_change_nothing_that_is_trained_on(tmp_path):
    train = "".join(f"{user} {' '.join(str(3 * item) for item in range(user))}\n" for user in range(2, 15))
    one = given(tmp_path / "one", train, "2 9\n", "3 12\n")
    other = given(tmp_path / "other", train, "1 1\n", "text 2 -5 text\n")
    assert (one.path / "shuffled/train.parquet").read_bytes() == (other.path / "shuffled/train.parquet").read_bytes()
    assert np.array_equal(one.indexes["train"].items, other.indexes["train"].items)
    assert [str(id) for id in one.ids("item").to_pylist()] == other.ids("item").to_pylist()[: one.num_items]


@pytest.mark.parametrize(
    "name, rows, shift, repeated",
    [("yahoo", [88_684, 36_393, 4_671], 0.506, 0), ("coat", [1_363, 553, 860], 0.228, 102)],
)
def test_the_papers_given_splits(name, rows, shift, repeated, real_data, tmp_path):
    manifest = prepared(real_data / name, tmp_path / "out").manifest
    assert list(manifest["rows"].values()) == rows
    assert manifest["kl_from_train"]["test"] == pytest.approx(shift, abs=5e-4)
    assert manifest["repeated_pairs"]["test"] == repeated


def test_temporal_never_cuts_inside_a_timestamp(tmp_path):
    rows = [(*row[:3], START + place // 30) for place, row in enumerate(ROWS)]
    dataset = from_text(tmp_path, csv_text(rows), "ratios=[7,1,2]")
    assert dataset.manifest["rows"] == {"train": 270, "valid": 60, "test": 70}
    assert all(before[1] < after[0] for before, after in pairwise(dataset.time_spans.values()))


def test_a_log_of_one_instant_has_an_empty_split(tmp_path):
    log = write(tmp_path / "log.csv", csv_text([(*row[:3], START) for row in ROWS]))
    assert "leaves valid empty" in refusal(log, tmp_path / "out")


def test_dates_choose_rows_and_cuts(tmp_path):
    arguments = ["since=2023-12-01", "until=2024-02-01T12:00:00+12:00", "cuts=[2024-01-01,2024-01-15]"]
    dataset = from_text(tmp_path, CLEAN, *arguments)
    edges = {"since": "2023-12-01", "train": "2024-01-01", "valid": "2024-01-15", "test": "2024-02-01", "until": "3"}
    expected = Counter(next(name for name, edge in edges.items() if str(moment(row[3])) < edge) for row in ROWS)
    assert dataset.manifest["rows"] | dataset.manifest["dropped"] == expected


def test_since_and_until_never_open_other_partitions(tmp_path):
    write(tmp_path / "log/dt=2024-01-01/part.parquet", "broken")
    write(tmp_path / "log/dt=2024-01-02/part.csv", "user,item\n1,2\n")
    write(tmp_path / "log/year=2024/month=1/day=3/part.parquet", "broken")
    dataset = prepared(tmp_path / "log", tmp_path / "out", "since=2024-01-02", "until=2024-01-03", "split=none")
    assert [str(moment(time // SECOND).date()) for (time,) in columns_of(dataset, "time")] == ["2024-01-02"]
    assert dataset.manifest["files_skipped"] == 2


def test_where_may_drop_most_rows_and_compares_numbers_as_numbers(tmp_path):
    lines = ["a,007,buy,10", "b,007,buy,9.5", "c,7,buy,10", ",007,view,", ",007,view,", ",007,view,"]
    text = "\n".join(["user,item,Event Type,price", *lines])
    dataset = from_text(tmp_path, text, "split=none", "where=\"Event Type\" = 'buy' AND price >= 10 AND item = '007'")
    assert columns_of(dataset, "user") == [("a",)]
    assert dataset.manifest["dropped"] == {"where": 5}


def test_random_splits_pairs_by_the_seed(tmp_path):
    twice = csv_text(ROWS + [(*row[:3], row[3] + 1) for row in ROWS])
    drawn = [
        set(columns_of(from_text(tmp_path, twice, "split=random", f"seed={n}"), "user", "item", "split"))
        for n in (0, 1)
    ]
    assert Counter(row[2] for row in drawn[0]) == {"train": 320, "valid": 40, "test": 40}
    assert drawn[0] != drawn[1]


def test_windows_halves_the_last_tenth_of_time_by_user(tmp_path):
    rows = rows_of(from_text(tmp_path, CLEAN, "split=windows"))
    first, last = rows[0]["time"], rows[-1]["time"]
    assert all((row["split"] == "train") == (10 * (row["time"] - first) < 9 * (last - first)) for row in rows)
    valid, test = ({row["user"] for row in rows if row["split"] == name} for name in ("valid", "test"))
    assert not valid & test and abs(len(valid) - len(test)) <= 1
    assert all(row["liked"] for row in rows)


def test_weekend_follows_the_time_zone(tmp_path):
    dataset = from_text(tmp_path, CLEAN, "split=weekend", "timezone=Asia/Shanghai")
    for time, split in columns_of(dataset, "time", "split"):
        assert (moment(time // SECOND + 8 * 3600).weekday() >= 5) == (split == "test")
    assert dataset.manifest["rows"]["train"] / dataset.manifest["rows"]["valid"] == pytest.approx(6, abs=0.1)


def test_longtail_test_sets_have_their_shapes(tmp_path):
    sizes = np.round(1500 * 0.97 ** np.arange(50)).astype(int)
    table = {"user": np.concatenate([np.arange(size) for size in sizes]), "item": np.repeat(np.arange(50), sizes)}
    dataset = prepare_table(table, tmp_path / "out", SplitOptions(split="longtail"))
    assert dataset.splits == ("train", "valid", "test_gamma200", "test_gamma10", "test_gamma2")
    counts = {name: np.diff(index.item_offsets) for name, index in dataset.indexes.items()}
    assert np.array_equal(sum(counts.values()), sizes)
    assert counts["train"].sum() / counts["valid"].sum() == pytest.approx(6, abs=0.05)
    train = (counts["train"] + 1) / (counts["train"].sum() + 50)
    for gamma in (200, 10, 2):
        shape, test = gamma ** (-np.arange(50) / 49), counts[f"test_gamma{gamma}"]
        assert np.abs(test - 0.1 * sizes.sum() * shape / shape.sum()).max() <= 1
        shift = sum(p * math.log(p * (test.sum() + 50) / (n + 1)) for p, n in zip(train, test, strict=True))
        assert dataset.manifest["kl_from_train"][f"test_gamma{gamma}"] == pytest.approx(shift)


@pytest.mark.parametrize(
    "split, digest", [("windows", "ed4c792fb1da"), ("weekend", "c699c1652245"), ("longtail", "9485fc156140")]
)
def test_the_papers_splits_and_their_shuffle_are_those_of_the_published_results(split, digest, tmp_path, monkeypatch):
    monkeypatch.setattr(blocks, "PILE_ROWS", 5000)
    dataset, found = (
        built(tmp_path, shop_log(users=900, items=300, rows=24_000), split=split, min_count=15),
        hashlib.sha256(),
    )
    for file in map(ParquetFile, [dataset.path / "rows.parquet", *dataset.shuffled_files(dataset.splits)]):
        for batch in file.batches([name for name in ("user", "item", "time", "split") if name in file.names]):
            found.update(np.stack(list(batch.values()), axis=1).tobytes())
        found.update(b"" if "split" in file.names else repr(file.sizes).encode())
    assert found.hexdigest()[:12] == digest and dataset.keys("user") is None


def test_a_full_disk_is_refused_before_the_work(tmp_path, monkeypatch):
    log = write(tmp_path / "log.csv", CLEAN)
    monkeypatch.setattr(room.shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    assert "401 rows takes at least" in refusal(log, tmp_path / "out")
    assert "400 rows takes at least" in refusal(log, tmp_path / "out", "where=rating > 0")


def test_duckdb_follows_the_jobs_memory_and_temporary_folder(tmp_path, monkeypatch):
    query = "SELECT current_setting('memory_limit'), current_setting('temp_directory')"
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "2048")
    (tmp_path / "job").mkdir()
    for folder in ("own", "job"):
        monkeypatch.setenv("TMPDIR", str(tmp_path / "job") * (folder == "job"))
        with database.open_database(tmp_path / "own") as session:
            limit, spill = session.row(query)
        assert limit == "768.0 MiB" and Path(spill).parent == tmp_path / folder and not Path(spill).exists()


def test_longtail_shrinks_when_the_tail_runs_out():
    sizes = np.array([10**7] * 49 + [10**5])
    quotas = longtail_quotas(sizes)
    assert quotas[:, -1].sum() == pytest.approx(sizes[-1], abs=3) and (quotas.sum(axis=0) <= sizes).all()
    assert quotas[:, 0] / quotas[:, -1] == pytest.approx([200, 10, 2], rel=1e-3)


def test_min_count_repeats_until_stable(tmp_path):
    core = [(user, item) for user in "ab" for item in "xy"]
    chain = [("c", "x"), ("c", "p"), ("d", "p"), ("d", "q"), ("e", "x"), ("e", "x")]
    dataset = from_text(tmp_path, csv_text(core + chain, ["user", "item"]), "min_count=2", "split=none")
    assert columns_of(dataset, "user", "item") == core
    assert dataset.manifest["dropped"] == {"min_count": 6}


@pytest.mark.parametrize(
    "ratings, arguments, liked",
    [
        ([0, 5, 6, 10], [], [6, 10]),
        ([0, 1], [], [1]),
        ([-1, 0, 1], [], [1]),
        ([0, 0], [], [0, 0]),
        ([3.6, 3.7, 5], ["min_rating=3.7"], [3.7, 5]),
    ],
)
def test_which_ratings_are_liked(ratings, arguments, liked, tmp_path):
    text = csv_text([(1, item, rating) for item, rating in enumerate(ratings)], ["user", "item", "rating"])
    rows = rows_of(from_text(tmp_path, text, "split=none", *arguments))
    assert len(rows) == len(ratings)
    assert [row["rating"] for row in rows if row["liked"]] == pytest.approx(liked)


def test_written_splits_prepare_back_into_the_same_rows(tmp_path):
    dataset = from_text(tmp_path, csv_text([(*row[:3], row[3] * SECOND + 1) for row in ROWS]))
    cli.main(["splits", f"data={dataset.path}", f"out={tmp_path / 'splits'}"])
    names = ["user", "item", "split", "liked", "time", "rating"]
    again = prepared(tmp_path / "splits", tmp_path / "again", "min_rating=3")
    assert columns_of(again, *names) == columns_of(dataset, *names)


def test_the_signature_notices_a_changed_log(tmp_path):
    log = write(tmp_path / "log/a.csv", CLEAN).parent
    before = input_signature(str(log))
    write(log / "_SUCCESS", "")
    assert input_signature(str(log)) == before
    write(log / "a.csv", CLEAN + "u1,1,1,1\n")
    assert input_signature(str(log)) != before


def test_outside_ids_find_their_codes():
    ids = ["7", "007", "a, b", "99999999999999999999"]
    assert codes_of(pa.array([5, 7]), ids).tolist() == [1, -1, -1, -1]
    assert codes_of(pa.array(["007", "7", "a, b"]), [*ids, 7]).tolist() == [1, 0, 2, -1, 1]
    assert codes_of(pa.array([5, 7]), np.array([7, 6], np.int32)).tolist() == [1, -1]
    assert codes_of(pa.array([5, 7]), []).tolist() == []
    many, few = pa.array(range(100, 0, -1)), ["99", "x", "99", "007", "0"]
    assert codes_of(many, few).tolist() == [1, -1, 1, -1, -1]
    assert codes_of(many, few, loosely=True).tolist() == [1, -1, 1, 93, -1]


def test_the_examples_of_the_datasets_page(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "ratings.csv", CLEAN)
    run_examples("datasets.md")
    assert len(pq.read_table("splits/test.parquet")) == 40
