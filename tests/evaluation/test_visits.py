"""What follows a user's first rows of a period, against plain loops."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from support import popshift, train

import distrib
from distrib.data.history import History
from distrib.evaluation.truth import Truth
from distrib.evaluation.visits import Visits
from distrib.parallel.world import World
from distrib.runs.run import Run

CPU = World(torch.device("cpu"))
GROUPS, ITEMS = 12, 240


def sessions(count=1500, seed=0):
    """A session stays within one group of items. A third of them belong to a few returning users."""
    random = np.random.default_rng(seed)
    rows = []
    for session in range(count):
        user, group = session if session % 3 else -1 - random.integers(80), random.integers(GROUPS)
        for click in range(random.integers(1, 8)):
            item = group + GROUPS * int(random.random() ** 2 * ITEMS / GROUPS)
            rows.append((user, item, 1_700_000_000 + 600 * session + click))
    return pd.DataFrame(rows, columns=["user_id", "item_id", "timestamp"])


def visits_by_loops(rows, start, repeats):
    """By user: the items that are shown, and those to find."""
    past, visits = rows[rows.timestamp < start].groupby("user_id").item_id.agg(set), {}
    for user, own in rows[rows.timestamp >= start].groupby("user_id"):
        items = (own if repeats else own.drop_duplicates("item_id", keep="last")).item_id.tolist()
        shown = items[: min(len(items) - 1, 3)]
        wanted = set(items[len(shown) :]) - (set() if repeats else past.get(user, set()))
        if shown and wanted:
            visits[user] = shown, wanted
    return visits


@pytest.mark.parametrize("repeats", [False, True])
def test_the_first_rows_are_shown_and_the_rest_are_to_be_found(repeats, tmp_path):
    dataset = distrib.prepare(rows := sessions(), tmp_path / "data", repeats=repeats)
    user_ids, item_ids = (dataset.ids(side).to_numpy() for side in ("user", "item"))
    visits = Visits(Truth(dataset, "test"), 10_000)
    users = visits.users()
    shown, pairs = visits.shown(users), visits.pairs(users)
    found = {
        user_ids[user]: (
            item_ids[shown.items[shown.owners == place]].tolist(),
            set(item_ids[pairs.items[pairs.liked & (pairs.rows == place)]]),
        )
        for place, user in enumerate(users)
    }
    assert found == visits_by_loops(rows, dataset.bounds["test"][0] / 1e9, repeats)
    is_shown = np.isin(pairs.rows << 32 | pairs.items, shown.owners << 32 | shown.items)
    assert is_shown.any() == repeats and pairs.repeated[is_shown].all()
    assert 0 < len(sample := Visits(Truth(dataset, "test"), 20).users()) <= 20 and np.isin(sample, users).all()
    known = Visits(Truth(dataset, "test"), 10_000, item_ids % 2 == 0)
    shown = known.shown(known.users())
    assert len(shown) and shown.lengths.min() > 0 and not (item_ids[shown.items] % 2).any()


def test_visits_to_fit_on_are_cut_anywhere_in_their_first_rows(tmp_path):
    rows = pd.DataFrame({"user_id": np.arange(6000) // 12, "item_id": np.arange(6000) % 97, "timestamp": 1_700_000_000})
    dataset = distrib.prepare(rows.assign(timestamp=rows.timestamp + 60 * rows.index), tmp_path / "data")
    visits = Visits(Truth(dataset, "test"), 10_000, np.ones(97, bool))
    assert set(visits.shown(visits.users()).lengths) == set(range(1, 9))


def test_rows_of_one_time_are_not_shown_by_their_codes(tmp_path):
    baskets = sessions().assign(timestamp=lambda rows: rows.timestamp // 600 * 600)
    visits = Visits(Truth(distrib.prepare(baskets, tmp_path / "data"), "test"), 10_000)
    users = visits.users()
    shown, pairs = visits.shown(users), visits.pairs(users)
    assert 0.3 < np.mean(shown.items[shown.offsets[:-1]][pairs.rows] < pairs.items) < 0.7


def ndcg(items, wanted):
    gains = 1 / np.log2(np.arange(20) + 2)
    return gains[: len(items)] @ [item in wanted for item in items] / gains[: len(wanted)].sum()


@pytest.mark.parametrize(("method", "repeats"), [("robust", False), ("softmax", True)])
def test_a_visit_is_scored_on_the_list_that_history_gives(method, repeats, tmp_path, capsys):
    (rows := sessions()).to_parquet(tmp_path / "log.parquet")
    options = [f"method={method}", f"repeats={repeats}", "refit=false", "train.epochs=4", "method.dim=16"]
    run = train(tmp_path / "log.parquet", tmp_path / "run", *options)
    scores, start = run.metrics["visits"]["test"], run.dataset.bounds["test"][0] / 1e9
    visits, later = visits_by_loops(rows, start, repeats), rows[rows.timestamp >= start]
    later = later if repeats else later.drop_duplicates(["user_id", "item_id"], keep="last")
    shown = pd.concat(later[later.user_id == user][: len(items)] for user, (items, _) in visits.items())
    lists = distrib.load(run.path).recommend_many(history=shown, exclude=[] if repeats else ["train", "valid"])
    lists = lists.to_pandas().groupby("user_id").item_id.agg(list)
    by_user = pd.Series({user: ndcg(lists[user], wanted) for user, (_, wanted) in visits.items()})
    is_new = ~by_user.index.isin(rows.user_id[rows.timestamp < start])
    assert (scores["model"]["users"], scores["model"]["cold"]["users"]) == (len(visits), is_new.sum())
    assert scores["model"]["ndcg@20"] == pytest.approx(by_user.mean())
    assert scores["model"]["cold"]["ndcg@20"] == pytest.approx(by_user[is_new].mean())
    assert scores["model"]["cold"]["ndcg@20"] > 2 * run.metrics["test"]["cold"]["ndcg@20"]
    assert f"visits: {method}" in capsys.readouterr().out
    assert distrib.evaluate(run.path)["visits"] == run.metrics["visits"]

    popular = run.baselines.rankers(History(run.dataset, ["train", "valid"]), CPU)["popular"]
    order = run.dataset.ids("item").to_numpy()[popular.top(np.array([-1]), ITEMS, ()).items[0]]
    past, expected = rows[rows.timestamp < start].groupby("user_id").item_id.agg(list), []
    for user, (items, wanted) in visits.items():
        had = [] if repeats else [*items, *past.get(user, [])]
        expected.append(ndcg(order[~np.isin(order, had)][:20], wanted))
    assert scores["popular"]["ndcg@20"] == pytest.approx(np.mean(expected))

    assert scores["item_to_item"]["ndcg@20"] > 2 * scores["popular"]["ndcg@20"] and ("buy_again" in scores) == repeats

    popshift("report", f"runs=[{run.path}]", "dials=[0]", f"out={tmp_path}/report.html")
    assert f"{scores['model']['cold']['ndcg@20']:.4f}" in (tmp_path / "report.html").read_text()


def test_a_backtest_scores_the_visits_of_each_period(tmp_path, capsys):
    options = {"train.epochs": 2, "method.dim": 8}
    metrics = distrib.backtest(
        sessions(), tmp_path / "out", methods=["bpr", "robust"], periods=2, seeds=2, options=options
    )
    # The default's own table and the one that is counted for another method are the same.
    for own, counted in zip(metrics["visits"]["robust"], metrics["visits"]["bpr"], strict=True):
        assert own["item_to_item"] == counted["item_to_item"]
    first, second = metrics["visits"]["bpr"]
    assert first["model"]["users"] == first["popular"]["users"] > 0 and first["model"] != second["model"]
    assert "Shown a user's first rows, " in capsys.readouterr().out
    assert "Visitors" in (tmp_path / "out" / "report.html").read_text()


@pytest.mark.parametrize("options", [{"repeats": True}, {"seen": ["purchase"]}])
def test_what_a_visitor_has_just_viewed_is_not_buried_where_only_purchases_are_hits(options, tmp_path):
    random, rows = np.random.default_rng(0), []
    for session in range(3000):
        user, time = int(random.integers(1200)), 1_600_000_000 + 3000 * session
        items = user % 10 * 30 + random.choice(30, 6, replace=False)
        rows += [(user, item, time + place, "view") for place, item in enumerate(items[:5])]
        rows.append((user, random.choice(items), time + 9, "purchase"))
    log = pd.DataFrame(rows, columns=["user_id", "item_id", "timestamp", "event"])
    model = distrib.train(log, tmp_path / "run", epochs=1, hits=["purchase"], **options)
    visits = log[-600:].query("event == 'view'").assign(user_id=np.arange(500) // 5 + 10**6)
    lists = model.recommend_many(k=30, history=visits.drop(columns="timestamp")).to_pandas()
    viewed = lists.merge(visits, on=["user_id", "item_id"])
    weights = json.loads((model.path / "manifest.json").read_text())["models"]["served"]["weights"]["visiting"][
        "weights"
    ]
    assert len(viewed) == len(visits) and min(weights[name]["base"] for name in ("habit.last", "habit.fast")) > -1
    # Only with repeats does the dataset show that they are bought.
    assert "seen" in options or viewed["rank"].mean() < 6


def test_the_baseline_does_not_follow_the_models_options(tmp_path):
    def baseline(name, **options):
        return Run(distrib.train(sessions(), tmp_path / name, epochs=1, options=options).path).metrics["visits"]["test"]

    plain, few = baseline("plain"), baseline("few", **{"method.neighbours": 2})
    assert plain["model"] != few["model"] and plain["item_to_item"] == few["item_to_item"]
