"""No one row and no one user decides what is learned."""

from collections import Counter

import numpy as np
import pyarrow as pa
import pytest
from dataset_views import DAY, START, assert_whole, built, learnt, logged, shop_log, written
from hypothesis import given, settings
from hypothesis import strategies as st
from support import all_histories

import distrib
from distrib.data.history import History
from distrib.data.preparation.coding import keys_of
from distrib.data.preparation.extend import extend
from distrib.data.stream import Layout, open_stream
from distrib.kernels.cpu.shuffle import draw_table

LOG, END = shop_log(), START + 100 * DAY
SPREAD = np.linspace(START, END, 5000).astype(int)
# The log's ids are even, so each odd one is new and falls between the others.
GLARING = {
    "a row in 2100": {"user": 4, "item": 7, "timestamp": 4_102_444_800},
    "a row at 0": {"user": 5, "item": 10, "timestamp": 0},
    "one item all the time": {"user": 5, "item": 200, "timestamp": SPREAD},
    "one item at the end": {"user": 4, "item": 7, "timestamp": END - np.arange(5000)},
    "a crawler": {"user": 5, "item": np.arange(5000), "timestamp": SPREAD},
}


def night(number):
    log = shop_log(number + 1, rows=200)
    return log | {"timestamp": END + number * DAY + (log["timestamp"] - START) // 100}


def continued(dataset, folder, *logs):
    return extend(dataset, dataset.splits, written(folder / "day.parquet", *logs), folder / "extended")


@pytest.mark.parametrize("options", [{"repeats": True}, {"split": "random"}], ids=["temporal", "random"])
def test_glaring_rows_change_nothing_that_any_method_reads(options, tmp_path):
    clean = built(tmp_path, LOG, **options)
    assert not clean.manifest["set_aside"]
    expected = [learnt(clean, splits) for splits in (["train"], clean.splits)]
    for name, rows in GLARING.items():
        spoilt = built(tmp_path / name, LOG, rows, **options)
        assert [learnt(spoilt, splits) for splits in (["train"], spoilt.splits)] == expected, name
        assert sum(index.hits.sum() for index in spoilt.indexes.values()) == sum(
            index.hits.sum() for index in clean.indexes.values()
        )
        assert (rows["user"], np.max(rows["item"])) in logged(spoilt, "user", "item")


def test_nor_do_they_through_an_update_or_on_the_night_after(tmp_path):
    first = built(tmp_path, LOG, repeats=True)
    clean = continued(continued(first, tmp_path / "one", night(0)), tmp_path / "two", night(1))
    for name, rows in (GLARING | {"a year ahead": {"user": 4, "item": 6, "timestamp": END + 365 * DAY}}).items():
        spoilt = continued(continued(first, tmp_path / name, night(0), rows), tmp_path / name / "two", night(1))
        assert learnt(spoilt, spoilt.splits) == learnt(clean, clean.splits), name


def test_a_lone_row_is_learned_but_does_not_move_now(tmp_path):
    first = built(tmp_path, LOG)
    lone = continued(first, tmp_path, {"user": 5, "item": 7, "timestamp": END + 365 * DAY})
    assert logged(lone, "liked", splits=["new"]) == [(True,)]
    assert History(lone, lone.splits).end_time == History(first, first.splits).end_time
    after = continued(lone, tmp_path / "after", night(0))
    assert History(after, after.splits).end_time == night(0)["timestamp"].max() * 10**9
    assert_whole(after)


def test_many_unknown_times_do_not_move_the_start(tmp_path):
    dataset = built(tmp_path, LOG | {"timestamp": np.where(np.arange(6000) % 50, LOG["timestamp"], 0)})
    assert History(dataset, ["train"]).span_seconds < 100 * DAY and not dataset.manifest["set_aside"]


@pytest.fixture(scope="module")
def weighted(tmp_path_factory):
    log = shop_log(users=1000, rows=20_000) | {"weight": 1.0 + np.arange(20_000) % 3}
    return log, built(tmp_path_factory.mktemp("weighted"), log, repeats=True, weight="weight")


@settings(max_examples=10)
@given(
    user=st.sampled_from([4, 5]),
    count=st.sampled_from([1, 15, 120, 450, 3000]),
    items=st.sampled_from([1, 3, 40, 1000]),
    days=st.sampled_from([(0, 100), (99, 100), (100, 101), (130, 130), (-30, -30)]),
    weight=st.sampled_from([1.0, 1e30]),
)
def test_any_users_rows_leave_now_and_the_popular_list(weighted, tmp_path_factory, user, count, items, days, weight):
    log, clean = weighted
    rows = {"user": user, "item": 238 - 2 * (np.arange(count) % items)}
    rows |= {"timestamp": START + np.linspace(*np.multiply(days, DAY), count).astype(int), "weight": weight}
    spoilt = built(tmp_path_factory.mktemp("spoilt"), log, rows, repeats=True, weight="weight")
    before, after = (History(dataset, dataset.splits) for dataset in (clean, spoilt))
    assert abs(after.end_time - before.end_time) + abs(after.start_time - before.start_time) < DAY / 2 * 10**9
    assert after.num_rows - before.num_rows <= 3 * 256 and all_histories(after).weights.max() < 2
    for half_life in (None, 10 * DAY):
        tops = [
            {*history.dataset.ids("item").take(np.argsort(-history.decayed_counts(half_life))[:20]).to_pylist()}
            for history in (before, after)
        ]
        assert len(tops[0] & tops[1]) >= 18


def test_an_ordinary_row_leaves_the_others_in_their_order_with_their_draws(tmp_path):
    def epoch(dataset):
        layout, users = Layout(256, 128), dataset.ids("user").to_numpy()
        stream = open_stream(History(dataset, ["train"]), "shuffle", layout, layout.share(0, 1), 0, False)
        (chunk,) = stream.chunks(0, stream.steps_per_epoch)
        lanes = [column.swapaxes(0, 1).ravel() for column in (users[chunk.users], chunk.row_keys, chunk.weights > 0)]
        return [(user, key) for user, key, is_real in zip(*lanes, strict=True) if is_real and user != 5]

    added = built(tmp_path / "added", LOG, {"user": 5, "item": 7, "timestamp": START + DAY}, split="none")
    assert epoch(added) == epoch(built(tmp_path, LOG, split="none"))


def test_negatives_are_uniform_and_an_item_more_changes_few():
    keys = keys_of(pa.array(range(5001)))
    with_it, without = keys[draw_table(keys)], keys[1:][draw_table(keys[1:])]
    counts = np.unique(with_it, return_counts=True)[1]
    assert len(counts) == 5001 and counts.std() < 0.04 * counts.mean()
    assert (with_it != without).mean() < 0.01


@pytest.mark.parametrize("method", ["robust", "bpr"])
def test_one_user_leaves_the_others_lists(method, tmp_path):
    def lists(name, *added):
        log = written(tmp_path / f"{name}.parquet", LOG, *added)
        model = distrib.train(log, tmp_path / name, method=method, epochs=3, device="cpu", options={"repeats": True})
        return [[*model.recommend(user).items] for user in range(0, 600, 2)]

    clean = lists("clean")
    assert lists("flood", GLARING["one item all the time"], GLARING["a row in 2100"]) == clean
    moved = lists("ordinary", {"user": 5, "item": [7, 20], "timestamp": START + DAY})
    arrivals = Counter(item for old, new in zip(clean, moved, strict=True) for item in {*new} - {*old})
    assert max(arrivals.values(), default=0) < 0.05 * len(clean)


def test_the_papers_splits_take_every_row_at_its_word(tmp_path):
    dataset = built(
        tmp_path, LOG, GLARING["one item all the time"], GLARING["a row at 0"], split="weekend", repeats=True
    )
    history = History(dataset, dataset.splits)
    assert history.item_counts.sum() == history.num_rows == 11_001 and history.start_time == 0
