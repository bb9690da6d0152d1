"""The ONNX graph, against the Python API."""

import re

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from support import ROOT, train

import distrib
from distrib.serving import graph, onnx_export

HISTORIES = [[], ["unsold"], ["unsold", "i3"], ["i1"], ["i1", "i6", "i1", "i11"], [f"i{n}" for n in range(0, 150, 2)]]


@pytest.fixture(scope="module")
def catalog_run(days, tmp_path_factory):
    """Nobody has bought the item `unsold`."""
    folder, ids = tmp_path_factory.mktemp("catalog"), [*(f"i{n}" for n in range(199)), "unsold"]
    pd.DataFrame({"item_id": ids, "shelf": [f"s{n % 5}" for n in range(200)]}).to_parquet(folder / "items.parquet")
    options = ["repeats=true", "method.dim=16", "train.epochs=1", f"catalog={folder / 'items.parquet'}"]
    return train(days[0], folder / "run", *options)


@pytest.mark.parametrize("name", ["cosine_run", "robust_run", "tide_run", "catalog_run"])
def test_the_graph_gives_the_lists_of_recommend(name, request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(graph, "_SPARE_FINALISTS", 5)
    if is_large := name == "robust_run":
        monkeypatch.setattr(onnx_export, "MOST_BYTES_IN_ONE_FILE", 0)
        monkeypatch.setattr(onnx_export, "_FEWEST_NARROWED", 1000)
    model = distrib.load(request.getfixturevalue(name).path)
    distrib.export(model, "graph", format="onnx")
    assert (tmp_path / "graph/model.onnx.data").exists() == is_large
    assert str(ROOT).encode() not in (tmp_path / "graph/model.onnx").read_bytes()
    session, ids = (
        onnxruntime.InferenceSession("graph/model.onnx"),
        pd.Index(pd.read_parquet("graph/items.parquet").item_id),
    )
    for history in HISTORIES:
        for k, allowed in [(10, np.ones(len(ids), bool)), (1000, np.arange(len(ids)) % 9 == 0)]:
            numbers = ids.get_indexer([*history, *["unknown"] * (k > 10)])
            items, scores = session.run(["items", "scores"], {"history": numbers, "allowed": allowed, "k": [k]})
            expected = model.recommend(history=history, k=k, items=ids[allowed])
            np.testing.assert_allclose(scores, expected.scores, atol=0.02)
            assert set(ids[items]) == set(expected.items)

    service = re.findall(r"^```python\n(.*?)^```", (ROOT / "docs/export.md").read_text(), re.MULTILINE | re.DOTALL)[0]
    exec(service, names := {"__name__": "service"})
    answer = names["app"].test_client().get("/recommendations?item=i1&item=unknown&item=i6&k=3")
    assert answer.json["items"] == model.recommend(history=["i1", "i6"], k=3).items
