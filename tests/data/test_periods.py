"""The split of a backtest, and that nothing later reaches back."""

import numpy as np
import pytest
from dataset_views import DAY, START, built, learnt, logged, shop_log

from distrib.data.preparation.periods import Periods
from distrib.errors import UserError

LOG, HOUR = shop_log(), 3600


def lengths(dataset):
    return [(end - start) // 10**9 for name, (start, end) in dataset.bounds.items() if name.startswith("period")]


def test_periods_begin_and_end_as_asked_and_may_be_empty(tmp_path):
    start = int(np.datetime64("2024-02-01", "s").astype(int))
    log = {name: column[(LOG["timestamp"] - start) // (2 * DAY) != 1] for name, column in LOG.items()}
    dataset = built(tmp_path, log, periods=Periods(3, "2d", "2024-02-01"), repeats=True)
    assert dataset.splits == ("train", "valid", "period_1", "period_2", "period_3") and dataset.is_walked
    assert dataset.bounds["period_1"][0] == start * 10**9 and lengths(dataset) == [2 * DAY] * 3
    assert all(
        dataset.bounds[name][0] <= time < dataset.bounds[name][1] for name, time in logged(dataset, "split", "time")
    )
    assert dataset.manifest["rows"]["period_2"] == 0
    assert dataset.manifest["dropped"] == {"after_the_periods": (log["timestamp"] >= start + 6 * DAY).sum()}
    assert dataset.known_before("period_3") == list(dataset.splits[:-1])


def test_the_length_follows_how_long_items_stay_in_demand(tmp_path):
    shop = shop_log(rows=150_000, users=5000)
    shop["timestamp"] = START + (shop["timestamp"] - START) * 3
    news = shop_log(rows=150_000, users=5000)
    news["timestamp"] = START + (news["timestamp"] - START) // 20
    news["item"] += (news["timestamp"] - START) // (8 * HOUR) * 1000
    # A thin trail of late rows, as exports have.
    trail = {"user": np.arange(50), "item": 2, "timestamp": START + 5 * DAY + np.arange(50) * HOUR}
    assert lengths(built(tmp_path / "shop", shop, periods=Periods())) == [7 * DAY] * 8
    dataset = built(tmp_path / "news", news, trail, periods=Periods())
    assert lengths(dataset) == [HOUR] * 8 and dataset.manifest["rows"]["period_8"] > 100


@pytest.mark.parametrize(
    "periods, options, message",
    [
        ((20, "1w"), {}, "too short for 20 periods of 7d"),
        ((8, "1w", "2024-02-10"), {}, "too short for 8 periods"),
        ((2, "1d", "2031-01-01"), {}, "outside the log"),
        ((2, "1m"), {}, "every=1m is not a length"),
        ((), {"split": "random"}, "drop split="),
    ],
)
def test_periods_that_cannot_be_had(periods, options, message, tmp_path):
    with pytest.raises(UserError, match=message):
        built(tmp_path, LOG, periods=Periods(*periods), **options)


def test_a_log_without_times_has_no_periods(tmp_path):
    with pytest.raises(UserError, match="a backtest needs times"):
        built(tmp_path, {"user": LOG["user"], "item": LOG["item"]}, periods=Periods())


@pytest.mark.parametrize("options", [{"min_count": 8}, {"repeats": True}], ids=str)
def test_other_rows_in_a_period_change_nothing_before_it(options, tmp_path):
    random = np.random.default_rng(0)
    log = LOG | {"rating": random.integers(1, 6, 6000).astype(float), "weight": random.integers(1, 4, 6000)}
    options |= {"periods": Periods(3), "weight": "weight"}
    clean = built(tmp_path, log, **options)
    later = log["timestamp"] * 10**9 >= clean.bounds["period_2"][0]
    other = {
        "user": random.integers(80, size=6000),
        "item": random.integers(20, size=6000),
        "rating": 10.0,
        "weight": 50,
    }
    scrambled = built(
        tmp_path / "scrambled", log | {name: np.where(later, other[name], log[name]) for name in other}, **options
    )
    earlier = ["train", "valid", "period_1"]
    assert scrambled.bounds == clean.bounds and learnt(scrambled, earlier) == learnt(clean, earlier)
    assert logged(scrambled, "user", "item", "hit", splits=earlier) == logged(
        clean, "user", "item", "hit", splits=earlier
    )
    assert learnt(scrambled, clean.splits) != learnt(clean, clean.splits)
