"""Serving a shop's run: a catalogue with new items, and events that do not all make an item seen."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from served_lists import by_user, recommended
from support import TASTES, popshift, train

import distrib
from distrib.kernels import forms
from distrib.models.signals import history_rows
from distrib.ranking import scorer

NEW_ITEMS = [f"i{item}" for item in range(1000, 1000 + 2 * TASTES)]


def taste_of(item):
    return int(item[1:]) % TASTES


@pytest.fixture(scope="module")
def events(log):
    rows = pq.read_table(log).to_pandas()
    return rows.assign(event=rows.pop("rating").map({2: "view", 4: "view", 5: "buy"}))


@pytest.fixture(scope="module")
def shop(events, tmp_path_factory):
    folder, items = tmp_path_factory.mktemp("shop"), [*events.item_id.unique(), *NEW_ITEMS]
    events.to_parquet(folder / "log.parquet")
    shelves = ["o'clock" if taste_of(item) == 2 else f"shelf{taste_of(item)}" for item in items]
    pq.write_table(pa.table({"item_id": items, "shelf": shelves}), folder / "items.parquet")
    options = ["columns.event=event", "weights={view:1,buy:3}", "seen=[buy]", "method.dim=16", "train.epochs=4"]
    return train(folder / "log.parquet", folder / "run", f"catalog={folder / 'items.parquet'}", "split=none", *options)


def test_new_items_are_recommended_compared_and_exported(shop, tmp_path):
    model, like_2 = distrib.load(shop.path), [item for item in NEW_ITEMS if taste_of(item) == 2]
    assert sorted(by_user(recommended(shop, "k=2", users=["u2"], items=NEW_ITEMS))["u2"]) == like_2
    assert set(NEW_ITEMS) < set(model.recommend("u2", 1000).items)
    similar = model.similar_items(like_2[0], 10).items
    assert similar[0] == like_2[1] and {taste_of(item) for item in similar} == {2}
    visitor = model.recommend(history=like_2[:1], k=1, items=NEW_ITEMS)
    assert (visitor.items, visitor.fallback, visitor.skipped) == (like_2[1:], False, 0)
    popshift("export", f"run={shop.path}", f"out={tmp_path / 'vectors'}")
    assert set(NEW_ITEMS) < set(pq.read_table(tmp_path / "vectors" / "items.parquet")["item_id"].to_pylist())


def test_a_condition_on_the_catalogue_applies_before_the_top_k(shop):
    model, users, where = distrib.load(shop.path), ["u1", "stranger"], "shelf = 'o''clock'"
    lists = by_user(recommended(shop, "k=5", f"items_where={where}", users=users))
    assert by_user(model.recommend_many(users, 5, items_where=where).to_pylist()) == lists
    for user in users:
        expected = [item for item in model.recommend(user, 1000).items if taste_of(item) == 2][:5]
        assert lists[user] == model.recommend(user, 5, items_where=where).items == expected
    assert {taste_of(item) for item in model.similar_items("i1", items_where=where).items} == {2}
    for wrong, message in [("shelf = 'none'", "left after items_where="), ("price > 1", "columns are item_id, shelf")]:
        with pytest.raises(distrib.UserError, match=message):
            model.recommend("u1", items_where=wrong)


def test_only_the_seen_events_leave_an_item_out(shop, events):
    model, own = distrib.load(shop.path), events[events.user_id == "u1"]
    everything, bought = set(model.recommend(k=1000).items), set(own.item_id[own.event == "buy"])
    assert set(own.item_id) > bought and set(model.recommend("u1", 1000).items) == everything - bought
    history = {"user_id": ["ann"] * 3, "item_id": ["i1", "i6", "i6"], "event": ["view", "buy", "view"]}
    assert set(model.recommend_many(k=1000, history=history)["item_id"].to_pylist()) == everything - {"i6"}


@pytest.mark.parametrize("name", ["shop", "robust_run"])
def test_the_kernels_give_the_tensor_forms_scores(name, request, monkeypatch):
    monkeypatch.setattr(history_rows, "LATEST_ROWS", 12)
    run, scores = request.getfixturevalue(name), []
    # Baskets of rows at one time, items again, and in the shop a new item.
    items = [f"i{item}" for item in (1, 6, 6, 1002, 11, 1, 3)]
    history = {"user_id": ["u1"] * 7 + ["ann"] * 7, "item_id": items * 2, "timestamp": [*[2 * 10**9] * 4, 1, 2, 2] * 2}
    monkeypatch.setattr(scorer, "FEWEST_SCANNED", 0)
    for kernels in ("auto", "tensor"):
        with forms.chosen(kernels):
            model = distrib.load(run.path)
            tables = [model.recommend_many(k=1000, history=each, exclude=[]) for each in (None, history)]
        scores.append(
            [table.sort_by([("user_id", "ascending"), ("item_id", "ascending")])["score"] for table in tables]
        )
    for kernels, tensors in zip(*scores, strict=True):
        np.testing.assert_allclose(kernels, tensors, atol=1e-4)
