"""The default method: each part against its formula, and the whole on logs with planted tastes."""

import io
import math

import numpy as np
import pandas as pd
import pytest
import torch
from method_cases import open_model, rows_at
from support import TASTES, all_histories, assert_same_weights, on_ranks, popshift, small_log, train
from tqdm import tqdm

from distrib import console
from distrib.data import batches
from distrib.data.history import History
from distrib.data.user_histories import UserHistories
from distrib.errors import UserError
from distrib.evaluation import calibration
from distrib.kernels import forms, strongest
from distrib.models.robust import neighbours, signals
from distrib.parallel.world import World
from distrib.ranking.ranker import Ranker
from distrib.runs.run import Run

CPU = World(torch.device("cpu"))
SMALL = ["method.dim=16", "method.neighbours=32", "train.epochs=6"]
UNSOLD = range(200, 240)


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    """Options for a log with repeats and weights, and a catalogue that tells the taste of items, unsold ones too."""
    folder = tmp_path_factory.mktemp("shop")
    rows = pd.read_parquet(small_log(folder / "log.parquet")).drop(columns="rating")
    rows.assign(amount=1 + np.arange(len(rows)) % 3).to_parquet(folder / "log.parquet")
    numbers = np.array([*range(199), *UNSOLD])
    # A third have only a category, a third only a vector, and a few neither.
    kinds = np.where(numbers % 3 == 0, None, np.char.add("kind", (numbers % TASTES).astype(str)))
    vectors = [None if number % 3 == 1 else np.eye(TASTES)[number % TASTES] + 0.01 for number in numbers]
    catalog = pd.DataFrame({"item_id": [f"i{number}" for number in numbers], "kind": kinds, "embedding": vectors})
    catalog[5:].to_parquet(folder / "items.parquet")
    return folder / "log.parquet", [f"catalog={folder / 'items.parquet'}", "repeats=true", "columns.weight=amount"]


@pytest.fixture(scope="module")
def shop_run(shop, tmp_path_factory):
    return train(shop[0], tmp_path_factory.mktemp("shop_run") / "run", *shop[1], *SMALL)


@pytest.fixture(scope="module")
def plain_run(dataset, tmp_path_factory):
    return train(dataset, tmp_path_factory.mktemp("plain_run") / "run", *SMALL)


def lists_of(run, folder, *arguments):
    popshift("recommend", f"run={run.path}", f"out={folder / 'lists.csv'}", "overwrite=true", "device=cpu", *arguments)
    return pd.read_csv(folder / "lists.csv")


def tastes(ids):
    return ids.str[1:].astype(int) % TASTES


@pytest.mark.parametrize("limit", [1, 7, 60])
@pytest.mark.parametrize("count", [50, 700, 5000])
def test_both_forms_keep_a_sums_largest_entries(count, limit, monkeypatch):
    """With few ids the kernel passes over all of them, and with many it meets the entries again."""
    monkeypatch.setattr(strongest, "_ENTRIES_AT_ONCE", 100)
    random, offsets = np.random.default_rng(limit), np.array([0, 0, 1, 9, 9, 40, 44])
    ids = random.integers(-1, count, 420, np.int32)
    ids[-3:] = count - 1, -1, 0
    # Small whole numbers, so that sums are exact in any order, and only equal ones share a level.
    values = (random.integers(1, 4, 420) * (ids >= 0)).astype(np.float32)
    starts, weights = 21 * random.integers(20, size=44), random.integers(3, size=44).astype(np.float32)
    starts[0], weights[0] = 21 * 19, 1
    parts = strongest.Summands(offsets, starts, starts + 21, weights, np.where(weights == 2, ids[starts], -1))
    expected = np.zeros((6, count + 1))
    for row, sums in enumerate(expected):
        own = slice(offsets[row], offsets[row + 1])
        for start, weight in zip(starts[own], weights[own], strict=True):
            np.add.at(sums, ids[start : start + 21], weight * values[start : start + 21])
        sums[parts.left_out[own]] = 0
        sums[sums <= np.sort(np.append(sums, np.zeros(limit)))[-limit - 1]] = 0
    for found_ids, found in (
        map(torch.from_numpy, strongest.on_host(parts, ids, values, count, limit)),
        map(torch.from_numpy, strongest.on_host(parts, ids + 1000, values, count, limit, id_shift=1000)),
        strongest.on_device(parts, torch.from_numpy(ids), torch.from_numpy(values), count, limit),
    ):
        whole = torch.zeros(6, count + 1).scatter_add(1, found_ids.long() % (count + 1), found)
        np.testing.assert_array_equal(whole, expected)


@pytest.mark.usefixtures("several_cores")
def test_the_neighbours_follow_their_formula_in_any_shard(shop_run, monkeypatch):
    monkeypatch.setattr(neighbours, "WINDOW", 4)
    monkeypatch.setattr(neighbours, "_WINDOWS_AT_ONCE", 1500)
    monkeypatch.setattr(batches, "CACHED_ROWS", 400)
    history, half_life = History(shop_run.dataset, ["train"]), 2e6
    histories, count = all_histories(history), history.num_items
    expected = np.zeros((count, count))
    for user in range(history.num_users):
        latest = {histories.items[row]: row for row in range(*histories.offsets[user : user + 2])}
        rows = sorted(latest.values())
        for place, source in enumerate(rows):
            for target in set(rows[max(place - 4, 0) : place + 5]) - {source}:
                recency = 0.5 ** ((history.end_time - histories.times[target]) / 1e9 / half_life) + 0.03
                weight = histories.weights[source] * histories.weights[target] * recency / math.sqrt(len(rows))
                expected[histories.items[source], histories.items[target]] += weight
    recent = history.decayed_counts(half_life) + 0.03 * history.item_weights
    recent *= history.item_weights.sum() / recent.sum()
    expected /= (1 + history.item_weights[:, None]) ** 0.7 * (1 + recent) ** 0.5
    table = np.zeros((count, 2 * count), np.float32)
    for shard in ((0, 70), (70, 70), (70, count)):
        for start, rows in neighbours.table_rows(history, *shard, count, half_life):
            table[start : start + len(rows)] = rows
    each_alone = UserHistories(np.arange(count + 1), np.arange(count, dtype=np.int32))
    items, sums = neighbours.summed(
        lambda _, rows: torch.from_numpy(table[rows]), each_alone, np.ones(count, np.float32), count, count, True
    )
    np.testing.assert_allclose(
        torch.zeros(count, count).scatter_add(1, items.long() % count, sums), expected, rtol=1e-4
    )


@pytest.mark.parametrize("kernels", ["auto", "tensor"])
def test_the_loss_and_its_gradient_are_the_plain_ones(shop_run, kernels):
    small = ["method.dim=4", "method.context=3", "train.batch_size=24", "train.group_size=12"]
    chosen, model, stream = open_model(shop_run.dataset, *small)
    rows, histories = rows_at(stream, 1), all_histories(model.history)
    torch.manual_seed(0)
    tables = {spec.name: torch.randn(spec.num_rows, spec.dim, requires_grad=True) for spec in model.specs}
    with forms.chosen(kernels):
        inputs = model.inputs_for(rows, fixed=kernels == "tensor")
        found = model.loss(inputs, {name: tables[name][ids] for name, ids in inputs.lookups.items()}, torch.clone)
    drawn, catalog = inputs.drawn, shop_run.dataset.catalog

    def described(features, weights, ready):
        return weights @ tables["feature"][features] + ready @ tables["feature"][catalog.num_features :]

    def softmax_loss(group, users, items, temperature):
        total, codes, weights, times = 0, rows.items[group], rows.weights[group], rows.times[group].double() / 1e9
        for row, user in enumerate(users):
            chances = weights / (1 + (times - times[row]).abs() / chosen.method.time_scale) * (torch.arange(12) != row)
            odds = [torch.cosine_similarity(user, item, 0).div(temperature).exp() for item in items]
            others = [other for other, item in enumerate(items) if codes[other] != codes[row] and item.any()]
            if user.any() and items[row].any():
                rivals = sum(odds[other] * chances[other] / chances.mean() for other in others)
                total = total + weights[row] * (1 + rivals / odds[row]).log()
        return total

    expected = 0
    for group in range(2):
        users, readers, entries = [], [], []
        for row, (user, item, context) in enumerate(
            zip(rows.users[group], rows.items[group], drawn["context"][group], strict=True)
        ):
            assert set(context.tolist()) <= set(histories.take(user[None].numpy()).items)
            users.append(tables["item"][context[context != item]].sum(0))
            if row < 6:
                names = ("context_features", "context_feature_weights", "context_ready")
                readers.append(described(*(drawn[name][group, row] for name in names)))
                own = (
                    torch.tensor(each[item]) for each in (catalog.features, catalog.feature_weights, catalog.vectors)
                )
                entries.append(described(next(own), next(own), torch.nn.functional.normalize(next(own), dim=0)))
        expected += softmax_loss(group, users, tables["item"][rows.items[group]], 0.25)
        expected += softmax_loss(group, readers, entries, 0.15)
    assert found.item() == pytest.approx(expected.item(), rel=1e-4)
    trained = [tables["item"], tables["feature"]]
    torch.testing.assert_close(
        *(torch.autograd.grad(loss, trained) for loss in (found, expected)), atol=1e-5, rtol=1e-3
    )


@pytest.mark.parametrize("name, kernels", [("plain_run", "auto"), ("shop_run", "auto"), ("shop_run", "tensor")])
def test_the_lists_are_the_best_by_the_weighted_signals(name, kernels, request):
    scorer = request.getfixturevalue(name).scorer("served", CPU)
    method, history, users = scorer.method, scorer.history, np.array([3, 40, 41, -1])
    later = history.end_time + np.array([5, 5, 6, 7])
    extra = UserHistories(np.array([0, 0, 0, 1, 4]), np.array([2, 9, 14, scorer.rankable[-1]], np.int32), later)
    histories = history.of_users(users).followed_by(extra)
    assert method.blend.kinds(histories).tolist() == [0, 0, 1, 1]
    with forms.chosen(kernels):
        lists = Ranker(scorer).top(users, 30, (), extra)
    every = method.signals(scorer.read_at, histories, np.tile(scorer.rankable, (4, 1)))
    scores = (every @ method.blend.of_users(histories).unsqueeze(2))[..., 0]
    np.testing.assert_allclose(lists.scores, scores.topk(30).values, atol=1e-4)
    used = every.abs().amax((0, 1)) > 0
    assert used.all() if name == "shop_run" else used.sum() == 4


def test_what_is_compiled_ahead_is_what_a_run_needs(plain_run, shop_run):
    for kernel, example in plain_run.model("served").method.slow_kernels:
        example()
        assert len(kernel.signatures) == 1


def test_long_work_fills_a_bar(dataset, tmp_path, monkeypatch):
    bars = []

    def progress(description, total, unit, initial=0):
        bars.append(tqdm(desc=description, total=total, initial=initial, file=io.StringIO()))
        return bars[-1]

    monkeypatch.setattr(console, "progress", progress)
    run = train(dataset, tmp_path / "run", *SMALL, "train.max_steps=2")
    popshift("export", f"run={run.path}", f"out={tmp_path / 'vectors'}", "device=cpu")
    assert {"Counting neighbours", "Scoring valid", "Scoring test", "Exporting"} <= {bar.desc for bar in bars}
    assert all(bar.n == bar.total for bar in bars)


def test_calibration_finds_planted_weights_and_keeps_those_that_it_cannot_tell():
    torch.manual_seed(0)
    found, planted, prior = torch.randn(3000, 30, 3), torch.tensor([2.0, -1.0, 0.0]), torch.tensor([0.5, 0.5, 0.7])
    found[..., 2] = 4
    is_present = torch.rand(3000, 30) < 0.8
    chosen = torch.multinomial((found @ planted + is_present.log()).softmax(1), 1)
    gains = torch.zeros(3000, 30).scatter(1, chosen, 1.0)
    fitted = calibration._fit(found, gains, is_present, prior, torch.tensor(50), CPU)
    np.testing.assert_allclose(fitted, [2, -1, 0.7], atol=0.15)
    few = slice(calibration.FEWEST_USERS - 1)
    assert calibration._fit(found[few], gains[few], is_present[few], prior, torch.tensor(50), CPU).equal(prior)


def test_the_weights_that_score_a_period_know_nothing_of_it(plain_run, log, tmp_path):
    rows = pd.read_parquet(log)
    is_test = rows.timestamp * 10**9 >= plain_run.dataset.time_spans["test"][0]
    rows.loc[is_test, "item_id"] = np.random.default_rng(0).permutation(rows.item_id[is_test].to_numpy())
    rows.to_parquet(tmp_path / "log.parquet")
    other = train(tmp_path / "log.parquet", tmp_path / "run", *SMALL)
    ours, theirs = (
        {role: run.scorer(role, CPU).method.blend.weights for role in ("before", "served")}
        for run in (plain_run, other)
    )
    assert ours["before"].equal(theirs["before"])
    assert not ours["before"].equal(plain_run.model("before").method.blend.weights)
    taste = signals.NAMES.index("taste")
    assert theirs["served"][0, 0, taste] < ours["served"][0, 0, taste] - 0.5


def test_a_visitor_gets_their_taste_and_a_known_history_its_users_list(plain_run, log, tmp_path):
    rows = pd.read_parquet(log)
    visit = pd.DataFrame({"user_id": "u1002", "item_id": ["i2", "i7"], "rating": 5.0, "timestamp": 1_800_000_000})
    again = rows.query("user_id == 'u7'").drop_duplicates("item_id", keep="last").assign(user_id="u1007")
    pd.concat([visit, again]).to_parquet(tmp_path / "history.parquet")
    lists = lists_of(plain_run, tmp_path, f"history={tmp_path / 'history.parquet'}", "k=10")
    assert (tastes(lists.item_id) == tastes(lists.user_id)).mean() >= 0.9
    own = lists_of(plain_run, tmp_path, "k=10").query("user_id == 'u7'")
    assert len(set(own.item_id) & set(lists.query("user_id == 'u1007'").item_id)) >= 9


def test_unsold_items_are_ranked_by_their_category_or_their_vector(shop_run, tmp_path):
    for remainder in (0, 1):
        (tmp_path / "items.txt").write_text("".join(f"i{number}\n" for number in UNSOLD if number % 3 == remainder))
        lists = lists_of(shop_run, tmp_path, f"items={tmp_path / 'items.txt'}", "k=2")
        assert (tastes(lists.item_id) == tastes(lists.user_id)).mean() > 0.9


def test_repeats_learn_what_is_bought_again(log, tmp_path):
    rows = pd.read_parquet(log).drop(columns="rating")
    is_staple = np.arange(len(rows)) % 4 == 0
    rows.loc[is_staple, "item_id"] = "i" + (rows.user_id[is_staple].str[1:].astype(int) * 7 % 199).astype(str)
    rows.to_parquet(tmp_path / "log.parquet")
    firsts = lists_of(train(tmp_path / "log.parquet", tmp_path / "run", "repeats=true", *SMALL), tmp_path, "k=1")
    assert (firsts.item_id.str[1:].astype(int) == firsts.user_id.str[1:].astype(int) * 7 % 199).mean() > 0.7


def test_a_signal_that_is_left_out_keeps_no_weight(dataset, tmp_path):
    run = train(dataset, tmp_path / "run", *SMALL, "train.max_steps=2", "method.without=[near]")
    assert not run.scorer("served", CPU).method.blend.weights[..., signals.NEAR].any()
    with pytest.raises(UserError, match="method.without has luck"):
        train(dataset, tmp_path / "other", "method.without=[luck]")


@pytest.mark.sharded
def test_three_sharded_ranks_give_one_ranks_model_and_lists(shop, shop_run, tmp_path):
    out, lists = tmp_path / "run", tmp_path / "three.csv"
    training = ["train", f"data={shop[0]}", f"out={out}", "device=cpu", "parallel=sharded", *shop[1], *SMALL]
    assert on_ranks(3, [training, ["recommend", f"run={out}", f"out={lists}", "device=cpu"]]) == [None, None]
    assert_same_weights(Run(out).weights_path("held_out"), shop_run.weights_path("held_out"))
    three, one = pd.read_csv(lists), lists_of(shop_run, tmp_path)
    np.testing.assert_allclose(three.score, one.score, atol=0.01)
    assert (three.item_id == one.item_id).mean() > 0.98
