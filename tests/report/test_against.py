"""The verdict against the system that a shop runs today."""

import json
import re

import numpy as np
import pandas as pd
import pytest
from support import TASTES, popshift, train

import distrib
from distrib.data.dataset import Dataset
from distrib.errors import UserError
from distrib.jobs.backtest_lists import _by_period
from distrib.report.findings import Findings

NAME = "<b>ours"
DAYS = ["2024-02-15", "2024-02-25"]
READING = {"repeats": True, "min_rating": 1}


def number(ids):
    return ids.str[1:].astype(int)


@pytest.fixture(scope="module")
def shop(log, tmp_path_factory):
    """Today's system lists five items of the user's taste, and serves only users with an even number."""
    folder = tmp_path_factory.mktemp("against")
    pd.DataFrame({"item_id": [f"i{n}" for n in range(199)], "price": np.arange(199.0), "shelf": "a"}).to_csv(
        folder / "items.csv", index=False
    )
    (folder / "lists").mkdir()
    for start, day in enumerate(DAYS):
        rows = [(f"u{u}", f"i{(start + r) * TASTES + u % TASTES}", r + 1) for u in range(0, 401, 2) for r in range(5)]
        pd.DataFrame(rows, columns=["user_id", "item_id", "rank"]).to_csv(folder / f"lists/{day}.csv", index=False)
    return folder


def backtest(log, shop, out, **more):
    given = {"recommendations": {NAME: shop / "lists/*.csv"}, "against": NAME, "value": "price"} | more
    given |= {"methods": ["softmax"], "periods": 2, "every": "10d", "start": DAYS[0], "catalog": shop / "items.csv"}
    return distrib.backtest(log, out, options={"train.epochs": 4, "method.dim": 16}, **given, **READING)


@pytest.fixture(scope="module")
def done(log, shop):
    backtest(log, shop, shop / "out")
    return shop / "out"


def test_a_backtest_is_judged_on_the_users_whom_the_system_serves(done, log, shop):
    metrics, rows = json.loads((done / "metrics.json").read_text()), pd.read_parquet(log)
    for day, period in zip(DAYS, metrics["periods"], strict=True):
        start = pd.Timestamp(day).timestamp()
        pairs = rows[rows.timestamp.between(start, start + 864_000, "left")].drop_duplicates(["user_id", "item_id"])
        hits, is_even = pairs.merge(pd.read_csv(shop / f"lists/{day}.csv")), number(pairs.user_id) % 2 == 0
        theirs, users = period["scores"][NAME], pairs.user_id[is_even].nunique()
        assert theirs["users"] == users and theirs["precision@20"] == pytest.approx(len(hits) / users / 20)
        assert theirs["hit_value@20"] == pytest.approx(number(hits.item_id).sum() / users)
        assert period["scores"]["softmax"]["unserved"]["users"] == pairs.user_id[~is_even].nunique()
    scores, lift = metrics["overall"]["scores"], metrics["overall"]["lift"]["softmax"]
    assert lift["baseline"] == NAME
    assert lift["value"] == pytest.approx(scores["softmax"]["ndcg@20"] / scores[NAME]["ndcg@20"] - 1)
    screen = (done / "report.html").read_text().partition("</header>")[0]
    assert f"<b>{lift['value']:+.1%}</b> against <bdi>&lt;b&gt;ours" in screen and NAME not in screen
    assert "ours does not serve" in screen and f"{100 * scores['softmax']['hit_value@20']:,.2f} by price" in screen


def test_changed_lists_are_not_taken_for_a_finished_backtest(done, log, shop):
    with pytest.raises(UserError, match="digest of <b>ours's files"):
        backtest(log, shop, done, recommendations={NAME: shop / "lists/*15.csv"})


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["w9.csv", "w10.csv"], ["w9.csv", "w10.csv"]),
        (
            ["2024-02-01.csv", "2024-02-14.csv", "2024-02-25.csv", "2024-02-26.csv"],
            ["2024-02-14.csv", "2024-02-25.csv"],
        ),
        (["day=2024-02-15/a.csv", "day=2024-02-15/b.csv"], ["day=2024-02-15/a.csv day=2024-02-15/b.csv"] * 2),
        (["1/a.csv", "1/b.csv", "1/other.tsv", "2/a.csv"], ["1/a.csv 1/b.csv", "2/a.csv"]),
        (["2024-02-15-a.csv", "2024-02-15-b.csv"], ["2024-02-15-a.csv 2024-02-15-b.csv"] * 2),
        (["2024-03-09-a.csv", "2024-03-09-b.csv"], "first period starts on 2024-02-15"),
        (["2024-03-09.csv", "latest.csv"], "dated after its period"),
        (["2024-02-16.csv", "2024-02-25.csv"], "first period starts on 2024-02-15"),
        (["all.csv"], "one for each of the 2 periods.*2024-02-15 00:00, 2024-02-25 00:00"),
    ],
)
def test_no_period_gets_lists_from_after_its_start(done, tmp_path, names, expected):
    for name in names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("user_id,item_id,rank\n")
    arguments = "als", f"{tmp_path}/**/*.csv", Dataset(done / "dataset"), "UTC"
    if isinstance(expected, str):
        with pytest.raises(UserError, match=expected):
            _by_period(*arguments)
    else:
        assert _by_period(*arguments) == [tuple(str(tmp_path / name) for name in each.split()) for each in expected]


@pytest.mark.parametrize(
    ("given", "message"),
    [({"against": "als"}, "not one of <b>ours, popular, buy_again"), ({"value": "shelf"}, "column of numbers")],
)
def test_a_mistake_is_refused_before_training(log, shop, tmp_path, given, message):
    with pytest.raises(UserError, match=message):
        backtest(log, shop, tmp_path / "out", **given)
    assert not list(tmp_path.iterdir())


def test_a_report_against_the_runs_own_lists_for_half_of_the_users_finds_no_lift(log, shop, tmp_path):
    run = train(log, tmp_path / "run", "method=softmax", "train.epochs=2", "refit=false", f"catalog={shop}/items.csv")
    lists = distrib.load(run.path).recommend_many(exclude=["train", "valid"]).to_pandas()
    lists[number(lists.user_id) % 2 == 0].to_parquet(tmp_path / "als.parquet")
    arguments = ["report", f"runs=[{run.path}]", f"recommendations=[{tmp_path}/als.parquet]", "dials=[0]"]
    popshift(*arguments, "against=als", "value=price", f"out={tmp_path}/page.html")
    page = (tmp_path / "page.html").read_text()
    assert "<h1>The data cannot tell whether run beats als.parquet" in page and "<b>0</b> against" in page
    assert "first rows" not in page
    assert len(set(re.search(r"value of (\S+) by price, .* with (\S+)\. ", page).groups())) == 1
    with pytest.raises(UserError, match="must name one of run, als.parquet, popular"):
        popshift(*arguments, "against=bpr", f"out={tmp_path}/other.html")


@pytest.mark.parametrize(("own", "reach", "is_named"), [(0.01, 0.002, True), (0.01, 0.03, False), (0.027, 0, False)])
def test_a_loss_is_named_if_it_is_large_and_clear(own, reach, is_named):
    def scores(recall):
        return {"users": 9, "new_recall@20": recall, "intervals": {"new_recall@20": [recall - reach, recall + reach]}}

    losses = Findings([{"m": scores(own), "popular": scores(0.03)}], 20).losses("m", ["popular"])
    expected = "m loses on items that are new to the user: it reaches 33% of popular's recall (0.0100 against 0.0300)."
    assert losses == [expected] * is_named


def test_a_clear_loss_is_named_although_a_better_rival_is_within_chance():
    def scores(recall, reach):
        return {"users": 9, "new_recall@20": recall, "intervals": {"new_recall@20": [recall - reach, recall + reach]}}

    period = {"m": scores(0.01, 0), "popular": scores(0.03, 0), "noisy": scores(0.04, 0.04)}
    (loss,) = Findings([period], 20).losses("m", ["noisy", "popular"])
    assert "popular's" in loss


def test_a_period_in_which_nobody_is_served_counts_and_a_name_stays_text(log, shop, tmp_path):
    rows, start = pd.read_parquet(log), pd.Timestamp(DAYS[0]).timestamp()
    absent = min(set(rows.user_id) - set(rows.user_id[rows.timestamp.between(start, start + 864_000)]))
    for name, users in ((DAYS[0], [absent]), (f"{DAYS[1]}-a", range(200)), (f"{DAYS[1]}-b", range(200, 401))):
        ids = [user if user == absent else f"u{user}" for user in users]
        pd.DataFrame({"user_id": ids, "item_id": "i1", "rank": 1}).to_csv(tmp_path / f"{name}.csv", index=False)
    metrics = backtest(log, shop, tmp_path / "out", recommendations={"=1+1": tmp_path / "*.csv"}, against="=1+1")
    first, second = (period["scores"]["softmax"] for period in metrics["periods"])
    share = first["unserved"]["users"] / (first["unserved"]["users"] + second["users"])
    assert f"does not serve {share:.1%}" in (tmp_path / "out/report.html").read_text()
    assert "'=1+1" in set(pd.read_csv(tmp_path / "out/scores.csv").method)
