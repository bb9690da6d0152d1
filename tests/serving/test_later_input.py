"""A run's later files, and what Python holds, through the commands."""

import os
import pickle
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from support import popshift, train

import distrib
from distrib.runs.run import Run
from distrib.serving import packed

EVENTS = ["view", "view", "buy", "rate", "view", "remove_from_cart", "view"]


def events(count, first_day, seed):
    random = np.random.default_rng(seed)
    rows = pd.DataFrame({"user": random.integers(60, size=count), "item": random.integers(40, size=count)})
    rows["item"], rows["event"] = "K" + rows.item.astype(str), np.resize(EVENTS, count)
    rows["rating"] = np.where(rows.event == "rate", random.integers(1, 6, count), np.nan)
    rows["date"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(first_day + np.arange(count) // 70, "D")
    return rows


FIRST, DAY = events(1400, 0, 0).drop_duplicates(["user", "item"]), events(70, 20, 1)


def saved(rows, path):
    rows.to_csv(path, index=False)
    return path


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shop")
    items = pd.DataFrame({"sku": [f"K{item}" for item in range(40)], "shelf": list("ab") * 20, "stock": 5})
    weights, catalog = "weights={view:1,rate:2,buy:5,remove_from_cart:0}", f"catalog={saved(items, folder / 'items')}"
    return train(saved(FIRST, folder / "log"), folder / "run", "method=popular", weights, catalog).path


def updated(run, out, *arguments):
    popshift("update", f"run={run}", f"out={out}", "accept=true", *arguments)
    return Run(out).dataset


def recommended(run, out, *arguments):
    popshift("recommend", f"run={run}", f"out={out}", "k=40", *arguments)
    return pd.read_csv(out, dtype=str).groupby("user_id").item_id.apply(set).to_dict()


@pytest.mark.parametrize("column", ["event", "Aktion"])
def test_removals_are_not_liked_and_unrated_views_are(column, tmp_path, capsys):
    dataset = distrib.prepare(FIRST.rename(columns={"event": column}), tmp_path / "out", split="none")
    liked = FIRST.event.isin(["view", "buy"]) | (FIRST.rating >= 3)
    assert dataset.manifest["splits"]["train"]["liked_rows"] == liked.sum()
    assert f"Events: view {sum(FIRST.event == 'view')}, " in capsys.readouterr().out


def test_a_spreadsheet_s_days_continue_a_log_of_dates(run, tmp_path):
    serial = DAY.assign(date=(DAY.date - pd.Timestamp("1899-12-30")).dt.days)
    days = [
        updated(run, tmp_path / name, f"input={saved(rows, tmp_path / 'day')}")
        for name, rows in [("a", DAY), ("b", serial)]
    ]
    assert days[0].fingerprint == days[1].fingerprint
    with pytest.raises(distrib.UserError, match="would be in 1970"):
        updated(run, tmp_path / "c", f"input={saved(DAY.assign(date=range(70)), tmp_path / 'day')}")


def test_a_new_event_is_skipped_until_it_has_a_weight(run, tmp_path, capsys):
    day = saved(pd.concat([DAY, DAY[:1].assign(user=900, event="share")]), tmp_path / "day")
    skipped = updated(run, tmp_path / "a", f"input={day}")
    assert skipped.manifest["dropped"]["unknown_event"] == 1 and "line 72: the event 'share'" in capsys.readouterr().out
    assert updated(run, tmp_path / "b", f"input={day}", "weights={share:3}").num_users == skipped.num_users + 1
    assert "unknown_event" not in updated(tmp_path / "b", tmp_path / "c", f"input={day}").manifest["dropped"]


def test_a_history_s_odd_cells_are_counted_and_their_items_seen(run, tmp_path, capsys):
    lines = ["user,item,event,rating,date", "900,K1,view,,yesterday", "900,K2,rate,five,2024-02-01"]
    lines += ["900,K3,share,,2024-02-01", *(f"900,K{item},view,,2024-02-02" for item in (4, 5, 6))]
    (tmp_path / "history").write_text("\n".join(lines))
    offered = recommended(run, tmp_path / "top.csv", f"history={tmp_path / 'history'}")["900"]
    assert {f"K{item}" for item in range(40)} - offered == {"K1", "K2", "K4", "K5", "K6"}
    printed = capsys.readouterr().out
    assert "3 of 6 rows are not liked" in printed and "line 2: the time 'yesterday'" in printed


def test_an_ascii_terminal_is_told_of_any_id():
    script = "from distrib.commands.printing import say; say('Zo\\xeb')"
    environment = os.environ | {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    assert subprocess.check_output([sys.executable, "-c", script], env=environment) == b"Zo\\xeb\n"


def test_files_and_lists_of_users(run, tmp_path):
    leavers = saved(pd.DataFrame({"requested_at": "2024-02-01", "User ID": [3, 7]}), tmp_path / "leavers")
    assert recommended(run, tmp_path / "top.csv", f"users={leavers}").keys() == {"3", "7"}
    from_file = updated(run, tmp_path / "a", f"forget_users={leavers}")
    assert from_file.manifest["update"]["forgotten_rows"] == FIRST.user.isin([3, 7]).sum()
    distrib.update(run, out=tmp_path / "b", forget_users=[3, "7"])
    assert Run(tmp_path / "b").dataset.ids("user") == from_file.ids("user")


def test_a_stock_file_alone_updates_a_run(run, tmp_path):
    stock = saved(pd.DataFrame({"SKU": ["K1", "K2"], "Stock": 0}), tmp_path / "stock")
    updated(run, tmp_path / "a", f"catalog={stock}")
    lists = recommended(tmp_path / "a", tmp_path / "top.csv", "items_where=stock = 0")
    assert set().union(*lists.values()) == {"K1", "K2"}


def test_a_sparse_matrix_is_a_log_and_train_takes_prepare_s_options(tmp_path):
    plays = scipy.sparse.csr_array(np.array([[0, 3, 1, 0], [0, 0, 0, 0], [2, 0, -1, 9], [1, 1, 0, 0]]))
    items = pd.DataFrame({"id": range(5), "shelf": list("aabbb")})
    model = distrib.train(plays, tmp_path / "run", method="popular", split="none", catalog=items)
    dataset = Run(model.path).dataset
    assert dataset.ids("user").to_pylist() == [0, 2, 3] and dataset.num_items == 5 and dataset.has_weights
    assert model.recommend(3, items_where="shelf = 'b'").items[:2] in ([2, 3], [3, 2])


def test_a_pickled_recommender_needs_no_folder(robust_run, tmp_path, monkeypatch):
    model = distrib.load(shutil.copytree(robust_run.path, tmp_path / "run"))
    whole = pickle.dumps(model)
    monkeypatch.setattr(packed, "MOST_BYTES", 0)
    by_name = pickle.dumps(model)
    assert len(by_name) < len(whole) / 10 and pickle.loads(by_name).recommend("u1") == model.recommend("u1")
    shutil.rmtree(tmp_path / "run")
    monkeypatch.undo()
    copy = pickle.loads(pickle.dumps(pickle.loads(whole)))
    assert copy.path == model.path and copy.recommend_many() == model.recommend_many()
    distrib.train(FIRST, tmp_path / "run", method="popular")
    for attempt in (lambda: pickle.dumps(model), lambda: pickle.loads(by_name)):
        with pytest.raises(distrib.UserError, match="no longer holds"):
            attempt()
