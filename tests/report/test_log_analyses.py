import numpy as np
import pandas as pd
import pytest
from support import popshift

from distrib.data.dataset import Dataset
from distrib.data.history import History
from distrib.report import popularity, ratings


@pytest.fixture(scope="module")
def rows(dataset):
    return pd.read_parquet(dataset.path / "rows.parquet")


@pytest.fixture(scope="module")
def history(dataset):
    return History(dataset, ["train"])


def test_shares_by_thirds(rows, history):
    test = rows[(rows.split == 2) & rows.liked]
    users, items = (test[side].map(dict(enumerate(history.thirds(side)))).fillna(2) for side in ("user", "item"))
    found = popularity.shares_by_thirds(history, ["train", "test"])["test"]
    np.testing.assert_allclose(found, pd.crosstab(users, items, normalize=True))


def test_correlations_of_ratings_with_recent_clicks(rows, history, monkeypatch):
    found = ratings.Ratings(history).correlations()
    assert found.window_seconds == history.span_seconds / 4 and found.sampled_from is None
    expected = []
    for _, own in rows[rows.split == 0].groupby("item"):
        ages = own.time.to_numpy()[:, None] - own.time.to_numpy()
        clicks = ((ages > 0) & (ages <= found.window_seconds * 1e9)).sum(1)
        if len(own) >= 10 and own.rating.nunique() > 1:
            expected.append(np.corrcoef(clicks, own.rating)[0, 1])
    np.testing.assert_allclose(found.values, expected, atol=1e-9)
    monkeypatch.setattr(ratings, "MOST_ROWS", 1000)
    sample = ratings.Ratings(history).correlations()
    assert sample.sampled_from >= len(expected) > 3 * len(sample.values) > 0
    assert np.isin(sample.values, found.values).all()


def test_bins_of_mean_rating_follow_the_values(rows, history):
    means = rows[rows.split == 0].groupby("item").rating.mean().to_numpy()[: history.num_items]
    bins = [mean.value for mean in ratings.Ratings(history).by_bin(-means)]
    assert bins == pytest.approx([part.mean() for part in np.array_split(np.sort(means)[::-1], 30)])


def test_cohorts_are_flat_until_a_planted_fashion(tmp_path):
    random, count = np.random.default_rng(0), 24_000
    items = random.integers(1000, size=count)
    late = (np.arange(count) >= count * 11 // 12) & (random.random(count) < 0.5)
    items[late] = 5000 + random.integers(5, size=late.sum())
    log = pd.DataFrame({"user_id": np.arange(count), "item_id": items, "timestamp": 1_700_000_000 + np.arange(count)})
    log.to_parquet(tmp_path / "log.parquet")
    popshift("prepare", f"input={tmp_path / 'log.parquet'}", f"out={tmp_path / 'dataset'}")
    dataset = Dataset(tmp_path / "dataset")
    found = popularity.cohorts(dataset, dataset.splits)
    # Ten items of a thousand take 1%; measured on the rows that chose them, they would take about 5%.
    assert found.shares[:, :11].max() < 0.025
    assert found.shares[2, 11] == pytest.approx(0.5, abs=0.04)
    assert found.times[0] == (1_700_000_000 + 1000) * 10**9
    assert {mover.name for mover in popularity.movers(dataset, "test", 5)[0]} == {str(5000 + n) for n in range(5)}
    assert popularity.shares_by_decile(History(dataset, ["train"]), "test")[10] == late.sum() / 2400
