"""A dataset continued by `update`."""

import shutil
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
from dataset_views import DAY, START, assert_whole, built, learnt, logged, shop_log, written
from log_files import SECOND, from_text, write
from support import all_histories, popshift

import distrib
from distrib import files
from distrib.data import blocks
from distrib.data.dataset import Dataset
from distrib.data.history import History
from distrib.data.preparation import histories, indexes, parent
from distrib.data.preparation.extend import extend
from distrib.errors import UserError
from distrib.runs.run import Run

LATER = START + 101 * DAY


def extended(dataset, folder, *logs, learnt_splits=None, **options):
    log = (
        str(write(folder / "new.csv", logs[0])) if isinstance(logs[0], str) else written(folder / "new.parquet", *logs)
    )
    return extend(dataset, learnt_splits or dataset.splits, log, folder / "extended", **options)


def rated_log(seed, first_day, days, rows, ids, timed=True):
    """With ids that are only disliked for a while, so that their codes move."""
    random = np.random.default_rng(seed)
    log = {side: (ids * random.random(rows) ** 3).astype(int) for side in ("user", "item")}
    log["rating"] = random.integers(1, 6, rows).astype(float)
    return log | ({"timestamp": START + first_day * DAY + random.integers(days * DAY, size=rows)} if timed else {})


@pytest.mark.parametrize("repeats, timed", [(False, True), (True, True), (False, False), (True, False)])
@pytest.mark.usefixtures("several_cores")
def test_nights_add_rows_link_the_old_files_and_know_their_input_again(repeats, timed, tmp_path, monkeypatch):
    monkeypatch.setattr(blocks, "PILE_ROWS", 150)
    # The first dataset is held in memory, and the last is not.
    monkeypatch.setattr(blocks, "MOST_HELD", 450)
    monkeypatch.setattr(indexes, "_MERGED_AT_ONCE", 150)
    logs = [
        rated_log(0, 0, 50, 400, 150, timed),
        rated_log(1, 50, 1, 100, 200, timed),
        rated_log(2, 51, 1, 60, 250, timed),
    ]
    first = dataset = built(tmp_path, logs[0], repeats=repeats)
    for night, log in enumerate(logs[1:]):
        old, splits = dataset, dataset.splits[: 1 if night == 0 else None]
        dataset = extended(old, tmp_path / str(night), log, learnt_splits=splits)
        assert dataset.splits == (("train", "unlearnt", "new") if night == 0 else ("train", "new"))
        assert learnt(dataset, ["train"]) == learnt(old, splits)
        columns = ["user", "item", "rating", "liked"]
        assert sorted(logged(dataset, *columns, splits=dataset.splits[:-1])) == sorted(logged(old, *columns))
        if timed or repeats:
            assert {*logged(dataset, "user", "item", splits=["new"])} == {*zip(log["user"], log["item"], strict=True)}
        assert dataset.manifest["update"]["new_users"] == dataset.num_users - old.num_users > 0
        assert_whole(dataset)
    assert (dataset.path / "parts/0/rows.parquet").samefile(first.path / "rows.parquet")
    for name, again in {"day": logs[-1:], "all": logs}.items():
        same = extended(dataset, tmp_path / name, *again)
        assert same.manifest["rows"]["new"] == 0
        assert learnt(same, same.splits) == learnt(dataset, dataset.splits)


def test_an_empty_day_changes_nothing(tmp_path):
    old = built(tmp_path, shop_log(rows=500))
    new = extended(old, tmp_path, "user,item,timestamp\n")
    assert new.manifest["update"]["new_rows"] == 0
    assert learnt(new, new.splits) == learnt(old, old.splits)
    after = extended(new, tmp_path / "after", {"user": 1, "item": 1, "timestamp": LATER})
    assert logged(after, "user", "item", "liked", splits=["new"]) == [(1, 1, True)]
    assert_whole(after)


def test_repeats_without_times_add_up_unless_they_are_a_whole_earlier_log(tmp_path):
    old = built(tmp_path, {"user": np.arange(20), "item": np.arange(20) % 2}, repeats=True, split="none")
    new = extended(old, tmp_path, {"user": np.arange(12), "item": np.arange(12) % 2})
    assert new.manifest["rows"] == {"train": 20, "new": 12}


def test_many_parts_are_written_as_one(tmp_path, monkeypatch):
    monkeypatch.setattr(parent, "MOST_PARTS", 2)
    logs = [rated_log(seed, 0, 1, 60, 50, timed=False) for seed in range(3)]
    dataset = extended(built(tmp_path, logs[0], repeats=True), tmp_path / "one", logs[1])
    dataset = extended(dataset, tmp_path / "two", logs[2])
    assert len(dataset.parts) == 1 and dataset.manifest["rows"] == {"train": 120, "new": 60}
    assert_whole(dataset)
    assert extended(dataset, tmp_path / "again", logs[2]).manifest["rows"] == {"train": 180, "new": 0}


def test_a_catalogues_items_come_last_and_move_up_when_they_sell(tmp_path):
    catalog = write(tmp_path / "items.csv", "item_id,colour\n" + "".join(f"{item},c{item % 3}\n" for item in range(12)))
    old = built(tmp_path, {"user": np.arange(30) % 7, "item": np.arange(30) % 10}, split="none", catalog=str(catalog))
    assert sorted(History(old, ["train"]).rankable) == [*range(12)] and History(old, ["train"]).num_items == 10
    new = extended(old, tmp_path, {"user": 1, "item": [11, 20]})
    assert new.ids("item").to_pylist() == [*range(10), 11, 20, 10] and new.manifest["update"]["new_items"] == 2
    assert sorted(History(new, ["train"]).rankable) == [*range(11), 12]
    assert_whole(new)


def test_the_whole_log_does_not_bring_back_what_min_count_dropped(tmp_path):
    log = shop_log(rows=3000)
    dataset = built(tmp_path, log, min_count=5)
    for night in range(2):
        dataset = extended(dataset, tmp_path / str(night), log, {"user": 1, "item": night, "timestamp": LATER})
        assert (
            logged(dataset, "user", "item", splits=["new"]) == [(1, night)] and dataset.manifest["dropped"]["min_count"]
        )


def test_a_later_dislike_stands_and_leaves_the_codes_alone(tmp_path):
    old = from_text(tmp_path, "user,item,rating\n1,1,5\n2,2,5\n2,3,5\n3,3,4\n", "split=none")
    new = extended(old, tmp_path, "user,item,rating\n1,1,1\n2,3,1\n")
    after = extended(new, tmp_path / "after", "user,item,rating\n")
    assert after.indexes["train"].liked.tolist() == [False, True, False, True]
    for history in (History(new, new.splits), History(after, ["train"])):
        # The first user has no other like.
        assert after.ids("item").take(all_histories(history).items).to_pylist() == [1, 2, 3]
        assert all_histories(history).lengths.tolist() == [1, 1, 1]


def test_a_history_takes_no_like_dislike_or_weight_from_a_later_split(tmp_path):
    header, options = "user,item,rating,amount,time\n", ["split=none", "min_rating=3", "columns.weight=amount"]
    rows = "".join(f"1,{item},5,{amount},{LATER + item}\n" for item, amount in ((1, 2), (2, 1), (3, 1), (4, 1)))
    old = from_text(tmp_path, header + rows, *options)
    later = f"1,1,5,1,{LATER + 11}\n1,2,1,1,{LATER + 12}\n1,3,5,2,{LATER + 13}\n2,4,5,1,{LATER + 14}\n"
    new = extended(old, tmp_path, header + later)

    def found(splits):
        histories = History(new, splits).of_users(np.array([1, 0, -1]))
        weights = (histories.weights / histories.weights.min()).round(3)
        return histories.lengths.tolist(), new.ids("item").take(histories.items).to_pylist(), weights.tolist()

    assert found(["train", "new"]) == ([1, 3, 0], [4, 4, 1, 3], [1, 1, 2, 2])
    assert found(["train"]) == ([0, 4, 0], [1, 2, 3, 4], [2, 1, 1, 1])


def drop_histories(path):
    """As in a dataset from before they were stored."""
    shutil.rmtree(path / "histories")
    files.record_files(path)


@pytest.mark.parametrize("is_stored", [True, False])
def test_histories_are_not_read_from_a_dataset_that_took_the_place_of_their_own(is_stored, tmp_path):
    path = built(tmp_path / "old", shop_log(users=5, items=5, rows=50)).path
    expected = all_histories(History(Dataset(path), ["train"])).items.tolist()
    if not is_stored:
        drop_histories(path)
    history = History(Dataset(path), ["train"])
    other = built(tmp_path / "new", shop_log(users=30, items=20, rows=600))
    shutil.rmtree(path)
    other.path.rename(path)
    assert all_histories(history).items.tolist() == expected


@pytest.mark.parametrize("is_stored", [True, False])
def test_late_rows_and_finer_times_take_their_places_in_the_histories(is_stored, tmp_path, monkeypatch):
    monkeypatch.setattr(histories, "_MERGED_AT_ONCE", 100)
    path = built(tmp_path, rated_log(0, 0, 50, 400, 60), repeats=True).path
    assert Dataset(path).histories["time"].array().dtype == np.uint32
    if not is_stored:
        drop_histories(path)
    assert_whole(Dataset(path))
    late = rated_log(1, 40, 12, 100, 80)
    dataset = extended(Dataset(path), tmp_path, late | {"timestamp": late["timestamp"] + 0.5})
    assert (dataset.histories["time"].array() % SECOND).any()
    assert_whole(dataset)


def test_without_repeats_a_pair_counts_once_over_all_splits_and_nights(tmp_path):
    log = shop_log(users=30, items=20, rows=600)
    pairs, dataset = {*zip(log["user"], log["item"], strict=True)}, built(tmp_path, log)
    for night in range(3):
        dataset = extended(dataset, tmp_path / str(night), {"user": 0, "item": 7, "timestamp": LATER + night})
    history = History(dataset, dataset.splits)
    assert history.item_counts.sum() == len(all_histories(history).items) == len(pairs) + 1 < history.num_rows


def test_the_score_before_an_update_is_that_of_the_lists_that_were_served(tmp_path):
    """Items of one colour tie, so an order by code would put those that are about to sell first."""

    def day(number):
        random = np.random.default_rng(number)
        users, launches = random.integers(250, size=300), 60 + 3 * random.integers(280, size=2)
        items = np.where(random.random(300) < 0.7, random.choice(launches, 300), 3 * random.integers(20, size=300))
        return {"user": users, "item": items + users % 3, "timestamp": START + number * DAY + np.arange(300)}

    def catalog(name, colours):
        return written(tmp_path / f"{name}.parquet", {"item_id": np.arange(len(colours)), "colour": colours})

    days, tonight, colours = [day(number) for number in range(12)], day(12), np.array(["red", "green", "blue"] * 300)
    first = {"catalog": catalog("first", colours)}
    model = distrib.train(written(tmp_path / "log.parquet", *days), tmp_path / "run", epochs=1, options=first)
    had = {pair for each in days for pair in zip(each["user"], each["item"], strict=True)}
    truth = defaultdict(set)
    for user, item in {*zip(tonight["user"], tonight["item"], strict=True)} - had:
        truth[int(user)].add(item)
    gains = 1 / np.log2(np.arange(20) + 2)
    served = np.mean(
        [gains[np.isin(model.recommend(u).items, [*own])].sum() / gains[: len(own)].sum() for u, own in truth.items()]
    )
    arguments = [
        f"input={written(tmp_path / 'day.parquet', tonight)}",
        f"catalog={catalog('next', np.roll(colours, 1))}",
    ]
    popshift("update", f"run={tmp_path / 'run'}", f"out={tmp_path / 'next'}", "device=cpu", *arguments)
    assert Run(tmp_path / "next").metrics["before"]["robust"]["ndcg@20"] == pytest.approx(served, abs=1e-6)
    with pytest.raises(UserError, match="this run has none"):
        extended(built(tmp_path / "plain", *days), tmp_path / "plain", tonight, **first)


def test_how_the_old_log_was_read_carries_over(tmp_path):
    header = "who,what,date,rating,kind\n"
    arguments = ["split=none", "columns.user=who", "columns.item=what", "min_rating=4", "where=kind = 'buy'"]
    old = from_text(tmp_path, header + "a,1,25/01/1970,5,buy\n", *arguments)
    new = extended(old, tmp_path, header + "7,2,01/02/1970,3,buy\n2,2,01/02/1970,5,view\n")
    assert logged(new, "user", "time", "liked") == [("a", 24 * DAY * SECOND, True), ("7", 31 * DAY * SECOND, False)]
    with pytest.raises(UserError, match="has no time column"):
        extended(old, tmp_path / "untimed", "who,what,rating,kind\n1,2,5,buy\n")


def test_forgotten_users_leave_no_row_and_no_id(tmp_path):
    only_theirs = {"user": 0, "item": -1, "rating": 5.0, "timestamp": START}
    old = built(tmp_path, rated_log(0, 0, 50, 400, 150), only_theirs)
    old = extended(old, tmp_path / "first", rated_log(1, 50, 1, 100, 200))
    day, gone = rated_log(2, 51, 1, 60, 250), str(write(tmp_path / "gone.txt", "0\n3\n99999\n"))
    kept = extended(old, tmp_path / "kept", day)
    new = extended(old, tmp_path, day, forget_users=gone)
    columns = ["user", "item", "rating", "time", "split"]
    assert sorted(logged(new, *columns)) == sorted(row for row in logged(kept, *columns) if row[0] not in (0, 3))
    assert not {0, 3} & {*new.ids("user").to_pylist()} and -1 not in new.ids("item").to_pylist()
    assert not (new.path / "parts").exists() and new.manifest["update"]["forgotten_users"] == 2
    assert_whole(new)


def test_format_1_continues_in_todays_format(tmp_path):
    old = Dataset(Path(shutil.copytree(Path(__file__).parents[1] / "formats/1/dataset", tmp_path / "old")))
    new = extended(old, tmp_path, "user_id,item_id,rating,timestamp\nfresh,i1,5,1709940000\n")
    columns = ["user", "item", "rating", "time", "liked"]
    assert logged(new, *columns) == [*logged(old, *columns), ("fresh", "i1", 5, 1709940000 * SECOND, True)]
    assert new.format == 3 and learnt(new, ["train"])[:-1] == learnt(old, old.splits)[:-1]
    assert_whole(new)
