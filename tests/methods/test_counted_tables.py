"""The counted tables against their formula, as a walk adds to them, and as a run stores them."""

import numpy as np
import pandas as pd
import pytest
import torch
from method_cases import open_model
from support import popshift, small_log, train

import distrib
from distrib.data import blocks
from distrib.data.dataset import Dataset
from distrib.data.history import History
from distrib.data.sharing import ALONE, Sharing
from distrib.errors import UserError
from distrib.kernels import forms, strongest
from distrib.kernels.cpu import entries
from distrib.kernels.strongest import SparseRows, SparseTable
from distrib.models.signals import cooccurrence, counts
from distrib.models.signals.cooccurrence import Counting, Window
from distrib.parallel.world import World
from distrib.runs.run import Run, model_of

CPU = World(torch.device("cpu"))
BOTH_WAYS = Counting((Window("table", ((4, 4, 1.0),), 199, 199),), 0.7, 0.5, 1, 0.5, half_life=2e6, pairs_once=True)
FORWARDS = Counting((Window("table", ((0, 2, 0.5), (0, 5, 0.25)), 199, 199),), 0.7, 0.3, 5)


@pytest.fixture(scope="module")
def repeats(tmp_path_factory):
    folder = tmp_path_factory.mktemp("repeats")
    rows = pd.read_parquet(small_log(folder / "log.parquet", users=101, rows=3000)).drop(columns="rating")
    rows.assign(amount=1 + np.arange(len(rows)) % 3).to_parquet(folder / "log.parquet")
    popshift(
        "prepare", f"input={folder / 'log.parquet'}", f"out={folder / 'data'}", "repeats=true", "columns.weight=amount"
    )
    return Dataset(folder / "data")


def dense(rows, count):
    table = np.zeros((count, count))
    _, ids, values = rows.unpacked(CPU.device)
    table[np.arange(len(rows.offsets) - 1).repeat(np.diff(rows.offsets)), ids] = values
    return table


def by_formula(counting, history, origin, since=None):
    """Only pairs with a row from the time `since` on."""
    histories, expected = history.by_user(), np.zeros((history.num_items,) * 2)
    for user in range(history.num_users):
        rows = range(*histories.offsets[user : user + 2])
        rows = sorted({histories.items[row]: row for row in rows}.values()) if counting.pairs_once else list(rows)
        for place, source in enumerate(rows):
            for before, after, weight in counting.windows[0].reaches:
                for target in rows[max(place - before, 0) : place + after + 1]:
                    if since is None or histories.times[max(source, target)] >= since:
                        age = (origin - histories.times[target]) / 1e9
                        recency = 0.5 ** (age / counting.half_life) + 0.03 if counting.half_life else 1
                        value = weight * histories.weights[source] * histories.weights[target] * recency
                        expected[histories.items[source], histories.items[target]] += (
                            value / len(rows) ** counting.length_power
                        )
    np.fill_diagonal(expected, 0)
    recent = history.decayed_counts(counting.half_life) + 0.03 * history.item_weights
    return expected / (counting.smoothing + recent * history.item_weights.sum() / recent.sum()) ** counting.target_power


@pytest.mark.parametrize("limit", [1, 7, 60])
@pytest.mark.parametrize("count", [50, 700, 5000])
def test_both_forms_keep_a_sums_largest_entries(count, limit, monkeypatch):
    """With few ids the kernel passes over all of them, and with many it meets the entries again."""
    monkeypatch.setitem(strongest._FLOATS_AT_ONCE, "cpu", 3 * count)
    monkeypatch.setattr(strongest, "_SUMS_A_TASK", 4)
    random, offsets, layers = np.random.default_rng(limit), np.array([0, 0, 1, 9, 9, 40, 44]), []
    for num_rows in (20, 12):
        lengths = random.integers(22, size=num_rows)
        ids = np.concatenate([random.permutation(count)[:length] for length in lengths]).astype(np.int32)
        # Small whole numbers, so that sums are exact in any order, and only equal ones share a level.
        layers.append(SparseRows(blocks.offsets_of(lengths), ids, random.integers(1, 3, len(ids)).astype(np.float32)))
    # The first layer's ids hold its values, as a counted table's do.
    (first, second), mask = layers, entries.mask_for(count)
    packed = SparseRows(first.offsets, entries.packed(first.ids, first.values, mask), first.values[:0], mask)
    rows, weights = random.integers(22, size=44), random.integers(3, size=44).astype(np.float32)
    owners, expected = np.arange(6).repeat(np.diff(offsets)), np.zeros((6, count + 1))
    for layer in layers:
        for owner, row, weight in zip(owners, rows, weights, strict=True):
            own = slice(*layer.offsets.take([row, row + 1], mode="clip"))
            expected[owner, layer.ids[own]] += weight * layer.values[own]
    expected[owners, rows] = 0
    for sums in expected:
        sums[sums <= np.sort(np.append(sums, np.zeros(limit)))[-limit - 1]] = 0
    for kernels in ("auto", "tensor"):
        with forms.chosen(kernels):
            asked = map(torch.from_numpy, (offsets, owners, rows, weights))
            ids, found = SparseTable([packed, second], count).strongest(*asked, limit, with_own=False)
        np.testing.assert_array_equal(
            torch.zeros(6, count + 1).scatter_add(1, ids.long() % (count + 1), found), expected
        )


@pytest.mark.parametrize(("count", "error"), [(1, 1e-6), (500_000, 0.004), (2**23 - 1, 0.063)])
def test_an_id_and_its_value_share_a_word(count, error):
    values, mask = np.geomspace(1e-12, 8e6, 999, dtype=np.float32), entries.mask_for(count)
    ids = np.linspace(0, count - 1, 999).astype(np.int32)
    found = SparseRows(np.array([0, 999]), entries.packed(ids, values, mask), values[:0], mask).unpacked(CPU.device)
    np.testing.assert_array_equal(found[1], ids)
    np.testing.assert_allclose(found[2], values, rtol=error)


@pytest.mark.usefixtures("several_cores")
@pytest.mark.parametrize(("counting", "id_bits"), [(BOTH_WAYS, 23), (FORWARDS, 5)])
def test_a_table_follows_its_formula_whichever_rank_counts_it(repeats, counting, id_bits, monkeypatch):
    monkeypatch.setattr(entries, "_MOST_ID_BITS", id_bits)
    monkeypatch.setattr(cooccurrence, "_WINDOWS_AT_ONCE", 500)
    monkeypatch.setattr(blocks, "CACHED_ROWS", 400)
    history, parts = History(repeats, ["train"]), []
    for rank in range(3):
        ranks = Sharing()
        ranks.rank, ranks.size = rank, 3
        own = cooccurrence.count_all(counting, history, ranks)["table"]
        parts.append(dense(own, history.num_items)[: len(own.offsets) - 1])
    assert min(map(len, parts)) > 20
    np.testing.assert_allclose(np.vstack(parts), by_formula(counting, history, history.end_time), rtol=1e-4)


@pytest.mark.parametrize("counting", [BOTH_WAYS, FORWARDS])
def test_a_later_split_adds_the_pairs_that_it_makes(repeats, counting):
    origin, earlier, expected = History(repeats, ["train"]).end_time, {}, np.zeros((199, 199))
    for stop in (2, 3):
        history = History(repeats, repeats.splits[:stop])
        earlier, count = cooccurrence.count_last_split(counting, history, ALONE, origin, earlier), history.num_items
        expected[:count, :count] += by_formula(counting, history, origin, repeats.time_spans[history.splits[-1]][0])
        np.testing.assert_allclose(dense(earlier["table"], 199), expected, rtol=1e-4)


def test_nights_link_the_base_until_it_has_drifted_and_damage_is_found(tmp_path):
    rows = pd.read_parquet(small_log(tmp_path / "all.parquet"))
    rows[:7400].to_parquet(tmp_path / "log.parquet")
    runs = [train(tmp_path / "log.parquet", tmp_path / "0", "method.dim=8", "train.epochs=1")]
    for night, day in enumerate([rows[7400:7800], rows[7800:8200], rows[8200:]], 1):
        day.to_parquet(tmp_path / "day.parquet")
        options = f"input={tmp_path / 'day.parquet'}", f"out={tmp_path / str(night)}", "device=cpu", "accept=true"
        popshift("update", f"run={runs[-1].path}", *options)
        runs.append(Run(tmp_path / str(night)))
    names = [run.manifest.models["served"].counts for run in runs]
    assert [len(each) for each in names] == [1, 2, 2, 1] and names[0][0] == names[2][0] != names[3][0]
    base = [run.path / "counts" / names[0][0] / "near.ids.npy" for run in runs[:3]]
    assert base[0].samefile(base[2])
    # The tables of the models that a run does not serve are counted again, and give the scores that were recorded.
    assert not runs[0].manifest.models["before"].counts
    popshift("evaluate", f"run={runs[0].path}", f"out={tmp_path / 'again.json'}", "device=cpu")
    assert pd.read_json(tmp_path / "again.json", typ="series")["test"]["ndcg@20"] == pytest.approx(
        runs[0].metrics["test"]["ndcg@20"]
    )
    content = bytearray(base[0].read_bytes())
    content[len(content) // 2] ^= 1
    base[0].write_bytes(content)
    with pytest.raises(UserError, match="near.ids.npy is damaged"):
        popshift("recommend", f"run={runs[0].path}", f"out={tmp_path / 'lists.csv'}", "device=cpu")


def test_a_late_row_does_not_follow_the_rows_after_it(tmp_path):
    rows = pd.read_parquet(small_log(tmp_path / "log.parquet"))
    ended, users = rows.timestamp.max(), [f"v{user}" for user in range(20)]
    second = pd.DataFrame({"user_id": users, "item_id": "second", "rating": 5.0, "timestamp": ended - 100})
    pd.concat([rows, second]).to_parquet(tmp_path / "log.parquet")
    run = train(tmp_path / "log.parquet", tmp_path / "run", "method.dim=8", "train.epochs=1")
    second.assign(item_id="first", timestamp=ended - 6 * 86400).to_parquet(tmp_path / "day.parquet")
    options = f"input={tmp_path / 'day.parquet'}", f"out={tmp_path / 'next'}", "device=cpu", "accept=true"
    popshift("update", f"run={run.path}", *options)
    scorer = Run(tmp_path / "next").scorer("served", CPU)
    first, second = map(scorer.history.dataset.ids("item").to_pylist().index, ("first", "second"))
    assert first < scorer.history.num_items and len(scorer.blend.counts.layers) == 2
    for layer in scorer.blend.counts.layers:
        assert not dense(layer.tables["follows.next"], scorer.history.num_items)[second, first]


def prepared_signal(dataset, name):
    options, _, _ = open_model(dataset, "method.dim=4", "method.time_scale=20000")
    blend = model_of(options, History(dataset, dataset.splits)).method.blend
    blend.prepare(ALONE)
    return next(signal for signal in blend if signal.name == name), blend.counts


def test_a_user_has_one_vote_in_a_stretch_of_time_however_the_rows_arrived(repeats, monkeypatch):
    monkeypatch.setattr(blocks, "CACHED_ROWS", 400)
    monkeypatch.setattr(counts, "_MOST_GROWTH", 1)
    voters, layered = prepared_signal(repeats, "popularity.voters")
    history, own = voters.history, voters.history.of_users(np.arange(repeats.num_users))
    rows = pd.DataFrame({"user": own.owners, "item": own.items, "age": (history.end_time - own.times) / 2e13})
    stretches = (rows.groupby("user").age.transform("max") - rows.age) // 20
    shares = own.weights / rows.groupby(["user", stretches]).item.transform("size")
    expected = [(shares * 0.5 ** (rows.age / half_life)).groupby(rows.item).sum() for half_life in (5, 64)]
    assert len(layered.layers) == 2 and shares.min() < 0.2
    np.testing.assert_allclose(voters.tallied.T, expected, rtol=1e-4, atol=1e-7)


def test_an_items_users_are_counted_once_across_layers(repeats, monkeypatch):
    monkeypatch.setattr(counts, "_MOST_GROWTH", 1)
    rebought, _ = prepared_signal(repeats, "habit.items")
    rows = rebought.history.of_users(np.arange(repeats.num_users))
    by_item = pd.Series(rows.owners).groupby(rows.items)
    np.testing.assert_array_equal(rebought.tallied.T, [by_item.size(), by_item.nunique()])
    assert (by_item.size() > by_item.nunique()).any()


def test_a_hub_is_an_item_that_the_table_favours_beyond_its_count(tmp_path):
    """Small circles of users share their items, so far fewer others list those than items that are met by chance."""
    random, users = np.random.default_rng(0), np.arange(600).repeat(6)
    items = np.where(users < 300, users // 10 * 6 + np.arange(3600) % 6, 180 + random.integers(180, size=3600))
    pd.DataFrame({"user_id": users, "item_id": items}).to_parquet(tmp_path / "log.parquet")
    popshift("prepare", f"input={tmp_path / 'log.parquet'}", f"out={tmp_path / 'data'}", "split=none")
    dataset = Dataset(tmp_path / "data")
    hubs, counted = prepared_signal(dataset, "near.hubs")
    sizes, table = hubs.history.item_counts, dense(counted.layers[0].tables["near"], hubs.history.num_items)
    np.testing.assert_allclose(hubs.tallied.T, [sizes**0.3 @ table, sizes @ (table > 0)], rtol=1e-5)
    values, in_circle = hubs.of_items(), dataset.ids("item").to_numpy() < 180
    assert values[:-1][in_circle, 1].max() < 0 < np.median(values[:-1][~in_circle, 1]) and not values[-1].any()
    np.testing.assert_allclose((sizes * np.log(sizes)) @ values[:-1] / sizes.sum(), 0, atol=1e-5)


def rated_log():
    random = np.random.default_rng(0)
    users = random.integers(300, size=6000)
    items = users % 4 * 30 + (random.random(6000) ** 2 * 30).astype(int)
    return pd.DataFrame({"user": users, "item": items, "time": 1_700_000_000 + 600 * np.arange(6000), "rating": 5.0})


def test_a_night_that_only_takes_likes_back_takes_their_votes(tmp_path):
    log = rated_log()
    distrib.train(log, tmp_path / "run", epochs=1, split="none", min_rating=3)
    night = log[log.item == 0].drop_duplicates("user").assign(rating=1.0, time=log.time.max() + 60)
    run = Run(distrib.update(tmp_path / "run", night, tmp_path / "next", accept=True).path)
    scorer = run.scorer("served", World(torch.device("cpu")))
    voters = scorer.blend.signals["popularity_voters"]
    assert len(scorer.blend.counts.layers) == 2
    assert np.allclose(voters.tallied, voters.tally(scorer.history, {}, [], ALONE), atol=1e-4)


def test_an_update_keeps_the_signals_of_a_random_split(tmp_path):
    model = distrib.train(rated_log(), tmp_path / "run", epochs=1, split="random")
    updated = distrib.update(model.path, None, tmp_path / "next", accept=True)
    before, after = (each.recommend_many(k=5).to_pandas() for each in (model, updated))
    assert np.allclose(before.score, after.score, atol=1e-3)
