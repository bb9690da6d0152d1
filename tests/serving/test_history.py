"""`history=`: lists for visitors, and for known users' latest rows, with no training."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from served_lists import by_user, contents, recommended, write_log
from support import TASTES, on_ranks, popshift, train

import distrib
from distrib.ranking import scorer

LIKES_2, LIKES_3 = ([f"i{item}" for item in range(taste, 40, TASTES)] for taste in (2, 3))
with_vectors = pytest.mark.parametrize("name", ["cosine_run", "tide_run", "robust_run"])


def history_of(folder, **lists):
    rows = [(user, item) for user, items in lists.items() for item in items]
    return f"history={write_log(folder / 'history.csv', rows)}"


def share_of(taste, items):
    return sum(int(item[1:]) % TASTES == taste for item in items) / len(items)


@pytest.mark.parametrize("name", ["cosine_run", "robust_run"])
def test_a_visitor_gets_their_taste_and_a_known_user_turns_to_their_latest(name, request):
    model = distrib.load(request.getfixturevalue(name).path)
    visitor = model.recommend(history=LIKES_2, k=10)
    assert share_of(2, visitor.items) >= 0.8 and not visitor.fallback and not set(LIKES_2) & set(visitor.items)
    before, after = model.recommend("u1", 10), model.recommend("u1", 10, LIKES_3 + ["i43", "i48", "i53", "i58"])
    assert share_of(3, after.items) >= share_of(3, before.items) + 0.3
    assert model.recommend("u1", 10) == before == model.recommend("u1", 10, [])
    assert set(model.recommend("u1", 1000, LIKES_3).items) == set(model.recommend("u1", 1000).items) - set(LIKES_3)
    assert set(LIKES_2) < set(model.recommend(k=1000, history=LIKES_2, exclude=[]).items)


@with_vectors
@pytest.mark.parametrize("fewest_scanned", [0, scorer.FEWEST_SCANNED])
def test_a_list_depends_on_that_users_rows_alone(name, fewest_scanned, request, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(scorer, "FEWEST_SCANNED", fewest_scanned)
    run = request.getfixturevalue(name)
    lists = {"ann": ["gone", *LIKES_2, "i2"], "u1": LIKES_3[:2], "lost": ["gone"], "bob": ["i9"]}
    before, model = contents(run.path), distrib.load(run.path)
    rows = recommended(run, "k=7", history_of(tmp_path, **lists))
    assert "skipped 2 of 14 rows" in capsys.readouterr().out and contents(run.path) == before
    items, scores, fallbacks = (by_user(rows, column) for column in ("item_id", "score", "fallback"))
    assert list(items) == list(lists) and [user for user in lists if fallbacks[user][0]] == ["lost"]
    for user, history in lists.items():
        alone = model.recommend(user, 7, history)
        assert (alone.items, alone.fallback, alone.skipped) == (items[user], user == "lost", "gone" in history)
        assert alone.scores == pytest.approx(scores[user], rel=1e-5, abs=1e-5)
    assert model.recommend(k=7).items == items["lost"]
    chosen = by_user(recommended(run, "k=7", history_of(tmp_path, **lists), users=["u2", "bob"]))
    assert chosen == {"u2": model.recommend("u2", 7).items, "bob": items["bob"]}


def test_times_order_a_history_and_a_disliked_item_is_only_left_out(cosine_run):
    model = distrib.load(cosine_run.path)
    plain = model.recommend(history=["i2", "i3", "i8"], k=6)
    rows = {"user_id": ["ann"] * 5, "item_id": ["i8", plain.items[0], "i3", "i2", plain.items[0]]}
    rows |= {"rating": [5.0, 1.0, 5.0, 4.0, 5.0], "timestamp": [1_800_000_000 + at for at in (3, 4, 2, 1, 0)]}
    found = model.recommend_many(k=5, history=pa.table(rows))
    assert found["item_id"].to_pylist() == plain.items[1:] and found["score"].to_pylist() == pytest.approx(
        plain.scores[1:]
    )


def test_a_history_with_no_row_gives_an_empty_table(cosine_run, tmp_path):
    assert recommended(cosine_run, history_of(tmp_path)) == []


def test_popular_only_leaves_the_history_out(dataset, tmp_path):
    model = distrib.load(train(dataset, tmp_path / "run", "method=popular").path)
    top = model.recommend(k=5)
    assert model.recommend(k=3, history=top.items[:2]) == distrib.Ranking(top.items[2:], top.scores[2:], True)


def test_two_ranks_and_the_tensor_form_give_the_kernels_lists(robust_run, cosine_run, tmp_path, monkeypatch):
    history = history_of(tmp_path, ann=LIKES_2, lost=["gone"], u1=LIKES_3, u7=["i1"], bob=["i9"])
    asked = [[f"run={robust_run.path}"], [f"run={robust_run.path}", history], [f"run={cosine_run.path}", history]]
    commands = [["recommend", *each, f"out={tmp_path}/{n}.parquet", "kernels=tensor"] for n, each in enumerate(asked)]
    assert on_ranks(2, [*commands, ["export", asked[0][0], f"out={tmp_path / 'two'}"]]) == [None] * 4
    popshift("export", asked[0][0], f"out={tmp_path / 'one'}")
    for file in (tmp_path / "one").glob("*.parquet"):
        assert pq.read_table(file).equals(pq.read_table(tmp_path / "two" / file.name))
    monkeypatch.setattr(scorer, "FEWEST_SCANNED", 0)
    for number, (run, *others) in enumerate(asked):
        on_two = pq.read_table(tmp_path / f"{number}.parquet").to_pylist()
        assert by_user(on_two) == by_user(recommended(run.removeprefix("run="), *others))
