"""Nights that must not spoil a run: a broken feed, fast clocks and a backfill."""

import re

import numpy as np
import pyarrow.parquet as pq
import pytest
from dataset_views import DAY, START, assert_whole, built, days_of, learnt, logged, shop_log, written

from distrib.data.history import History
from distrib.data.preparation.extend import extend
from distrib.errors import UserError
from distrib.evaluation.truth import Truth

LOG = shop_log(users=1500, items=1000, rows=40_000)
LOG["item"] = LOG["item"] ** 2 // 2000
FIRST, SECOND = 30, 10**9


def day(number):
    return days_of(LOG, FIRST + number)


def part(rows, kept):
    return {name: column[kept] for name, column in rows.items()}


def remapped(rows, seed=0):
    return rows | {"item": np.random.default_rng(seed).permutation(2000)[rows["item"]]}


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    return built(tmp_path_factory.mktemp("first"), days_of(LOG, *range(FIRST)), repeats=True)


@pytest.fixture
def after(tmp_path_factory):
    def night(dataset, *logs, accept=False, **options):
        folder = tmp_path_factory.mktemp("night")
        log = written(folder / "day.parquet", *logs) if logs else None
        kind = "accepted" if accept else "judged"
        return extend(dataset, dataset.splits, log, folder / "dataset", night=kind, **options)

    return night


def held(dataset):
    return dataset.manifest["update"]["held"]


def added(dataset):
    return dataset.manifest["update"]["new_rows"]


def count(*logs):
    return sum(len(log["user"]) for log in logs)


BROKEN = {
    "remapped items": (remapped, "popular|known items"),
    "truncated items": (lambda rows: rows | {"item": rows["item"] // 1000}, "one item"),
    "new user ids": (lambda rows: rows | {"user": rows["user"] + 10**6}, "known users"),
    "text ids": (lambda rows: rows | {"item": np.char.add("sku", rows["item"].astype(str))}, "known items"),
    "swapped columns": (lambda rows: rows | {"user": rows["item"], "item": rows["user"]}, "changed places"),
    "ids cut to the popular ones": (lambda rows: rows | {"item": rows["item"] // 100}, "not popular"),
    "one item": (lambda rows: rows | {"item": 0 * rows["item"]}, "100% of its rows are of one item"),
    "a sample": (lambda rows: part(rows, slice(None, None, 5)), "rows of .* users"),
    "a year ahead": (lambda rows: rows | {"timestamp": rows["timestamp"] + 365 * DAY}, "days after"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_first_night_is_named_and_changes_nothing(name, first, after):
    spoil, words = BROKEN[name]
    night = after(first, spoil(day(0)))
    assert re.search(words, held(night)) and not added(night)
    assert learnt(night, night.splits)[:-1] == learnt(first, first.splits)[:-1]


def test_held_rows_stay_out_of_a_catch_up_until_they_are_accepted(first, after):
    broken = remapped(day(0))
    night = after(first, broken)
    caught_up = after(night, days_of(LOG, *range(FIRST)), broken, day(1))
    assert not held(caught_up) and added(caught_up) == count(day(1))
    assert added(after(caught_up, day(0))) == count(day(0))
    for accepted in (after(night, accept=True), after(night, broken, accept=True), after(caught_up, accept=True)):
        assert added(accepted) == count(broken) and not accepted.manifest["held"]["rows"]
    assert added(after(caught_up, day(2), accept=True)) == count(day(2))


@pytest.mark.parametrize("repeats", [False, True])
def test_a_catch_up_keeps_a_night_out_that_has_lost_rows_or_whose_pairs_came_since(repeats, after, tmp_path):
    broken, whole = remapped(day(0)), days_of(LOG, *range(FIRST))
    since = day(1) | {side: np.append(broken[side][:5], day(1)[side][5:]) for side in ("user", "item")}
    dataset = after(after(built(tmp_path, whole, repeats=repeats), broken), since)
    assert not added(after(dataset, whole, part(broken, slice(3, None)), since))


def test_accepting_a_night_leaves_those_held_for_another_cause(first, after):
    broken, holiday = remapped(day(0)), part(day(1), slice(None, None, 5))
    night = after(first, broken)
    assert held(after(night, holiday))
    for logs in ([holiday], [broken, holiday]):
        assert added(after(night, *logs, accept=True)) == count(holiday)


def test_a_broken_day_among_several_and_a_broken_backfill_are_held_alone(after, tmp_path):
    log = LOG | {"timestamp": LOG["timestamp"] - START % DAY}

    def on(*numbers):
        return part(log, np.isin(log["timestamp"] // DAY - START // DAY, numbers))

    first = built(tmp_path, on(*range(27), 28, 29), repeats=True)
    night = after(first, on(30, 31), remapped(on(32)), on(33, 34))
    assert held(night).startswith("on 20") and added(night) == count(on(30, 31, 33, 34))
    assert not held(repaired := after(night, on(*range(30, 35)))) and added(repaired) == count(on(32))
    assert held(late := after(first, remapped(on(27)), on(30))) and added(late) == count(on(30))
    assert not held(after(first, on(27)))
    # A change that has lasted is a real one.
    assert not held(after(first, on(*range(30, 45)), remapped(on(45, 46, 47))))


def test_a_forgotten_user_is_not_left_among_a_swapped_night_s_items(after, tmp_path):
    log = LOG | {"user": np.char.add("u", LOG["user"].astype(str)), "item": np.char.add("i", LOG["item"].astype(str))}
    swapped = BROKEN["swapped columns"][0](days_of(log, FIRST))
    first, user = built(tmp_path, days_of(log, *range(FIRST)), repeats=True), swapped["item"][50]
    (tmp_path / "ids").write_text(user)
    forgot = after(after(first, swapped), days_of(log, FIRST + 1), forget_users=str(tmp_path / "ids"))
    assert user not in pq.read_table(forgot.path / "held.parquet")["item_id"].to_pylist()
    assert not added(after(forgot, swapped))


def test_a_night_that_was_cut_short_is_learnt_with_the_next(first, after):
    night = after(after(first, day(0)), part(day(1), slice(150)))
    assert "150 rows" in held(night)
    assert added(after(night, day(1))) == count(day(1))
    assert added(after(night, day(2))) == count(day(2)) + 150


def test_a_night_is_set_against_the_clock_of_the_recent_ones(after, tmp_path):
    log = shop_log(rows=16_000)
    log["timestamp"] = np.linspace(0, 16 * DAY, 16_000).astype(int) + START // DAY * DAY
    clock = (log["timestamp"] - log["timestamp"][0]) / 3600 - 10 * 24

    def hours(*edges):
        return part(log, np.searchsorted(edges, clock, "right") % 2 == 1)

    first = built(tmp_path, hours(-240, 0), repeats=True)
    assert "silent from 12:45 to 00:00" in held(morning := after(first, hours(0, 13)))
    assert added(after(morning, hours(13, 24))) == count(hours(0, 24))
    # A few rows get through the hole.
    assert "silent from 07:" in held(after(first, hours(0, 8, 12, 12.2, 18, 24)))
    assert not held(after(first, hours(0, 8, 12, 24)))
    # A first update that soon ends on the hour is one of many a day, and the next ones are set against it.
    assert held(after(first, hours(0, 2.6))) and not held(often := after(first, hours(0, 3)))
    assert [bool(held(after(often, hours(3, end)))) for end in (4.6, 6)] == [True, False]
    # A shop that now closes early.
    verdicts = [bool(held(first := after(first, hours(24 * number, 24 * number + 13)))) for number in range(4)]
    assert verdicts == [True, True, False, False]


def test_items_that_are_exchanged_among_the_nights_own_are_told(after, tmp_path):
    # As in news, most items are dead, and the live ones are not far apart.
    random, demand = np.random.default_rng(0), np.linspace(1, 4, 100)
    live = random.choice(100, 27_000, p=demand / demand.sum())
    log = shop_log(users=3000, rows=30_000) | {"item": np.append(100 + np.arange(3000), live)}
    first, night = built(tmp_path, days_of(log, *range(98))), days_of(log, 98, 99)
    assert "its other items" in held(after(first, night | {"item": random.permutation(100)[night["item"]]}))


def test_wrong_items_are_told_where_none_stands_out(after, tmp_path):
    random = np.random.default_rng(0)
    demand = random.lognormal(sigma=0.7, size=8000)
    log = shop_log(users=3000, rows=30_000) | {"item": random.choice(8000, 30_000, p=demand / demand.sum())}
    first, night = built(tmp_path, days_of(log, *range(99))), days_of(log, 99)
    assert not held(after(first, night))
    assert "average item" in held(after(first, night | {"item": random.permutation(8000)[night["item"]]}))


@pytest.mark.parametrize("name", ["remapped items", "a sample"])
def test_a_change_that_lasts_gets_through_on_its_third_night(name, first, after):
    changed, dataset, verdicts = [BROKEN[name][0](day(number)) for number in range(4)], first, []
    for rows in changed:
        verdicts.append(bool(held(dataset := after(dataset, rows))))
    assert verdicts == [True, True, False, False]
    assert sum(dataset.manifest["rows"].values()) == sum(first.manifest["rows"].values()) + count(*changed)


def test_once_updates_are_nightly_a_night_that_is_a_month_ahead_is_held(first, after):
    for number in range(3):
        first = after(first, day(number))
    assert "days after" in held(after(first, day(33))) and not held(after(first, day(15)))


@pytest.mark.parametrize(
    "spoil",
    [
        remapped,
        lambda rows, _: rows | {"item": 0 * rows["item"] + 1999},
        lambda rows, _: BROKEN["swapped columns"][0](rows),
    ],
)
def test_a_feed_that_stays_broken_does_not(spoil, first, after):
    for number in range(3):
        assert held(first := after(first, spoil(day(number), number)))


@pytest.mark.parametrize("user", ["guest", str(2**63)])
def test_text_ids_among_integers_are_refused_where_they_would_be_learnt(user, first, after):
    rows = day(0) | {"user": np.append(user, day(0)["user"][1:].astype(str))}
    with pytest.raises(UserError, match=f"the user '{user}', and the run's user ids are integers"):
        after(first, rows)


def test_a_log_without_times_is_judged_by_its_items(tmp_path, after):
    old, new = ({side: rows[side] for side in ("user", "item")} for rows in (days_of(LOG, *range(FIRST)), day(0)))
    dataset = built(tmp_path, old)
    assert held(after(dataset, remapped(new))) and not held(after(dataset, new | {"user": new["user"] + 1}))


@pytest.mark.parametrize("share, days", [(0.01, 3), (0.08, 2), (0.03, 12)])
def test_fast_clocks_move_neither_now_nor_the_trend(share, days, first, after, tmp_path):
    def ahead(rows):
        return rows | {"timestamp": rows["timestamp"] + days * DAY * (rows["user"] < 3000 * share)}

    whole = days_of(LOG, *range(FIRST))
    for clean, fast in (
        (after(first, day(0)), after(first, ahead(day(0)))),
        (first, built(tmp_path, ahead(whole), repeats=True)),
    ):
        clean, fast = (History(dataset, dataset.splits) for dataset in (clean, fast))
        assert abs(fast.end_time - clean.end_time) < DAY * SECOND / 4
        assert fast.decayed_counts(DAY / 4).sum() == pytest.approx(clean.decayed_counts(DAY / 4).sum(), rel=0.2)
        assert fast.num_rows == clean.num_rows


def test_a_backfill_is_learnt_and_not_scored(after, tmp_path):
    missed = days_of(LOG, *range(10, 20))
    first = built(tmp_path, days_of(LOG, *range(10), *range(20, FIRST)), repeats=True)
    fast = part(day(0), slice(12)) | {"timestamp": START + (FIRST + 3) * DAY + np.arange(12)}
    alone, beside, with_fast = after(first, missed), after(first, missed, day(0)), after(first, missed, fast)
    clean = after(first, day(0))
    assert not held(alone) and added(alone) == count(missed) and not len(Truth(alone, "new").users())
    assert logged(beside, "user", "item", splits=["new"]) == logged(clean, "user", "item", splits=["new"])
    assert beside.time_spans["new"] == clean.time_spans["new"]
    assert History(with_fast, with_fast.splits).end_time == History(first, first.splits).end_time
    assert_whole(after(beside, day(1)))
