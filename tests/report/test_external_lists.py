import json
import math

import numpy as np
import pandas as pd
import pytest
from support import popshift, train

from distrib.errors import UserError

HEADER = "user_id,item_id,rank\n"


def gain(rank):
    return 1 / math.log2(rank + 1)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """In the test split 007 wants c, 7 wants d, and the cold user NA wants the cold item z."""
    folder = tmp_path_factory.mktemp("tiny")
    (folder / "log").mkdir()
    splits = {"train": "007,a 7,a 7,b 8,c 8,d 8,e", "valid": "007,b", "test": "007,c 7,d NA,z"}
    for name, rows in splits.items():
        (folder / "log" / f"{name}.csv").write_text("\n".join(["user_id,item_id", *rows.split()]) + "\n")
    popshift("prepare", f"input={folder / 'log'}", "split=given", f"out={folder / 'dataset'}")
    return folder / "dataset"


def evaluate(folder, *arguments):
    popshift("evaluate", *arguments, f"out={folder / 'scores.json'}", "overwrite=true")
    return json.loads((folder / "scores.json").read_text())


def score(data, folder, rows, header=HEADER, k=3):
    (folder / "lists.csv").write_text(header + "\n".join(rows.split()) + "\n")
    return evaluate(folder, f"data={data}", f"recommendations={folder / 'lists.csv'}", f"k={k}")


@pytest.mark.parametrize(
    ("rows", "rank", "counted"),
    [
        ("007,c,1", 1, {}),
        ("007,e,0 007,c,1", 2, {}),
        ("007,nothing,1 007,c,2", 2, {"unknown_items": 1}),
        ("007,,1 007,c,2", 2, {"unknown_items": 1}),
        ("007,c,1 007,nothing,1", 2, {"unknown_items": 1}),
        ("007,e,1 007,e,2 007,c,3", 3, {"repeated_items": 1}),
        ("007,c,1 007,c,2 007,c,3", 1, {"repeated_items": 2}),
        ("007,c,3", 3, {}),
        ("007,c,4", math.inf, {}),
        ("007,c,1e30", math.inf, {}),
        ("007,d,1 007,e,1 007,nothing,1 007,c,2", math.inf, {"unknown_items": 1}),
        ("007,a,1 007,b,2 007,e,3 007,c,4", 2, {"seen_items": 2}),
        ("007,a,1 007,a,2 007,c,3", 2, {"seen_items": 1, "repeated_items": 1}),
        ("07,c,1 07,d,2 007,e,1", math.inf, {"unknown_users": 1}),
    ],
)
def test_where_the_hit_lands(tiny, tmp_path, rows, rank, counted):
    scores = score(tiny, tmp_path, rows)
    assert scores["test"]["users"] == 3
    assert scores["test"]["ndcg@3"] == pytest.approx(gain(rank) / 3)
    assert scores["test"]["recall@3"] == pytest.approx((rank <= 3) / 3)
    counts = scores["recommendations"] | scores["test"]
    none = dict.fromkeys(["unknown_users", "unknown_items", "repeated_items", "seen_items"], 0)
    assert {name: counts[name] for name in none} == none | counted
    assert counts["missing_users"] == 2


def test_scores_order_a_list_and_cold_items_can_hit(tiny, tmp_path, capsys):
    scores = score(tiny, tmp_path, "7,d,-2 7,e,10 7,c,9 NA,z,0.1", "userId,movieId,score\n")["test"]
    assert scores["ndcg@3"] == pytest.approx((gain(3) + 1) / 3)
    assert scores["warm"]["ndcg@3"] == pytest.approx(gain(3) / 2)
    assert (scores["missing_users"], scores["short_lists"], scores["cold_items"]) == (1, 1, 1)
    said = capsys.readouterr().out
    assert "On test, missing users (scored 0): 1;" in said and "too high" in said
    assert "No list has a hit on valid" in said and "No list has a hit on test" not in said


def test_a_file_of_strangers_scores_nothing(tiny, tmp_path):
    scores = score(tiny, tmp_path, "x,c,1")
    assert (scores["test"]["ndcg@3"], scores["test"]["missing_users"]) == (0, 3)


def test_whole_floats_are_ids_and_a_folder_is_one_file(tiny, tmp_path):
    (tmp_path / "parts").mkdir()
    for part, (user, item, rank) in enumerate([(7.0, "d", 2), (7, "e", 1)]):
        pd.DataFrame({"user_id": [user], "item_id": [item], "rank": [rank]}).to_parquet(tmp_path / f"parts/{part}.pq")
    scores = evaluate(tmp_path, f"data={tiny}", f"recommendations={tmp_path / 'parts'}")
    assert scores["test"]["ndcg@20"] == pytest.approx(gain(2) / 3)


@pytest.mark.parametrize(
    ("header", "rows", "message"),
    [
        ("user_id,item_id\n", "7,d", "rank or score"),
        ("", "7,d,1", "needs a header"),
        (HEADER, "7,d,first", "the rank 'first'"),
        (HEADER, "7,d,-1", "the rank '-1'"),
        (HEADER, "7,d, 7,e,1", "the rank ''"),
        ("user_id,item_id,score\n", "7,d,nan", "the score 'nan'"),
        (HEADER, "", "no rows"),
        ("", "", "is empty"),
    ],
)
def test_a_bad_file_is_refused(tiny, tmp_path, header, rows, message):
    with pytest.raises(UserError, match=message):
        score(tiny, tmp_path, rows, header)
    assert not (tmp_path / "scores.json").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "give either"),
        (["data=d"], "give either"),
        (["run=r", "recommendations=f"], "give either"),
        (["data=d", "recommendations=f", "popularity=1"], "cannot move"),
    ],
)
def test_options_that_do_not_go_together(arguments, message):
    with pytest.raises(UserError, match=message):
        popshift("evaluate", *arguments)


def test_untidy_lists_against_plain_python_on_the_written_splits(dataset, tmp_path):
    popshift("splits", f"data={dataset.path}", f"out={tmp_path / 'splits'}")
    train_rows, valid, test = (pd.read_parquet(tmp_path / "splits" / f"{name}.parquet") for name in dataset.splits)
    seen = pd.concat([train_rows, valid]).groupby("user_id").item_id.agg(set)
    random = np.random.default_rng(0)
    lists = {f"u{user}": [f"i{item}" for item in random.integers(230, size=25)] for user in range(30, 450)}
    rows = [(user, item, -place) for user, items in lists.items() for place, item in enumerate(items)]
    pd.DataFrame(rows, columns=["user_id", "item_id", "score"]).sample(frac=1, random_state=0).to_csv(
        tmp_path / "l.csv"
    )
    expected = []
    for user, liked in test[test.liked].groupby("user_id").item_id.agg(set).items():
        had, items = seen.get(user, set()), lists.get(user, [])
        once = [item if item not in items[:place] else None for place, item in enumerate(items)]
        top = [item for item in once if item not in had][:20]
        if wanted := liked - had:
            ideal = sum(gain(rank + 1) for rank in range(min(len(wanted), 20)))
            expected.append(sum(gain(rank) for rank, item in enumerate(top, 1) if item in wanted) / ideal)
    scores = evaluate(tmp_path, f"data={dataset.path}", f"recommendations={tmp_path / 'l.csv'}")["test"]
    assert scores["users"] == len(expected)
    assert scores["ndcg@20"] == pytest.approx(np.mean(expected)) and scores["ndcg@20"] > 0


def test_a_runs_own_lists_score_as_the_run(dataset, tmp_path):
    run = train(dataset, tmp_path / "run", "method=softmax", "train.epochs=2", "refit=false")
    own = evaluate(tmp_path, f"run={run.path}")
    # The last lists exclude only train, and are long enough to lose their valid items.
    for name, exclude, k in [("a.parquet", "[train,valid]", 20), ("b.csv", "[train]", 40)]:
        popshift("recommend", f"run={run.path}", f"out={tmp_path / name}", f"exclude={exclude}", f"k={k}")
        outside = evaluate(tmp_path, f"data={dataset.path}", f"recommendations={tmp_path / name}")
        assert outside["popular"] == own["popular"]
        shared = [key for key in own["test"] if "@20" in key]
        assert len(shared) > 8 and own["test"]["ndcg@20"] > 0
        assert {key: outside["test"][key] for key in shared} == {key: own["test"][key] for key in shared}
        assert outside["test"]["warm"]["ndcg@20"] == own["test"]["warm"]["ndcg@20"]
