"""The rules for lists, product pages and audiences, each against a plain reading of the full ranking."""

import json
from collections import Counter
from functools import partial

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from served_lists import by_user, recommended, write_ids
from support import TASTES, on_ranks, popshift, train

import distrib
from distrib.data.catalog.catalog import Catalog
from distrib.errors import UserError
from distrib.kernels.cpu import picks
from distrib.models.signals.signal import ItemSignal
from distrib.ranking import reranker

USERS = ["u1", "u2", "u3", "stranger"]
ITEMS = pd.DataFrame({"item_id": [f"i{n}" for n in range(199)], "price": np.arange(199.0) % 13}).set_index("item_id")
ITEMS["shelf"] = [None if n % 50 == 0 else f"it's {n % TASTES}" for n in range(199)]
ITEMS["tags"] = [[f"a{n % 7}", f"b{n % 3}"] for n in range(199)]


@pytest.fixture(scope="module")
def rows(log):
    """A third of the rows come again. i7 stops selling early. i11 is bought with i3, which is of another taste."""
    rows = pd.read_parquet(log).drop(columns="rating")
    rows = rows[(rows.item_id != "i7") | (rows.index < 3000)]
    rows = pd.concat([rows, rows[:-1000:3].eval("timestamp = timestamp + 1_000_000")])
    return pd.concat([rows, rows[rows.item_id == "i3"].assign(item_id="i11")]).sort_values("timestamp")


@pytest.fixture(scope="module")
def model(rows, tmp_path_factory):
    folder = tmp_path_factory.mktemp("rules")
    rows.to_parquet(folder / "log.parquet")
    ITEMS.reset_index().to_parquet(folder / "items.parquet")
    options = ["repeats=true", "method.dim=16", "train.epochs=4", f"catalog={folder / 'items.parquet'}"]
    return distrib.load(train(folder / "log.parquet", folder / "run", *options).path)


def capped(items, k, at_most):
    listed, counts = [], Counter()
    for item in items:
        groups = [(name, each) for name in at_most for each in np.ravel(ITEMS[name][item]) if pd.notna(each)]
        if len(listed) < k and all(counts[group] < at_most[group[0]] for group in groups):
            listed.append(item)
            counts.update(groups)
    return listed


@pytest.mark.parametrize("at_most", [{"shelf": 1}, {"shelf": 3}, {"shelf": 2, "price": 1}, {"tags": 2}])
@pytest.mark.parametrize("only", [None, "new", "again"])
def test_a_list_is_the_full_ranking_less_what_the_rules_forbid(model, rows, at_most, only, monkeypatch):
    monkeypatch.setattr(reranker, "_DEPTH", 1)
    monkeypatch.setattr(reranker, "_SHORTEST_POOL", 1)
    history = {"user_id": ["u2", "u3"], "item_id": ["i4", "i9"]}
    full = by_user(model.recommend_many(USERS, 1000, history).to_pylist())
    lists = by_user(model.recommend_many(USERS, 12, history, only=only, at_most=at_most).to_pylist())
    for user, latest in zip(USERS, [[], ["i4"], ["i9"], []], strict=True):
        had = {*rows.item_id[rows.user_id == user], *latest}
        allowed = [item for item in full[user] if only is None or (item in had) == (only == "again")]
        assert lists.get(user, []) == capped(allowed, 12, at_most)
        assert model.recommend(user, 12, latest, only=only, at_most=at_most).items == lists.get(user, [])


def test_a_boost_is_added_to_the_score_and_to_the_log_of_the_fallbacks_count(model):
    for user, scale in (("u1", np.array), ("stranger", np.log1p)):
        plain, boosted = model.recommend(user, 1000), model.recommend(user, 1000, boost="ln(nullif(price, 0))")
        expected = pd.Series(scale(plain.scores), plain.items) + np.log(ITEMS.price.clip(1))
        assert boosted.scores == pytest.approx(sorted(expected, reverse=True))
        assert boosted.scores == pytest.approx(list(expected[boosted.items]))
        assert not ITEMS.price[model.recommend(user, 1000, boost="ln(price)").items[-16:]].any()


def test_diversity_brings_in_other_tastes_and_keeps_the_first_item(model):
    lists = [by_user(model.recommend_many(k=8, diversity=each).to_pylist()) for each in (0, 0.5, 1)]
    tastes = [np.mean([len({int(item[1:]) % TASTES for item in own}) for own in each.values()]) for each in lists]
    assert tastes[0] + 0.5 < tastes[1] < tastes[2]
    assert all(len(set(own)) == 8 and own[0] == lists[0][user][0] for user, own in lists[2].items())
    assert model.recommend("u1", 8, diversity=0.5).items == lists[1]["u1"]
    assert model.recommend(k=8, diversity=0.8).items != model.recommend(k=8).items


def test_candidates_are_ranked_even_if_the_user_has_them(cosine_run, days, tmp_path, capsys):
    model, own = distrib.load(cosine_run.path), pd.read_parquet(days[0]).query("user_id == 'u1'").item_id.iloc[0]
    items = list(dict.fromkeys([own, "i2", "i40", "i41"]))
    pairs = pd.DataFrame([(user, item) for user in USERS for item in [*items, own, "gone"]], columns=["user", "item"])
    pairs.to_csv(tmp_path / "pairs.csv", index=False)
    lists = by_user(recommended(cosine_run, f"candidates={tmp_path / 'pairs.csv'}"))
    assert lists == {user: model.recommend(user, items=items, exclude=[]).items for user in USERS}
    assert lists == by_user(model.recommend_many(candidates=pairs).to_pylist())
    assert lists["u1"] == model.recommend("u1", candidates=[*items, "gone"]).items
    assert "candidates: skipped 4 of 24 rows" in capsys.readouterr().out


def test_evaluate_shows_what_a_rule_costs(model):
    plain, new, capped = (
        distrib.evaluate(model, **rules)["test"] for rules in ({}, {"only": "new"}, {"at_most": {"shelf": 1}})
    )
    assert new["repeat_recall@20"] == 0 < plain["repeat_recall@20"] and new["new_recall@20"] > plain["new_recall@20"]
    assert capped["ndcg@20"] < plain["ndcg@20"] / 1.5


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ("boost=ln(0)", "finite number for no item"),
        ("boost=shelf", "boost='shelf' fails on the catalogue"),
        ("boost=1/price", "is inf for the item 'i0'"),
        ("at_most={aisle:2}", "names 'aisle', and the catalogue's columns are"),
        ("at_most={shelf:0}", "must be at least 1"),
        ("at_most={shelf:1.5}", "names to whole numbers"),
        ("diversity=2", "must be at most 1"),
        ("only=old", "not one of new, again"),
    ],
)
def test_a_bad_rule_is_one_line(model, rule, message):
    with pytest.raises(UserError, match=message) as raised:
        recommended(model, rule)
    assert "\n" not in str(raised.value)


def test_pages_hold_replacements_and_companions_that_still_sell(model):
    similar, together = (model.related(kind, 5).to_pandas() for kind in ("similar", "together"))
    for pages in (similar, together):
        assert list(pages) == ["item_id", "related_id", "rank", "score"] and len(pages) == 5 * len(ITEMS)
        assert "i7" not in set(pages.related_id) and (pages.item_id != pages.related_id).all()
    assert list(similar.related_id[similar.item_id == "i2"]) == model.similar_items("i2", 5, exclude_items=["i7"]).items
    assert together.related_id[together.item_id == "i3"].iloc[0] == "i11"
    few = model.related("together", items=["i3"], items_where="price = 1", exclude_items=["i1"]).to_pandas()
    assert set(few.item_id) == {"i3"} and set(few.related_id) == set(ITEMS.query("price == 1").index) - {"i1"}


def test_an_audience_has_the_items_taste_and_not_the_item(model, rows, tmp_path):
    distrib.audience(model, tmp_path / "out.csv", items=["i101", "i102"], k=30)
    found = pd.read_csv(tmp_path / "out.csv")
    assert list(found) == ["item_id", "user_id", "rank", "score"] and list(found["rank"]) == [*range(1, 31)] * 2
    assert found.merge(rows).empty
    assert ((found.user_id.str[1:].astype(int) - found.item_id.str[1:].astype(int)) % TASTES == 0).mean() > 0.9
    assert list(model.audience(["i102"], 1000)["user_id"].to_pylist()[:30]) == list(found.user_id[30:])


def test_two_ranks_give_the_same_files(model, tmp_path):
    items, user = write_ids(tmp_path / "items.txt", ["i3"]), write_ids(tmp_path / "users.txt", ["u1"])
    rules = ["only=new", "boost=price / 9", "at_most={shelf:2}", "diversity=0.3", "explain=true"]
    commands = [["recommend", *rules], ["recommend", "only=again", "diversity=0.3", f"users={user}"]]
    (tmp_path / "pairs.csv").write_text("user_id,item_id\nu1,i2\nu1,i3\nu2,i3\nstranger,i4\n")
    commands += [
        ["recommend", f"candidates={tmp_path / 'pairs.csv'}", "explain=true"],
        ["related", "kind=similar"],
        ["related", "kind=together", f"items={items}"],
        ["audience", f"items={items}"],
    ]

    def written(name):
        return [[*each, f"run={model.path}", f"out={tmp_path}/{name}{n}.csv"] for n, each in enumerate(commands)]

    evaluate = ["evaluate", f"run={model.path}", *rules[:-1]]
    assert not any(on_ranks(2, [*written("two"), [*evaluate, f"out={tmp_path}/two.json"]]))
    popshift(*evaluate, f"out={tmp_path}/one.json")
    one, two = (json.loads((tmp_path / f"{name}.json").read_text())["test"]["ndcg@20"] for name in ("one", "two"))
    assert one == pytest.approx(two)
    for number, command in enumerate(written("one")):
        popshift(*command)
        one, two = (pd.read_csv(tmp_path / f"{name}{number}.csv") for name in ("one", "two"))
        pd.testing.assert_frame_equal(one, two, atol=1e-4)


def test_a_score_falls_without_the_item_that_explains_it(model, rows):
    histories = rows[rows.user_id.isin([f"u{n}" for n in range(20)])].groupby("user_id").tail(6)[["user_id", "item_id"]]
    histories = histories.assign(user_id="visitor " + histories.user_id)
    lists = model.recommend_many(k=6, history=histories, only="new", explain=True).to_pandas()
    assert set(lists.reason) <= set(model._served.scorer.blend.signal_of_term) and lists.because_of.notna().mean() > 0.9
    falls, largest = [], []
    for user, item, score, cause in lists.dropna()[["user_id", "item_id", "score", "because_of"]].to_numpy()[::3]:
        own = list(histories.item_id[histories.user_id == user])
        without = {each: model.recommend(history=[x for x in own if x != each], items=[item]).scores[0] for each in own}
        falls.append(without[cause] < score)
        largest.append(cause == min(without, key=without.get))
    assert np.mean(falls) > 0.9 and np.mean(largest) > 0.5


def test_a_repeat_explains_itself_and_other_methods_give_null(model, cosine_run):
    again = model.recommend_many(k=1, only="again", explain=True).to_pandas()
    assert (again.because_of == again.item_id).mean() > 0.8
    assert model.recommend(k=1, explain=True).reason == ["popular"]
    (row,) = recommended(cosine_run, "k=1", "explain=true", users=["u1"])
    assert row["reason"] is row["because_of"] is None


@pytest.mark.parametrize("name", ["out.csv", "out.parquet", "parts"])
def test_each_command_replaces_its_own_output_only_if_asked(model, tmp_path, name):
    items = f"items={write_ids(tmp_path / 'items.txt', ['i3'])}"
    for command in (["recommend", "explain=true"], ["related", "kind=similar"], ["audience"], ["recommend"]):
        command += [items, f"run={model.path}", f"out={tmp_path / name}"]
        popshift(*command, "overwrite=true")
        with pytest.raises(UserError, match="overwrite=true"):
            popshift(*command)
    read = pd.read_csv if name.endswith(".csv") else pd.read_parquet
    assert list(read(tmp_path / name)) == ["user_id", "item_id", "rank", "score", "fallback"]


def test_candidates_may_have_the_logs_own_columns(rows, tmp_path):
    own = rows.rename(columns={"user_id": "Kunde", "item_id": "Artikel"})
    model = distrib.train(own, tmp_path / "run", method="popular", columns={"user": "Kunde", "item": "Artikel"})
    assert model.recommend_many(candidates=own[:1]).num_rows == 1
    for call in (model.recommend_many, partial(distrib.evaluate, model)):
        with pytest.raises(UserError, match="^the table needs a header"):
            call(candidates={"a": ["u1"], "b": ["i1"]})


def diverse(scores, k, depth, groups=None):
    """Items 2n and 2n + 1 are copies. A list may hold one item of the group 0."""
    count = len(scores)
    caps = np.array(groups or [-1] * count, np.int32)[:, None], np.array([1, 2**62])
    directions = np.eye(count, dtype=np.float32)[np.arange(count) // 2]
    lists, _ = picks.picked(np.array([0, count]), np.arange(count), np.array(scores), k, depth, caps, directions, 0.2)
    return lists[0].tolist()


@pytest.mark.parametrize("outliers", [[-100.0], [-100.0, -101.0, -102.0, -103.0, -1e6], [500.0, -100.0]])
def test_an_outlier_does_not_change_what_diversity_means(outliers):
    scores = [*np.linspace(3, 0, 12)]
    assert [item for item in diverse(scores + outliers, 13, 60) if item < 12][:12] == diverse(scores, 12, 60)


def test_diversity_goes_on_after_the_caps_close_a_pool():
    assert diverse([9.0, 8.0, 7.0, 6.0, 5.0, 4.5, 4.49, 4.0], 3, 4, [0] * 4 + [-1] * 4) == [0, 4, 6]


def test_nan_and_blank_cells_are_empty(model, monkeypatch):
    assert model.recommend("u1", boost="if(price = 1, 1, 'nan'::DOUBLE)") == model.recommend("u1", boost="price = 1")
    for empty, other in ((np.nan, 1.0), ("", "a")):
        cells = pa.chunked_array([[other] + [empty] * (len(ITEMS) - 1)])
        monkeypatch.setattr(Catalog, "column", lambda *_, cells=cells: cells)
        assert len(model.recommend("u1", at_most={type(empty).__name__: 1}).items) == 20


def test_evaluate_refuses_unknown_candidates_and_says_who_gets_the_rules(model, capsys):
    with pytest.raises(UserError, match="has no pair that the model can rank"):
        distrib.evaluate(model, candidates={"user_id": ["a"], "item_id": ["b"]})
    popshift("evaluate", f"run={model.path}", "only=new")
    assert "baselines are scored without them" in capsys.readouterr().out


@pytest.mark.parametrize(
    "given",
    [
        {"items_where": ["a"]},
        {"items_where": 5},
        {"explain": "false"},
        {"mode": []},
        {"popularity": [1]},
        {"exclude": 5},
    ],
)
def test_an_argument_of_the_wrong_type_is_named(model, given):
    for call in (model.recommend, model.recommend_many):
        with pytest.raises(UserError, match=f"^{next(iter(given))}= takes"):
            call(**given)


def test_the_reason_is_the_signal_that_added_most(model, monkeypatch):
    """A signal's part is the score with every other signal's weights at 0, less a typical sale's for an item's own."""
    listed, scorer = model.recommend("u1", 60, explain=True), model._served.scorer
    blend, weights_of, parts = scorer.blend, scorer.blend.weights_of, {}
    ids, sales = model._served.item_ids.to_pylist(), scorer.recent_counts
    for signal in blend:
        kept = np.array([term in signal.terms for term in blend.terms])
        monkeypatch.setattr(blend, "weights_of", lambda rows, kept=kept: weights_of(rows) * kept)
        scores = model.recommend_many(["u1"], 1000).to_pandas().set_index("item_id").score
        typical = np.average(scores[ids[: len(sales)]], weights=sales) * isinstance(signal, ItemSignal)
        reason = blend.signal_of_term[int(kept.argmax())]
        parts[reason] = parts.get(reason, 0) + scores[listed.items] - typical
    assert list(pd.DataFrame(parts).idxmax(axis=1)) == listed.reason and len(set(listed.reason)) > 1


def test_ids_like_formulas_stay_text_in_every_column(rows, tmp_path):
    named = rows.assign(user_id="=" + rows.user_id, item_id="=" + rows.item_id)
    run = distrib.train(named, tmp_path / "run", epochs=1, options={"method.dim": 8}).path
    items = f"items={write_ids(tmp_path / 'items.txt', ['=i3'])}"
    for command in (["recommend", "explain=true"], ["related", "kind=similar"], ["audience", items]):
        popshift(*command, f"run={run}", f"out={tmp_path}/out.csv", "overwrite=true")
        for _, ids in pd.read_csv(tmp_path / "out.csv").filter(regex="_id|because_of").items():
            assert set(ids.dropna().str[:2]) == {"'="}
