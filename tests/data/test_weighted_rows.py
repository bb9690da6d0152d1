"""Weights, hits and seen events, from the log to what a method reads."""

import numpy as np
import pytest
from dataset_views import DAY, START, assert_whole, built, logged, shop_log
from log_files import csv_text, from_text, refusal, write
from support import all_histories

from distrib.data.history import History
from distrib.data.preparation.extend import extend
from distrib.data.stream import Layout, open_stream

HEADER = ["user", "item", "event", "timestamp"]
EVENTS = [
    (1, 1, "buy"),
    (1, 1, "view"),
    (1, 2, "view"),
    (2, 1, "view"),
    (2, 2, "buy"),
    (2, 3, "return"),
]
OPTIONS = ["split=none", "columns.event=event", "weights={view:1,buy:5,return:0}", "hits=[buy]", "seen=[buy]"]
TEXT = csv_text([(*event, START + second) for second, event in enumerate(EVENTS)], HEADER)


@pytest.mark.parametrize("repeats", [False, True])
def test_a_purchase_outlasts_a_later_view(repeats, tmp_path):
    dataset = from_text(tmp_path, TEXT, *OPTIONS[:-1], "repeats=true" if repeats else OPTIONS[-1])
    index, history = dataset.indexes["train"], History(dataset, ["train"])
    assert index.liked.tolist() == [True, True, True, True, False]
    assert index.hits.tolist() == [True, False, False, True, False]
    seen = history.seen_own(np.arange(2), np.tile(np.arange(2), (2, 1)), flagged=True)
    assert seen.tolist() == [[1, repeats], [repeats, 1]]
    weights = np.array([5, 1, 1, 1, 5] if repeats else [5, 1, 1, 5])
    assert all_histories(history).weights == pytest.approx(weights / weights.mean())
    assert history.item_weights * weights.mean() == pytest.approx([7 if repeats else 6, 6])
    for order in ("time", "shuffle"):
        (chunk,) = open_stream(history, order, Layout(8, 8), np.arange(1), 0, False).chunks(0, 1)
        by_user = np.bincount(chunk.users.ravel(), chunk.weights.ravel() * 8)
        assert by_user * weights.mean() == pytest.approx([7 if repeats else 6, 6])
    assert_whole(dataset)


def test_seen_events_mean_nothing_with_repeats(tmp_path):
    assert "drop one" in refusal(write(tmp_path / "log.csv", TEXT), tmp_path / "out", *OPTIONS, "repeats=true")


@pytest.mark.parametrize("weight, hits, ratio", [(3, {"hits": ["buy"]}, 3), (1000, {"hits": ["buy"]}, 5), (3, {}, 1.5)])
def test_rare_purchases_keep_their_weight_up_to_five_times_where_they_are_the_hits(weight, hits, ratio, tmp_path):
    log = shop_log(users=3000) | {"event": np.where(np.arange(6000) % 400, "view", "buy")}
    history = History(built(tmp_path, log, weights={"view": 1, "buy": weight}, **hits), ["train"])
    weights = all_histories(history).weights
    assert history.item_weights == pytest.approx(history.counts("item"))
    assert weights.max() / weights.min() == pytest.approx(ratio) and weights.mean() == pytest.approx(1)


@pytest.mark.parametrize("spread", [0.05, 1, 12])
def test_amounts_of_any_spread_keep_their_order_and_leave_popularity_alone(spread, tmp_path):
    log = shop_log()
    amounts = np.exp(spread * np.random.default_rng(0).normal(size=6000))
    order = {"user": 2, "item": 238, "timestamp": START + 99 * DAY, "paid": 1e30}
    plain, paid = (
        History(built(tmp_path / str(weight), log | {"paid": amounts}, order, weight=weight, split="none"), ["train"])
        for weight in (None, "paid")
    )
    assert paid.decayed_counts(DAY) == pytest.approx(plain.decayed_counts(DAY))
    (logged_rows,), (rows,) = (paid.dataset.rows(["train"], ["weight"], as_logged) for as_logged in (True, False))
    weights = rows["weight"][logged_rows["weight"].argsort()]
    assert (np.diff(weights) >= 0).all() and 1.2 < weights[-1] / weights[0] < 2.5
    assert weights.mean() == pytest.approx(1, abs=0.01)


def test_an_update_takes_a_purchase_that_arrives_late_and_nothing_twice(tmp_path):
    old = from_text(tmp_path, TEXT, *OPTIONS)
    day = write(tmp_path / "day.csv", TEXT + f"1,2,buy,{START}\n")
    new = extend(old, old.splits, str(day), tmp_path / "new")
    assert logged(new, "user", "item", "weight", "hit", splits=["new"]) == [(1, 2, 5, True)]
