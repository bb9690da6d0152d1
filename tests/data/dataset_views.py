"""Plain-Python views of a dataset, and a check that all its files say the same."""

from collections import Counter, defaultdict

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from support import all_histories

from distrib.data.dataset import SIDES
from distrib.data.history import History
from distrib.data.parts import ParquetFile
from distrib.data.preparation.prepare import PrepareOptions, prepare
from distrib.data.prepare_options import Columns

START, DAY = 1_700_000_000, 86_400


def shop_log(seed=0, users=300, items=120, rows=6000):
    """A hundred days in which users follow one of five tastes, and low items are the popular ones."""
    random = np.random.default_rng(seed)
    user = random.integers(users, size=rows) * 2
    item = ((random.random(rows) ** 2 * (items // 5)).astype(int) * 5 + user % 5) * 2
    times = START + np.sort(random.integers(100 * DAY, size=rows))
    return {"user": user, "item": item, "timestamp": times}


def days_of(log, *numbers):
    kept = np.isin((log["timestamp"] - START) // DAY, numbers)
    return {name: column[kept] for name, column in log.items()}


def written(path, *logs):
    """The logs, one after another, as one file. A column that is one value stands for that value in each row."""
    tables = [
        pa.table(dict(zip(log, np.broadcast_arrays(*map(np.atleast_1d, log.values())), strict=True))) for log in logs
    ]
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.concat_tables(tables), path)
    return str(path)


def built(folder, *logs, periods=None, weight=None, **options):
    log = written(folder / "log.parquet", *logs)
    return prepare(
        PrepareOptions(input=log, out=str(folder / "dataset"), columns=Columns(weight=weight), **options),
        periods=periods,
    )


def records(batches):
    return [
        dict(zip(batch, row, strict=True))
        for batch in batches
        for row in zip(*(c.tolist() for c in batch.values()), strict=True)
    ]


def logged(dataset, *names, splits=None):
    """Those columns of each row, with the log's own ids and the split's name."""
    labels = {side: dataset.ids(side).to_pylist() for side in SIDES} | {"split": dataset.splits}
    rows = records(dataset.rows(splits or dataset.splits, names, as_logged=True))
    return [tuple(labels[name][row[name]] if name in labels else row[name] for name in names) for row in rows]


def learnt(dataset, splits):
    """All that a model of these splits can read."""
    history = History(dataset, splits)
    histories = all_histories(history)
    arrays = [history.user_counts, history.item_counts, history.decayed_counts(DAY).round(9), histories.items]
    arrays += [each for each in (histories.times, histories.weights) if each is not None]
    ids = [dataset.ids(side).to_pylist()[: len(history.counts(side))] for side in SIDES]
    shuffled = [records(file.batches(file.names)) for file in map(ParquetFile, dataset.shuffled_files(splits))]
    return [
        history.start_time,
        history.end_time,
        *ids,
        *(array.tolist() for array in arrays),
        [*filter(None, shuffled)],
    ]


def assert_whole(dataset):
    timed = ["time"] * dataset.has_times
    names = ["user", "item", "split", "liked", "hit", "seen", "counted", *timed, *["rating"] * dataset.has_ratings]
    rows = records(dataset.rows(dataset.splits, names))
    if dataset.has_times:
        assert logged(dataset, "time") == sorted(logged(dataset, "time"))
    for side in SIDES:
        firsts = dict.fromkeys({row[side] for row in rows}, 200)
        for row in (row for row in rows if row["liked"]):
            firsts[row[side]] = min(firsts[row[side]], row["split"])
        assert [firsts[code] for code in range(len(firsts))] == sorted(firsts.values())
    for place, name in enumerate(dataset.splits):
        own, index = [row for row in rows if row["split"] == place], dataset.indexes[name]
        assert len(own) == dataset.manifest["rows"][name]
        pairs = defaultdict(list)
        for row in own:
            pairs[row["user"], row["item"]].append(row)
        users = np.repeat(np.arange(dataset.num_users), np.diff(index.user_offsets))
        assert list(zip(users, index.items, strict=True)) == sorted(pairs)
        for at, pair in enumerate(sorted(pairs)):
            opinions = [row for row in pairs[pair] if row["liked"] or row.get("rating", 0) < (dataset.min_rating or 0)]
            standing = (opinions or pairs[pair])[-1]
            assert index.liked[at] == standing["liked"]
            if dataset.has_ratings:
                np.testing.assert_equal(index.ratings[at], standing["rating"])
        liked = [row for row in own if row["liked"]]
        assert {user: count for user, count in enumerate(index.user_counts) if count} == Counter(
            row["user"] for row in liked
        )
        items = np.repeat(np.arange(dataset.num_items), np.diff(index.item_offsets))
        stored = zip(items, *[index.times] * dataset.has_times, strict=True)
        assert list(stored) == sorted(tuple(row[key] for key in ["item", *timed]) for row in liked if row["counted"])
        keys = ["user", "item", *timed]
        shuffled = [row for path in dataset.shuffled_files([name]) for row in records(ParquetFile(path).batches(keys))]
        assert sorted(tuple(row.values()) for row in shuffled) == sorted(
            tuple(row[key] for key in keys) for row in liked
        )
    histories = all_histories(History(dataset, dataset.splits))
    standing = [row for row in rows if row["liked"]]
    if not dataset.repeats and dataset.is_walked:
        opinions = [row for row in rows if row["liked"] or row.get("rating", 0) < (dataset.min_rating or 0)]
        latest = {(row["user"], row["item"]): row for row in opinions}
        last_likes = {row["user"]: row for row in standing}
        standing = [row for row in standing if latest[row["user"], row["item"]] is row]
        standing += [last_likes[user] for user in last_likes.keys() - {row["user"] for row in standing}]
    by_user = sorted(([row[key] for key in ("user", "item", *timed)] for row in standing), key=lambda row: row[0])
    stored, to_learn = (
        np.stack([found.owners, found.items, *[found.times] * dataset.has_times], 1).tolist()
        for found in (histories, History(dataset, dataset.splits).by_user())
    )
    # Rows of one time are shuffled for learning.
    assert sorted(to_learn) == sorted(by_user) and [row[::2] for row in to_learn] == [row[::2] for row in by_user]
    assert stored == by_user
