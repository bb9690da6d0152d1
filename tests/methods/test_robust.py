"""The default method: each part against its formula, and the whole on logs with planted tastes."""

import io
from itertools import pairwise

import numpy as np
import pandas as pd
import pytest
import torch
from method_cases import open_model, rows_at
from support import TASTES, all_histories, assert_same_weights, on_ranks, popshift, small_log, train
from tqdm import tqdm

from distrib import console
from distrib.data.user_histories import UserHistories
from distrib.errors import UserError
from distrib.evaluation.logit import Choices, fit_logit
from distrib.kernels import forms
from distrib.models.signals import history_rows, order
from distrib.models.signals.history_rows import HistoryRows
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

    def softmax_loss(group, users, items, temperature, first=0):
        total, codes, weights, times = 0, rows.items[group], rows.weights[group], rows.times[group].double() / 1e9
        for row, user in enumerate(users, first):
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
            zip(rows.users[group, :6], rows.items[group, :6], drawn["context"][group], strict=True)
        ):
            assert set(context.tolist()) <= set(histories.take(user[None].numpy()).items)
            users.append(tables["item"][context[context != item]].sum(0))
            names = ("context_features", "context_feature_weights", "context_ready")
            readers.append(described(*(drawn[name][group, row] for name in names)))
            own = (torch.tensor(each[item]) for each in (catalog.features, catalog.feature_weights, catalog.vectors))
            entries.append(described(next(own), next(own), torch.nn.functional.normalize(next(own), dim=0)))
        expected += softmax_loss(group, users, tables["item"][rows.items[group]], chosen.method.temperature)
        expected += softmax_loss(group, readers, entries, 0.6 * chosen.method.temperature)
        encoder, followers = model.method.blend.signals["order"], []
        for row, earlier in enumerate(drawn["earlier"][group], 6):
            own, weights = (
                histories.take(rows.users[group, row, None].numpy()),
                drawn["earlier_weights"][:, group, row - 6],
            )
            before = own.items[own.times < rows.times[group, row].item()][::-1]
            for item, weight, (start, stop) in zip(earlier.tolist(), weights[-1], pairwise(order._EDGES), strict=True):
                assert not weight or (item in before[start:stop] and item != rows.items[group, row])
            averages = torch.nn.functional.normalize(weights @ tables["item"][earlier])
            values, gates = (averages.flatten() @ encoder.gated).chunk(2)
            followers.append((averages * encoder.scales).sum(0) + values * gates.sigmoid())
        temperature = order._TEMPERATURE * chosen.method.temperature
        expected += softmax_loss(group, followers, tables["item"][rows.items[group]], temperature, 6)
    assert found.item() == pytest.approx(expected.item(), rel=1e-4)
    trained = [tables["item"], tables["feature"], *model.method.parameters()]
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
    blend, rows = method.blend, scorer.rows_of(histories)
    assert rows.is_visiting.tolist() == [False, False, True, True]
    with forms.chosen(kernels):
        lists = Ranker(scorer).top(users, 30, (), extra)
    with torch.no_grad():
        every = blend.values(scorer.read_at, scorer.pick, rows, np.tile(scorer.rankable, (4, 1)))
    scores = (every @ blend.weights_of(rows).unsqueeze(2))[..., 0]
    np.testing.assert_allclose(lists.scores, scores.topk(30).values, atol=1e-4)
    assert every.abs().amax((0, 1)).all()
    assert ({"content", "kind", "habit"} <= set(blend.signal_of_term)) == (name == "shop_run")


def test_one_users_request_in_arrays_scores_as_a_batch_in_tensors(shop_run, monkeypatch):
    monkeypatch.setattr(history_rows, "LATEST_ROWS", 18)
    scorer, users = shop_run.scorer("served", CPU), np.array([3, 40, 41, -1])
    later = scorer.history.end_time + np.array([5, 5, 5, 7])
    extra = UserHistories(np.array([0, 0, 0, 1, 4]), np.array([2, 9, scorer.rankable[-1], 9], np.int32), later)
    ranker = Ranker(scorer)
    alone = [ranker.top(users[[place]], 1000, (), extra.take(np.array([place]))).scores[0] for place in range(4)]
    assert scorer.blend.takes_arrays and isinstance(scorer.user_terms(users[:1], "default")[1][0].values, np.ndarray)
    np.testing.assert_allclose(alone, ranker.top(users, 1000, (), extra).scores, atol=1e-4)


def test_a_traced_visitor_scores_as_a_history_does(shop_run):
    scorer, items = shop_run.scorer("served", CPU), np.array([2, 9, 2, 14, 205], np.int32)
    visit = UserHistories(np.array([0, 5]), items, scorer.history.end_time + 1 + np.arange(5))

    class Visitor(torch.nn.Module):
        def forward(self, items):
            vectors, terms = scorer.blend.user_terms(scorer.pick, HistoryRows.of_visitor(items, has_times=True))
            return vectors, [(each.items, each.values.detach()) for each in terms]

    def dense(terms):
        return sum(np.bincount(np.asarray(items) % 300, values, 300) for items, values in terms)

    with forms.chosen("tensor"), torch.no_grad():
        Visitor()(torch.arange(3))
        traced = torch.export.export(Visitor(), (torch.arange(3),), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}])
    (vectors, terms), found = (
        scorer.user_terms(np.array([-1]), "default", visit),
        traced.module()(torch.tensor(items).long()),
    )
    torch.testing.assert_close(found[0], vectors, atol=1e-4, rtol=0)
    np.testing.assert_allclose(dense(found[1]), dense(each[1:] for each in terms), atol=1e-4, rtol=0)


def test_what_is_compiled_ahead_is_what_a_run_needs(plain_run, shop_run):
    for kernel, example in plain_run.model("served").method.slow_kernels:
        example()
        assert len(kernel.signatures) == 1


def test_scores_that_were_recorded_between_epochs_are_those_of_the_stored_run(plain_run, tmp_path):
    popshift("evaluate", f"run={plain_run.path}", f"out={tmp_path / 'again.json'}", "device=cpu")
    again = pd.read_json(tmp_path / "again.json", typ="series")
    assert again["valid"]["ndcg@20"] == pytest.approx(plain_run.metrics["valid"]["ndcg@20"], abs=1e-9)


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


def test_the_fit_finds_planted_weights_and_keeps_those_that_it_cannot_tell():
    torch.manual_seed(0)
    values, traits = torch.randn(3000, 30, 3), torch.stack([torch.ones(3000), torch.randn(3000)], 1)
    planted, prior = torch.tensor([[2.0, -1, 0], [0, 0.5, 0]]), torch.tensor([[0.5, 0.5, 0.7], [0, 0, 0]])
    values[..., 2] = 4
    is_present = torch.rand(3000, 30) < 0.8
    scores = (values * (traits @ planted).unsqueeze(1)).sum(2) + is_present.log()
    gains = torch.zeros(3000, 30).scatter(1, torch.multinomial(scores.softmax(1), 1), 1.0)
    choices = Choices(values, traits, gains, is_present, is_present)
    fitted, hits = fit_logit(choices, prior, 0, torch.tensor(50), CPU)
    np.testing.assert_allclose(fitted, [[2, -1, 0.7], [0, 0.5, 0]], atol=0.15)
    # An earlier period with as many hits, which said otherwise, has about half the say.
    shift = torch.tensor([[0.4, 0, 0], [0, 0, 0]])
    both, all_hits = fit_logit(choices, fitted + shift, hits, torch.tensor(0.01), CPU)
    assert (hits, all_hits) == (3000, 6000) and 0.2 < both[0, 0] - fitted[0, 0] < 0.3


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
    personal = [
        term.name in ("taste", "taste.distinct", "order") for term in plain_run.model("served").method.blend.terms
    ]
    assert theirs["served"][0, 0, personal].sum() < ours["served"][0, 0, personal].sum() - 0.5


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
    found = []
    for name, without in {"whole": "", "no_habit": "had,habit"}.items():
        run = train(tmp_path / "log.parquet", tmp_path / name, "repeats=true", *SMALL, f"method.without=[{without}]")
        firsts = lists_of(run, tmp_path, "k=1")
        found.append((firsts.item_id.str[1:].astype(int) == firsts.user_id.str[1:].astype(int) * 7 % 199).mean())
    assert found[0] > 0.6 and found[1] < 0.45


def test_a_signal_that_is_left_out_keeps_no_weight(dataset, tmp_path):
    run = train(dataset, tmp_path / "run", *SMALL, "train.max_steps=2", "method.without=[near,trend]")
    weights = run.manifest.models["served"].weights["returning"]["weights"]
    assert "near" not in weights and weights["count"]["base"]
    assert not any(weight for name in ("trend", "trend.slow") for weight in weights[name].values())
    with pytest.raises(UserError, match="method.without has luck"):
        train(dataset, tmp_path / "other", "method.without=[luck]")


def test_what_comes_next_is_learnt_in_its_direction(tmp_path):
    """Each user walks round a ring of items, so the item before a visitor's is as near as the one after."""
    random = np.random.default_rng(0)
    users, steps = np.repeat(np.arange(600), 8), np.tile(np.arange(8), 600)
    times = 1_700_000_000 + random.integers(10**7, size=600)[users] + 60 * steps
    rows = pd.DataFrame(
        {"user_id": users, "item_id": (random.integers(60, size=600)[users] + steps) % 60, "timestamp": times}
    )
    rows.to_parquet(tmp_path / "log.parquet")
    pd.DataFrame({"user_id": 1000 + np.arange(60), "item_id": np.arange(60)}).to_csv(tmp_path / "one.csv", index=False)
    found = {}
    for name, without in {"order": "follows", "follows": "order", "neither": "order,follows"}.items():
        run = train(tmp_path / "log.parquet", tmp_path / name, "split=last", *SMALL, f"method.without=[{without}]")
        lists = lists_of(run, tmp_path, f"history={tmp_path / 'one.csv'}", "k=1")
        found[name] = ((lists.item_id - lists.user_id + 1000) % 60).isin([1, 2]).mean()
    assert min(found["order"], found["follows"]) > 0.9 > 0.7 > found["neither"]


def test_an_unsold_item_ranks_with_its_kind_from_counts_alone(shop, tmp_path):
    run = train(
        shop[0], tmp_path / "run", *shop[1], *SMALL, "train.max_steps=1", "method.without=[content,new_content]"
    )
    (tmp_path / "items.txt").write_text("".join(f"i{number}\n" for number in UNSOLD if number % 3))
    lists = lists_of(run, tmp_path, f"items={tmp_path / 'items.txt'}", "k=2")
    assert (tastes(lists.item_id) == tastes(lists.user_id)).mean() > 0.9


@pytest.mark.sharded
def test_three_sharded_ranks_give_one_ranks_model_and_lists(shop, shop_run, tmp_path):
    out, lists = tmp_path / "run", tmp_path / "three.csv"
    training = ["train", f"data={shop[0]}", f"out={out}", "device=cpu", "parallel=sharded", *shop[1], *SMALL]
    assert on_ranks(3, [training, ["recommend", f"run={out}", f"out={lists}", "device=cpu"]]) == [None, None]
    for role in shop_run.manifest.models:
        assert_same_weights(Run(out).weights_path(role), shop_run.weights_path(role))
    three, longer = pd.read_csv(lists), lists_of(shop_run, tmp_path, "k=25")
    # Ranks add in another order, so two items whose scores agree to the rounding may change places. No others may.
    both = three.merge(longer, "left", ["user_id", "item_id"], suffixes=("", "_on_one"))
    np.testing.assert_allclose(three.score, longer.score[longer["rank"] <= 20], rtol=0, atol=1e-5)
    np.testing.assert_allclose(both.score, both.score_on_one, rtol=0, atol=1e-5)


def test_a_long_tail_split_is_ranked_without_times_and_long_histories_get_more_context(tmp_path):
    rows = pd.DataFrame({"user_id": np.arange(8000) % 40, "item_id": np.arange(8000) % 401})
    rows.assign(timestamp=1_700_000_000 + 60 * rows.index).to_parquet(tmp_path / "log.parquet")
    run = train(tmp_path / "log.parquet", tmp_path / "run", "split=longtail", "train.max_steps=2")
    scorer = run.scorer("served", CPU)
    rows = scorer.rows_of(scorer.history.of_users(np.arange(3)))
    assert run.dataset.has_times and not rows.later.any()
    assert set(scorer.blend.signal_of_term) == {"taste", "popularity", "near"}
    assert 12 < run.options.method.context < 20
