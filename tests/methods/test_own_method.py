"""The examples of docs/adding-a-method.md, which live outside the package."""

import re
import shlex

import pyarrow.csv
import pytest
from support import ROOT, assert_same_weights, last_checkpoint, popshift, train

from distrib.errors import UserError
from distrib.runs.run import Run

FOLDER = ROOT / "examples" / "methods"
SHORT = ["train.epochs=8", "train.patience=0", "refit=false"]


def shown(language):
    page = (ROOT / "docs" / "adding-a-method.md").read_text(encoding="utf-8")
    return re.findall(rf"```{language}\n(.*?)```", page, re.DOTALL)


def test_the_pages_commands_train_both_examples_in_either_form_and_serve(dataset, tmp_path, monkeypatch):
    export, *trainings, serving = map(shlex.split, shown("sh")[0].splitlines())
    name, folder = export[1].split("=")
    monkeypatch.setenv(name, str(ROOT / folder))
    monkeypatch.chdir(tmp_path)
    for _, command, *arguments, out in trainings:
        popshift(command, *arguments, out, f"data={dataset.path}", "device=cpu", *SHORT)
        run = Run(tmp_path / out.removeprefix("out="))
        assert run.metrics["test"]["ndcg@20"] > 1.5 * run.metrics["popular"]["test"]["ndcg@20"]
    assert (run.options.method.rate, run.options.method.correction) == (0.03, 0.5)
    in_tensors = train(dataset, tmp_path / "tensors", *arguments, *SHORT, "kernels=tensor")
    assert_same_weights(last_checkpoint(run), last_checkpoint(in_tensors))

    popshift(*serving[1:])
    assert len(set(pyarrow.csv.read_csv("top.csv")["user_id"].to_pylist())) == dataset.num_users
    monkeypatch.delenv(name)
    with pytest.raises(UserError, match="method=logq is not one of .*POPSHIFT_METHODS"):
        popshift(*serving[1:-1], "out=again.csv")


def test_the_page_shows_the_examples_as_they_are():
    for text, file in zip([*shown("python")[:2], *shown("yaml")], ["hinge.py", "logq.py", "hinge.yaml"], strict=True):
        assert text in (FOLDER / file).read_text(encoding="utf-8")
