"""The baselines and the lift, against plain loops and simulated users."""

from collections import defaultdict

import numpy as np
import pandas as pd
import pytest
import scipy.stats
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import popshift, train

import distrib
from distrib import files
from distrib.data.history import History
from distrib.evaluation import intervals
from distrib.evaluation.baselines import Baselines
from distrib.evaluation.lift import lift_of, paired_sums, pooled
from distrib.parallel.world import World
from distrib.runs.run import Run

CPU = World(torch.device("cpu"))
HOUR = 3600


def test_buy_again_lists_own_decayed_counts_and_then_what_is_popular(log, tmp_path):
    dataset = distrib.prepare(log, tmp_path / "dataset", repeats=True)
    history, half_life = History(dataset, ["train", "valid"]), 500.0 * HOUR
    rankers = Baselines({"popular": half_life, "buy_again": half_life}).rankers(history, CPU)
    counts = defaultdict(lambda: np.zeros(history.num_items))
    for batch in dataset.rows(history.splits, ["user", "item", "time", "liked"]):
        for user, item, time, liked in zip(*batch.values(), strict=True):
            if liked:
                counts[user][item] += 0.5 ** ((history.end_time - time) / 1e9 / half_life)
    popular, users = history.decayed_counts(half_life), np.arange(dataset.num_users)
    expected = [np.lexsort((-popular, -counts[user]))[:20] for user in users]
    np.testing.assert_array_equal(rankers["buy_again"].top(users, 20, ()).items, expected)


def test_on_news_popular_is_the_last_hours_list_at_the_start_of_the_test(tmp_path):
    """A story breaks each hour, and is read for about four."""
    random = np.random.default_rng(0)
    times = np.sort(random.uniform(0, 100 * HOUR, 8000))
    stories = (times / HOUR - random.exponential(4, len(times))).clip(0).astype(int)
    rows = {
        "user_id": random.integers(2000, size=len(times)),
        "item_id": stories,
        "timestamp": times.astype(int) + 10**9,
    }
    pd.DataFrame(rows).to_parquet(tmp_path / "news.parquet")
    run = train(tmp_path / "news.parquet", tmp_path / "run", "method=popular")
    assert run.manifest.half_life < 2 * HOUR
    valid, test = (run.metrics["popular"][split] for split in ("valid", "test"))
    assert test["ndcg@20"] == pytest.approx(valid["ndcg@20"], rel=0.2) and test["ndcg@20"] > 0.15
    assert test["unrankable_share"] == pytest.approx(0.6, abs=0.1)


def test_the_half_life_follows_the_log_from_night_to_night(tmp_path):
    """Lasting favourites, and from hour 100 on a story each hour too."""
    random = np.random.default_rng(0)
    hours = np.sort(random.uniform(0, 120, 6000))
    stories = 1000 + hours - random.exponential(2, 6000)
    items = np.where((hours > 100) & (random.random(6000) < 0.6), stories, random.geometric(0.05, 6000))
    rows = pd.DataFrame(
        {"user_id": range(6000), "item_id": items.astype(int), "timestamp": (hours * HOUR).astype(int) + 10**9}
    )
    calm = distrib.train(rows[hours < 104], tmp_path / "calm", method="popular", options={"ratios": [6, 2, 2]})
    lively = distrib.update(calm, rows[(hours >= 104) & (hours < 106)], tmp_path / "lively")
    scored, served = Run(calm.path).manifest.scored_half_life, Run(lively.path).manifest.half_life
    assert served < scored / 2
    assert lively.recommend("stranger", 1).items[0] > 1100


def test_a_runs_own_lists_meet_the_same_fresh_baselines(dataset, tmp_path):
    run = train(dataset, tmp_path / "run", "method=bpr", "train.epochs=2", "refit=false")
    assert run.trained("served").splits == ("train", "valid")
    popshift("recommend", f"run={run.path}", f"out={tmp_path / 'top.parquet'}", "exclude=[train,valid]")
    popshift("evaluate", f"data={dataset.path}", f"recommendations={tmp_path / 'top.parquet'}", f"out={tmp_path / 'm'}")
    found = files.read_json(tmp_path / "m")
    assert found["popular"] == run.metrics["popular"] and found["lift"]["test"] == run.metrics["lift"]["test"]


def test_the_lifts_interval_is_what_a_paired_test_cannot_reject():
    random = np.random.default_rng(0)
    baseline = random.random(300) * (random.random(300) < 0.3)
    model = baseline * random.random(300) + random.random(300) * (random.random(300) < 0.2)
    halves = [
        paired_sums(model[part], {"weak": baseline[part] / 2, "best": baseline[part]})
        for part in np.split(np.arange(300), 2)
    ]
    lift = lift_of(pooled(halves))
    assert lift["baseline"] == "best" and lift["value"] == pytest.approx(model.mean() / baseline.mean() - 1)
    assert [scipy.stats.ttest_rel(model, (1 + end) * baseline).pvalue for end in lift["interval"]] == pytest.approx(
        [0.05] * 2
    )


def test_a_baseline_with_hardly_a_hit_bounds_no_lift():
    one_hit, none = np.eye(50)[0], np.zeros(50)
    assert lift_of(paired_sums(none, {"popular": one_hit})) == {"baseline": "popular", "value": -1, "interval": None}
    assert lift_of(paired_sums(one_hit, {"popular": none}))["value"] is None


@given(st.lists(st.floats(0, 1), min_size=2, max_size=5))
def test_an_interval_stays_in_its_metrics_range(values):
    mean, (low, high) = intervals.mean_and_interval(intervals.moments(np.array(values)), 1.0)
    assert 0 <= low <= mean <= high <= 1


def test_counts_at_many_half_lives_are_those_at_each(dataset):
    history, half_lives = History(dataset, ["train", "valid"]), [None, 8e6, 4e6, 1e6, 3e5, 7.5e4]
    for counts, half_life in zip(history.decayed_counts_at(half_lives), half_lives, strict=True):
        assert counts == pytest.approx(history.decayed_counts(half_life), rel=1e-9, abs=0)
