import json

import faiss
import numpy as np
import pyarrow.parquet as pq
import pytest
from served_lists import by_user, recommended, write_ids, write_log
from support import popshift, train
from test_guides import blocks, run_here

from distrib.errors import UserError
from distrib.serving import export


def exported(run, out, *arguments):
    popshift("export", f"run={run.path}", f"out={out}", *arguments)
    users, items = (pq.read_table(out / f"{side}s.parquet").to_pandas() for side in ("user", "item"))
    return users, items, json.loads((out / "manifest.json").read_text())


def assert_lists(run, arguments, users, items, columns, scores):
    rows = recommended(run, "k=10", "exclude=[]", *arguments)
    lists, listed_scores = by_user(rows), by_user(rows, "score")
    assert [lists[user] for user in users.user_id] == items.item_id.to_numpy()[columns].tolist()
    np.testing.assert_allclose([listed_scores[user] for user in users.user_id], scores, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    "name, arguments, dim",
    [
        ("cosine_run", [], 17),
        ("cosine_run", ["popularity=-0.25"], 16),
        ("tide_run", ["mode=e", "popularity=-0.01"], 17),
    ],
)
def test_faiss_over_the_export_returns_recommends_lists(name, arguments, dim, request, tmp_path, monkeypatch):
    monkeypatch.setattr(export, "_ROWS_AT_ONCE", 64)
    run = request.getfixturevalue(name)
    users, items, manifest = exported(run, tmp_path / "vectors", *arguments)
    assert (manifest["inner_product"], manifest["dim"], manifest["users"]) == (True, dim, len(users))
    index = faiss.IndexFlatIP(manifest["dim"])
    index.add(np.stack(items.vector))
    scores, columns = index.search(np.stack(users.vector), 10)
    assert_lists(run, arguments, users, items, columns, scores)


@pytest.mark.parametrize("method, arguments", [("tide", []), ("tide", ["mode=int", "popularity=1"]), ("pda", [])])
def test_the_stated_rule_gives_the_lists_where_it_is_no_inner_product(method, arguments, tide_run, dataset, tmp_path):
    run = tide_run if method == "tide" else train(dataset, tmp_path / "run", "method=pda", "train.epochs=1")
    users, items, manifest = exported(run, tmp_path / "vectors", *arguments)
    assert not manifest["inner_product"]
    names = {
        "user": users,
        "item": type("Item", (), {name: items[name].to_numpy() for name in items}),
        "dot": lambda left, right: np.stack(left).astype(float) @ np.stack(right).T,
        "elu": lambda x: np.where(x > 0, x, np.expm1(x)),
    }
    scores = eval(manifest["score"], {"log": np.log, "exp": np.exp}, names)
    columns = np.argsort(-scores, axis=1, kind="stable")[:, :10]
    assert_lists(run, arguments, users, items, columns, np.take_along_axis(scores, columns, 1))
    fallback = items.sort_values("fallback_score", ascending=False, kind="stable").item_id[:20].tolist()
    assert by_user(recommended(run, *arguments, users=["stranger"]))["stranger"] == fallback


@pytest.mark.parametrize("name", ["cosine_run", "robust_run"])
def test_the_serving_page_gets_recommends_lists_from_the_export(name, request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(export, "_ROWS_AT_ONCE", 64)
    run = request.getfixturevalue(name)
    (tmp_path / "runs").mkdir()
    (tmp_path / "runs" / "first").symlink_to(run.path)
    write_ids(tmp_path / "sold_out.txt", ["i0"])
    write_log(tmp_path / "last_hour.csv", [("visitor", "i1")])
    for language, code in [*blocks("serving.md"), *blocks("export.md")]:
        if code.startswith("popshift"):
            run_here(language, code)
    names = run_here("python", "".join(code for _, code in blocks("export.md")[-2:]))
    manifest, expected = json.loads((tmp_path / "vectors/manifest.json").read_text()), recommended(run, "exclude=[]")
    assert names["lists"] == by_user(expected)
    is_plain = list(by_user(expected).values()) == names["top_items"].tolist()
    assert is_plain == manifest["inner_product"] == (name == "cosine_run") == (manifest["format"] == 1)
    assert names["has_pairs"] == manifest["score"].endswith(" + pair.value") == (not is_plain)


def test_mistakes_are_named(cosine_run, dataset, tmp_path):
    popular = train(dataset, tmp_path / "popular", "method=popular")
    exported(cosine_run, tmp_path / "vectors")
    for run, out, arguments, message in [
        (popular, "other", [], "no vectors"),
        (cosine_run, "vectors", [], "add overwrite=true"),
        (cosine_run, "popular", ["overwrite=true"], "not a popshift export"),
    ]:
        with pytest.raises(UserError, match=message):
            exported(run, tmp_path / out, *arguments)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["popular", "vectors"]
