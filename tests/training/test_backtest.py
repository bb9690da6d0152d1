"""`popshift backtest`, and the walk that it shares with `train` and `update`."""

import csv
import json

import numpy as np
import pandas as pd
import pytest
from support import on_ranks, popshift

from distrib.errors import UserError
from distrib.jobs import backtest as backtesting
from distrib.training.learner import Learner

OPTIONS = ["methods=[robust,bpr]", "periods=3", "every=10d", "start=2024-02-05", "repeats=true", "method.dim=8"]
OPTIONS += ["train.epochs=2", "device=cpu", "checkpoint.every_steps=1", "checkpoint.keep=1"]


def backtest(log, out, *arguments):
    popshift("backtest", f"data={log}", f"out={out}", *OPTIONS, *arguments)
    return read(out)


def read(out, name="metrics.json"):
    return json.loads((out / name).read_text())


def rows_of(log, period):
    rows = pd.read_parquet(log)
    start, end = (pd.Timestamp(period[key]).timestamp() for key in ("start", "end"))
    return rows, (rows.timestamp >= start) & (rows.timestamp < end)


@pytest.fixture(scope="module")
def done(log, tmp_path_factory):
    out = tmp_path_factory.mktemp("backtest") / "out"
    backtest(log, out, "seeds=2")
    return out


def test_each_period_scores_every_method_and_baseline_on_its_own_rows(done, log):
    periods = read(done)["periods"]
    assert [period["start"][:10] for period in periods] == ["2024-02-05", "2024-02-15", "2024-02-25"]
    for period in periods:
        rows, within = rows_of(log, period)
        assert list(period["scores"]) == ["robust", "bpr", "popular", "buy_again"] and period["rows"] == within.sum()
        liked = rows[within].drop_duplicates(["user_id", "item_id"], keep="last").query("rating >= 4")
        assert {scores["users"] for scores in period["scores"].values()} == {liked.user_id.nunique()}
        assert not any("stale" in scores for scores in period["scores"].values())
    assert sorted(path.name for path in done.iterdir() if path.is_dir()) == ["dataset"]
    assert (done / "report.html").stat().st_size


def test_seeds_are_averaged_and_each_is_in_the_csv(done):
    metrics, rows = read(done), list(csv.DictReader((done / "scores.csv").read_text().splitlines()))
    users = pd.read_parquet(done / "scores.parquet")
    for number, period in enumerate(metrics["periods"], 1):
        seeds = [float(row["ndcg@20"]) for row in rows if (row["period"], row["method"]) == (str(number), "bpr")]
        assert len(set(seeds)) == 2 and period["spread"]["bpr"] == pytest.approx(np.std(seeds, ddof=1))
        assert period["scores"]["bpr"]["ndcg@20"] == pytest.approx(np.mean(seeds))
        assert users[users.period == number]["ndcg@20:bpr"].mean() == pytest.approx(np.mean(seeds))
    means = {name: scores["ndcg@20"] for name, scores in metrics["overall"]["scores"].items()}
    lift = metrics["overall"]["lift"]["robust"]
    assert lift["value"] == pytest.approx(means["robust"] / max(means["popular"], means["buy_again"]) - 1)
    assert lift["interval"][0] < lift["value"] < lift["interval"][1]


def test_scrambling_a_period_changes_neither_earlier_scores_nor_its_own_lists(done, log, tmp_path):
    true = read(done)["periods"]
    rows, within = rows_of(log, true[1])
    rows.loc[within, "item_id"] = np.random.default_rng(0).permutation(rows.item_id[within].str.replace("i1", "new"))
    rows.to_parquet(tmp_path / "log.parquet")
    scrambled = backtest(tmp_path / "log.parquet", tmp_path / "out", "seeds=2")["periods"]
    assert (
        scrambled[0] == true[0] and scrambled[1]["scores"]["robust"]["ndcg@20"] < true[1]["scores"]["robust"]["ndcg@20"]
    )
    before, after = (read(out, "examples.json") for out in (done, tmp_path / "out"))
    assert before[:2] == after[:2] and before[1]["lists"]["robust"] and before[2] != after[2]


def test_it_resumes_inside_a_period_on_other_ranks(done, log, tmp_path, monkeypatch, capsys):
    step, keep, kept = Learner.step, backtesting._keep, []

    def fail_in_the_second_period(learner, staged):
        kept.extend([None] * bool(kept))
        if len(kept) > 3:
            raise KeyboardInterrupt
        return step(learner, staged)

    monkeypatch.setattr(backtesting, "_keep", lambda *arguments: kept.append(keep(*arguments)))
    monkeypatch.setattr(Learner, "step", fail_in_the_second_period)
    with pytest.raises(KeyboardInterrupt):
        backtest(log, tmp_path / "out", "seeds=2")
    assert on_ranks(2, [["backtest", f"data={log}", f"out={tmp_path / 'out'}", *OPTIONS, "seeds=2"]]) == [None]
    resumed, whole = (pd.read_csv(out / "scores.csv") for out in (tmp_path / "out", done))
    pd.testing.assert_frame_equal(resumed[["users", "ndcg@20"]], whole[["users", "ndcg@20"]], atol=1e-3)
    backtest(log, tmp_path / "out", "seeds=2")
    assert "already holds this backtest" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["columns.time=none"], "times"),
        (["periods=50"], "50"),
        (["methods=[popular]"], "needs a method"),
        (["method.alpha=1"], "none of these methods"),
        (["split=random"], "no meaning"),
    ],
)
def test_a_mistake_is_one_line_and_leaves_nothing(log, tmp_path, arguments, message):
    with pytest.raises(UserError, match=message) as raised:
        backtest(log, tmp_path / "out", *arguments)
    assert "\n" not in str(raised.value) and not list(tmp_path.iterdir())


def test_other_options_are_refused_in_a_used_folder(done, log):
    with pytest.raises(UserError, match="seeds=2, not 3"):
        backtest(log, done, "seeds=3")
