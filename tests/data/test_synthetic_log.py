import numpy as np
import pyarrow.parquet as pq
import pytest
from scipy.stats import kendalltau

from distrib.data.synth import SynthOptions, planted_quality, synth


def generate(path, **options):
    synth(SynthOptions(out=str(path), **options))
    table = pq.read_table(path)
    assert table.column_names == ["user_id", "item_id", "rating", "timestamp"]
    return [column.to_numpy() for column in table.columns]


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    return generate(tmp_path_factory.mktemp("synth") / "log.parquet")


@pytest.mark.parametrize(
    "options, sizes", [({"scale": 2}, (6_000, 2_000, 200_000)), ({"size": "tencent"}, (95_709, 41_602, 2_937_228))]
)
def test_sizes_are_exact_and_pairs_distinct(options, sizes, tmp_path):
    users, items, _, _ = generate(tmp_path / "log.parquet", **options)
    assert (np.count_nonzero(np.bincount(users)), np.count_nonzero(np.bincount(items)), len(users)) == sizes
    assert np.diff(np.sort(users << 32 | items)).all()


def test_the_seed_decides_the_log(demo, tmp_path):
    assert np.array_equal(generate(tmp_path / "same.parquet"), demo)
    assert not np.array_equal(generate(tmp_path / "other.parquet", seed=1), demo)


def test_ratings_show_quality_and_popularity_shows_it_only_in_part(demo):
    _, items, ratings, _ = demo
    quality, counts = planted_quality(SynthOptions(out="")), np.bincount(items)
    assert kendalltau(quality, np.bincount(items, ratings) / counts).statistic > 0.8
    assert 0.3 < kendalltau(quality, counts).statistic < 0.75


def test_popularity_drifts(demo):
    first, second, *_, last = (np.bincount(part, minlength=1000) for part in np.split(demo[1], 20))
    assert np.corrcoef(first, last)[0, 1] < np.corrcoef(first, second)[0, 1] - 0.3


def test_shared_taste_predicts_picks_better_than_popularity(demo):
    users, items, _, _ = demo
    held = np.arange(len(users)) % 10 == 0
    seen = np.zeros((3000, 1000), np.float32)
    seen[users[~held], items[~held]] = 1
    counts = seen.sum(axis=0)
    scaled = seen / np.sqrt(counts + 1)

    def hit_rate(scores):
        scores = np.where(seen, -1, scores)
        return np.mean(scores[users[held], items[held]] >= np.sort(scores)[users[held], -20])

    assert hit_rate(seen @ (scaled.T @ scaled)) > 1.5 * hit_rate(counts)


def test_events_are_the_same_picks_as_views_and_purchases_of_better_items(demo, tmp_path):
    synth(SynthOptions(out=str(tmp_path / "log.parquet"), events=True))
    log = pq.read_table(tmp_path / "log.parquet").to_pandas()
    views, purchases = log[log.event == "view"], log[log.event == "purchase"]
    assert np.array_equal(views[["user_id", "item_id", "timestamp"]].T, [demo[0], demo[1], demo[3]])
    assert len(purchases.merge(views, on=["user_id", "item_id"])) == len(purchases) > len(views) / 10
    quality = planted_quality(SynthOptions(out=""))
    assert quality[purchases.item_id].mean() > quality[views.item_id].mean() + 0.2
