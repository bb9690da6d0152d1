"""`split=last`: each user's last row is the test, and the one before it is valid."""

import numpy as np
import pandas as pd
import pytest
from support import popshift, train

import distrib
from distrib.errors import UserError

ITEMS = 60


def chains(users=300, seed=0):
    """Users step from an item to the next, mostly, with three rows a day. The users' rows are interleaved."""
    random = np.random.default_rng(seed)
    rows = []
    for user in range(users):
        steps = random.choice([1, 2, 3], random.integers(1, 12), p=[0.8, 0.1, 0.1])
        day = random.integers(400)
        for place, item in enumerate((random.integers(ITEMS) - steps.cumsum()) % ITEMS):
            rows.append((user, item, 1_700_000_000 + 86_400 * (day + place // 3), place))
    return pd.DataFrame(rows, columns=["user_id", "item_id", "timestamp", "place"]).sort_values("place", kind="stable")


def places_from_the_end(rows):
    users = rows.groupby("user_id")
    return users.cumcount(ascending=False).where(users.item_id.transform("size") >= 3, 2)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("last")
    chains().drop(columns="place").to_csv(folder / "log.csv", index=False)
    return train(folder / "log.csv", folder / "run", "split=last", "train.epochs=1", "method.dim=8")


@pytest.mark.parametrize("form", ["table", "files", "dates", "nanoseconds"])
def test_rows_of_one_time_keep_the_order_of_the_files(form, tmp_path):
    rows = chains()
    log = rows.drop(columns="place")
    if form == "nanoseconds":
        log["timestamp"] = 1_700_000_000 * 10**9 + rows.place // 3
    if form == "dates":
        log["timestamp"] = pd.to_datetime(log.timestamp, unit="s").dt.strftime("%Y-%m-%d")
    if form in ("files", "dates"):
        (tmp_path / "log").mkdir()
        for number, part in enumerate(np.array_split(np.arange(len(log)), 3)):
            log.iloc[part].to_csv(tmp_path / "log" / f"part-{number}.csv", index=False)
        log = tmp_path / "log"
    popshift("splits", f"data={distrib.prepare(log, tmp_path / 'data', split='last').path}", f"out={tmp_path}/splits")
    back = places_from_the_end(rows).clip(upper=2)
    for place, name in enumerate(["test", "valid", "train"]):
        written = pd.read_parquet(tmp_path / "splits" / f"{name}.parquet").sort_values(["user_id", "timestamp"])
        expected = rows[back == place].sort_values("user_id", kind="stable")
        assert written[["user_id", "item_id"]].values.tolist() == expected[["user_id", "item_id"]].values.tolist()


def test_the_test_is_predicted_from_all_earlier_rows_and_the_served_model_has_all(run):
    learnt = [run.trained(role).splits for role in (run.role_for("valid"), run.role_for("test"), "served")]
    assert learnt == [("train",), ("train", "valid"), ("train", "valid", "test")]
    assert distrib.evaluate(run.path)["test"] == run.metrics["test"] and "stale" not in run.metrics["test"]
    assert {"hit_ratio@10", "ndcg@10", "mrr@10"} <= run.metrics["test"].keys() & run.metrics["popular"]["test"].keys()


def test_lists_are_scored_as_the_papers_score_them(run, tmp_path, capsys):
    rows, random = chains(), np.random.default_rng(1)
    back = places_from_the_end(rows)
    lists, ranks = [], []
    for user, item in rows[back == 0][["user_id", "item_id"]].values:
        order = random.permutation(np.setdiff1d(range(ITEMS), rows[(rows.user_id == user) & (back > 0)].item_id))
        lists += [(user, each, rank) for rank, each in enumerate(order[:20], 1)]
        ranks.append(order.tolist().index(item) + 1)
    pd.DataFrame(lists, columns=["user_id", "item_id", "rank"]).to_csv(tmp_path / "lists.csv", index=False)
    popshift("evaluate", f"data={run.dataset.path}", f"recommendations={tmp_path}/lists.csv", f"out={tmp_path}/m.json")
    scores, ranks = pd.read_json(tmp_path / "m.json", typ="series")["test"], np.array(ranks)
    gains = {"hit_ratio@10": 1, "ndcg@10": 1 / np.log2(ranks + 1), "mrr@10": 1 / ranks}
    expected = {key: pytest.approx(np.mean((ranks <= 10) * gain)) for key, gain in gains.items()}
    assert {key: scores[key] for key in gains} == expected and scores["users"] == len(ranks)
    assert "Hit rate@10" in (printed := capsys.readouterr().out) and f"{scores['mrr@10']:.4f}" in printed


def test_the_report_draws_no_periods(run, tmp_path):
    popshift("report", f"runs=[{run.path}]", "k=10", "dials=[0]", f"out={tmp_path}/report.html")
    page = (tmp_path / "report.html").read_text()
    assert f"{run.metrics['test']['ndcg@10']:.4f}" in page and "By period" not in page


def test_what_needs_periods_or_longer_histories_is_refused(run, tmp_path):
    rows = chains().drop(columns="place")
    with pytest.raises(UserError, match="split=last is a research split"):
        distrib.update(run.path, rows, tmp_path / "next")
    with pytest.raises(UserError, match="split= has no meaning in a backtest"):
        distrib.backtest(rows, tmp_path / "backtest", split="last")
    with pytest.raises(UserError, match="split=last needs times"):
        distrib.prepare(rows.drop(columns="timestamp"), tmp_path / "data", split="last")
    with pytest.raises(UserError, match="no user has three rows"):
        distrib.prepare(rows.groupby("user_id").head(2), tmp_path / "data", split="last")
