import dataclasses
import subprocess
import sys

import numpy as np
import polars as pl
import pyarrow.parquet as pq
import pytest
from served_lists import by_user, recommended
from support import TASTES, stored

import distrib
from distrib import api
from distrib.data.prepare_options import SplitOptions


def test_importing_and_preparing_load_no_torch(log, tmp_path):
    program = """if True:
        import sys, distrib
        assert "pyarrow" not in sys.modules
        distrib.prepare(sys.argv[1], "dataset")
        distrib.prepare({"user": [1], "item": [2]}, "table", split="none")
        from distrib import cli
        cli.main(["splits", "data=dataset", "out=splits"])
        cli.main(["synth", "--help"])
        assert "torch" not in sys.modules
    """
    subprocess.run([sys.executable, "-c", program, log], cwd=tmp_path, check=True)


def test_a_command_loads_no_pandas_and_leaves_it_and_the_collector_working(cosine_run, tmp_path):
    program = """if True:
        import gc, sys, distrib.cli
        distrib.cli.main(["recommend", f"run={sys.argv[1]}", "out=top.parquet"])
        assert "pandas" not in sys.modules and gc.isenabled()
        import pandas
        assert distrib.load(sys.argv[1]).recommend_many().to_pandas().equals(pandas.read_parquet("top.parquet"))
        assert gc.isenabled()
    """
    subprocess.run([sys.executable, "-c", program, cosine_run.path], cwd=tmp_path, check=True)


def test_every_public_name_loads_and_prepare_types_every_option():
    assert all(getattr(distrib, name) for name in distrib.__all__) and not hasattr(distrib, "nothing")
    assert api.PrepareKeywords.__annotations__.keys() == {field.name for field in dataclasses.fields(SplitOptions)}


def test_tables_and_files_give_one_dataset(log, dataset, tmp_path):
    table = pq.read_table(log)
    for place, form in enumerate([log, table, table.to_pandas(), pl.from_arrow(table)]):
        assert distrib.prepare(form, tmp_path / str(place)).fingerprint == dataset.fingerprint
    swapped = distrib.prepare(
        table, tmp_path / "swapped", columns={"user": "item_id", "item": "user_id"}, ratios=(6, 2, 2)
    )
    assert swapped.num_items == dataset.num_users
    with pytest.raises(distrib.UserError, match="did you mean min_count"):
        distrib.prepare(table, tmp_path / "wrong", mincount=2)


def test_from_a_data_frame_to_an_updated_model(days, tmp_path):
    old, new = (pq.read_table(day).to_pandas() for day in days)
    settings = {"method": "bpr", "epochs": 2, "options": {"method.dim": 8, "min_count": 2}}
    model = distrib.train(old, tmp_path / "run", **settings)
    assert (model.method, model.metrics["train"]["epochs"]) == ("bpr", 2)
    assert distrib.train(old, tmp_path / "run", **settings).metrics == model.metrics
    assert distrib.evaluate(model, k=[5, 20])["test"]["ndcg@20"] == model.metrics["test"]["ndcg@20"]
    distrib.export(model, tmp_path / "vectors")
    assert len(pq.read_table(tmp_path / "vectors" / "items.parquet")["vector"][0]) == 8
    assert "novelty" not in model.recommend("u1", 1000).items
    updated = distrib.update(model, new, tmp_path / "next")
    assert "novelty" in updated.recommend("u1", 1000).items and not updated.recommend("newcomer").fallback
    assert model.recommend("newcomer").fallback


@pytest.mark.parametrize("name, mode", [("robust_run", None), ("tide_run", None), ("tide_run", "e")])
def test_the_lists_are_the_commands(name, mode, request):
    run = request.getfixturevalue(name)
    model, users = distrib.load(run.path), ["stranger", *(f"u{user}" for user in range(0, 401, 3))]
    filters = {"items": [f"i{item}" for item in range(0, 199, 2)], "exclude_items": ["i0", "i4"]}
    # One user's side of a blend is summed by NumPy, in another order than a batch's float32.
    rounding = 1e-5 if name == "robust_run" else 0
    for options, files in [({}, {}), ({"popularity": -0.5, "exclude": ["train"]}, filters)]:
        arguments = ["popularity=-0.5", "exclude=[train]"] * bool(options) + [f"mode={mode}"] * bool(mode)
        rows = recommended(run, "k=9", *arguments, users=users, **files)
        assert model.recommend_many(users, 9, mode=mode, **options, **files).to_pylist() == rows
        items, scores = by_user(rows), by_user(rows, "score")
        for user in users:
            expected = distrib.Ranking(
                items[user], pytest.approx(scores[user], rel=1e-12, abs=rounding), user == "stranger"
            )
            assert model.recommend(user, 9, mode=mode, **options, **files) == expected
    assert model.recommend_many().to_pylist() == recommended(run)
    assert model.recommend_many([]).num_rows == 0


def test_similar_items_are_the_nearest_by_cosine(cosine_run):
    model, ids = distrib.load(cosine_run.path), cosine_run.dataset.ids("item").to_pylist()
    vectors = stored(cosine_run.weights_path("served"))["item.weights"]
    vectors = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
    cosines = vectors @ vectors[ids.index("i7")]
    nearest, similar = np.argsort(-cosines)[1:], model.similar_items("i7", 8)
    assert similar.items == [ids[code] for code in nearest[:8]]
    assert similar.scores == pytest.approx(cosines[nearest[:8]], abs=1e-6)
    assert {int(item[1:]) % TASTES for item in similar.items} == {2}
    assert model.similar_items("i7", 5, exclude_items=similar.items[:3]).items == similar.items[3:]
    assert len(model.similar_items("i7", 10**9).items) == len(ids) - 1


def test_ids_are_found_as_the_log_has_them(tmp_path):
    table = {"user": [7, 10, 2**53 + 1], "item": ["é", "z", "用"]}
    model = distrib.train(table, tmp_path / "run", epochs=1, options={"split": "none"})
    assert model.recommend(7) == model.recommend("7") == model.recommend(np.int32(7))
    assert [model.recommend(user).fallback for user in (10, 2**53 + 1, 2**53, "007", "", 99)] == [False] * 2 + [
        True
    ] * 4
    assert {item: set(model.similar_items(item).items) for item in "éz用"} == {id: set("éz用") - {id} for id in "éz用"}


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda model: model.recommend(["u1"]), "not a list"),
        (lambda model: model.recommend(7.0), "not a float"),
        (lambda model: model.recommend("u1", 0), "at least 1"),
        (lambda model: model.recommend("u1", popularity=9), "at most 4"),
        (lambda model: model.recommend("u1", mode="full"), "mode=full"),
        (lambda model: model.recommend("u1", items=[]), "no item"),
        (lambda model: model.recommend_many("u1"), "list of ids"),
        (lambda model: model.recommend(history=pl.DataFrame({"item": ["i1"]})), "not a table"),
        (lambda model: model.similar_items("nothing"), "not in the log"),
        (lambda model: distrib.load(model.path / "dataset"), "not a popshift run"),
    ],
)
def test_mistakes_are_user_errors(call, message, cosine_run):
    with pytest.raises(distrib.UserError, match=message):
        call(distrib.load(cosine_run.path))
