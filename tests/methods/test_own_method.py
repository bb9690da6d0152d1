"""The example of docs/adding-a-method.md, which lives outside the package."""

import re

import pyarrow.parquet as pq
import pytest
from support import ROOT, assert_same_weights, last_checkpoint, on_ranks, popshift, train

from distrib.errors import UserError

FOLDER = ROOT / "examples" / "methods"
ARGUMENTS = ["method=logq", "method.correction=0.5", "train.epochs=6", "train.patience=0", "refit=false"]


def test_the_example_learns_on_any_number_of_ranks_and_serves(dataset, tmp_path, monkeypatch):
    monkeypatch.setenv("POPSHIFT_METHODS", str(FOLDER))
    run = train(dataset, tmp_path / "one", *ARGUMENTS)
    assert (run.options.method.rate, run.options.method.correction) == (0.03, 0.5)
    assert run.metrics["test"]["ndcg@20"] > 2 * run.metrics["popular"]["test"]["ndcg@20"]

    two = ["train", f"data={dataset.path}", f"out={tmp_path / 'two'}", "parallel=ddp", "device=cpu", *ARGUMENTS]
    assert on_ranks(2, [two]) == [None]
    assert_same_weights(last_checkpoint(run), last_checkpoint(tmp_path / "two"))

    popshift("recommend", f"run={run.path}", f"out={tmp_path / 'top.parquet'}", "k=5")
    assert pq.read_table(tmp_path / "top.parquet").num_rows == 5 * dataset.num_users

    monkeypatch.delenv("POPSHIFT_METHODS")
    with pytest.raises(UserError, match="method=logq is not one of .*POPSHIFT_METHODS"):
        popshift("recommend", f"run={run.path}", f"out={tmp_path / 'again.parquet'}")


@pytest.mark.parametrize(("language", "file"), [("python", "logq.py"), ("yaml", "logq.yaml")])
def test_the_page_shows_the_example_as_it_is(language, file):
    page = (ROOT / "docs" / "adding-a-method.md").read_text(encoding="utf-8")
    [shown] = re.findall(rf"```{language}\n(.*?)```", page, re.DOTALL)
    assert shown in (FOLDER / file).read_text(encoding="utf-8")
