"""The guides' code blocks, run as they are printed."""

import re
import shlex
import subprocess
from pathlib import Path

import pandas as pd
import pytest
from served_lists import by_user, write_ids
from support import ROOT, popshift

import distrib


def blocks(page):
    return re.findall(r"^```(sh|python)\n(.*?)^```", (ROOT / "docs" / page).read_text(), re.MULTILINE | re.DOTALL)


def run_here(language, code):
    if language == "python":
        exec(code, names := {"__name__": "guide"})
        return names
    for line in code.splitlines():
        program, *arguments = shlex.split(line)
        assert program == "popshift"
        popshift(*arguments)


@pytest.fixture
def ratings(log, tmp_path, monkeypatch):
    """`ratings.csv` in the working folder, in MovieLens's form."""
    monkeypatch.chdir(tmp_path)
    rows = pd.read_parquet(log).rename(columns={"user_id": "userId", "item_id": "movieId"})[:3000]
    rows.assign(userId=rows.userId.str[1:], movieId=rows.movieId.str[1:]).to_csv("ratings.csv", index=False)
    return pd.read_csv("ratings.csv")


def test_a_first_model(ratings):
    for block in blocks("first-model.md"):
        run_here(*block)
    top, niche, counts = pd.read_csv("top.csv"), pd.read_csv("niche.csv"), ratings.movieId.value_counts()
    assert len(top) == 10 * ratings.userId.nunique()
    assert counts[niche.item_id].mean() < counts[top.item_id].mean()


def test_the_api_page(ratings):
    (block,) = blocks("api.md")
    assert list(run_here(*block)["everyone"]) == ["user_id", "item_id", "rank", "score", "fallback"]


def test_a_nightly_job(days, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def arrive(day, rows):
        events = rows.rename(columns={"user_id": "customer_id", "item_id": "product_id"})
        events["event"] = events.pop("rating").map({2: "view", 4: "purchase", 5: "purchase"})
        Path(f"events/day={day}").mkdir(parents=True)
        events.to_parquet(f"events/day={day}/part-0.parquet", index=False)

    old, new = map(pd.read_parquet, days)
    arrive("2026-01-30", old[:1500])
    arrive("2026-01-31", old[1500:3000])
    once, (_, each_night), forgetting, service = blocks("nightly.md")
    run_here(*once)
    arrive("2026-02-01", pd.concat([new, new[-1:].assign(user_id="browser", rating=2.0)]))
    write_ids(Path("sold_out.txt"), ["i0", "i1"])
    Path("runs/current").symlink_to("2026-01-31")
    client = run_here(*service)["app"].test_client()
    assert client.get("/recommendations?user=newcomer").json["fallback"]
    # The shell fills in the script's variables, and its commands run in this process.
    script = f'popshift() {{ printf "%q " popshift "$@"; echo; }}\n{each_night}'
    run_here("sh", subprocess.run(["bash", "-c", script], capture_output=True, text=True, check=True).stdout)
    lists = by_user(pd.read_parquet("top/day=2026-02-01").to_dict("records"))
    assert "newcomer" in lists and "browser" not in lists
    assert all(len(items) == 50 and not {"i0", "i1"} & set(items) for items in lists.values())
    assert "novelty" in set(pd.read_parquet("vectors/items.parquet").item_id)
    answer = client.get("/recommendations?user=newcomer&k=5").json
    assert answer == {
        "run": "2026-02-01",
        "items": distrib.load("runs/current").recommend("newcomer", 5).items,
        "fallback": False,
    }
    assert not client.get("/recommendations?item=i5&item=i10").json["fallback"]
    assert client.get("/recommendations?user=u1&k=0").status_code == 400
    arrive("2026-02-02", new[:0])
    write_ids(Path("leavers.txt"), ["newcomer"])
    run_here(*forgetting)
    assert distrib.load("runs/2026-02-02").recommend("newcomer").fallback


def test_the_backtest_page(log, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pd.read_parquet(log)[::6].to_csv("events.csv", index=False)
    *_, names = [run_here(*block) for block in blocks("backtest.md")]
    assert len(names["metrics"]["periods"]) == 2 and Path("backtests/weekly/report.html").exists()


def test_the_evaluation_page(ratings, capsys):
    ratings[:2700].to_csv("ratings.csv", index=False)
    ratings[2700:].to_csv("later.csv", index=False)
    popshift("train", "data=ratings.csv", "out=runs/first", "method=bpr", "train.epochs=1")
    own, splitting, other, same = blocks("evaluation.md")
    run_here(*own), run_here(*splitting)
    liked = pd.concat([pd.read_parquet(f"splits/{name}.parquet") for name in ("train", "valid")]).query("liked")
    counts = liked.item_id.value_counts().rename("score").reset_index()
    liked[["user_id"]].drop_duplicates().merge(counts, how="cross").to_parquet("als.parquet")
    run_here(*other), run_here(*same)
    assert capsys.readouterr().out.count("test: the file") == 2
