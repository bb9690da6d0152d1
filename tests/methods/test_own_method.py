"""The examples of docs/adding-a-method.md, which live outside the package."""

import re
import shlex

import numpy as np
import pyarrow.csv
import pytest
from support import ROOT, assert_same_weights, last_checkpoint, popshift, train

import distrib
from distrib.errors import UserError
from distrib.runs.run import Run

FOLDER = ROOT / "examples" / "methods"
SHORT = ["train.epochs=8", "train.patience=0", "refit=false"]


def shown(language):
    page = (ROOT / "docs" / "adding-a-method.md").read_text(encoding="utf-8")
    return re.findall(rf"```{language}\n(.*?)```", page, re.DOTALL)


def test_the_pages_commands_train_the_examples_in_either_form_and_serve(dataset, tmp_path, monkeypatch):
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


def test_a_method_with_an_ordered_history_learns_what_comes_next(tmp_path, monkeypatch):
    monkeypatch.setenv("POPSHIFT_METHODS", str(FOLDER))
    users, places = np.divmod(np.arange(3000), 6)
    log = {"user_id": users, "item_id": (7 * users + places) % 50, "timestamp": 1_700_000_000 + places}
    model = distrib.train(log, tmp_path / "run", method="recent", epochs=20, options={"split": "last"})
    assert model.metrics["test"]["mrr@10"] > 0.9
    assert [model.recommend(history=items, k=1).items for items in ([30, 10, 11], [10, 11, 30])] == [[12], [31]]


def test_a_signal_of_ones_own_gets_a_fitted_weight(tmp_path, monkeypatch):
    """Each user dislikes their earlier odd items, and goes on to have even ones alone."""
    monkeypatch.setenv("POPSHIFT_METHODS", str(FOLDER))
    random, rows = np.random.default_rng(0), np.arange(6000)
    items, is_late = random.integers(100, size=len(rows)), rows >= 4800
    items[is_late] -= items[is_late] % 2
    is_liked = np.where(items % 2, rows % 2 == 0, True)
    # As many likes for every item, so that only the dislikes tell them apart.
    kept = is_late | (items % 2 == 1) | (rows % 2 == 0)
    log = {"user_id": random.integers(400, size=len(rows)), "item_id": items, "rating": 1 + 4 * is_liked}
    log = {name: column[kept] for name, column in (log | {"timestamp": 1_700_000_000 + rows}).items()}
    options = {"cuts": ["2023-11-14 23:33:20", "2023-11-14 23:43:20"], "method.dim": 8, "refit": False}
    plain, own = (
        distrib.train(log, tmp_path / str(len(signals)), epochs=1, options=options | {"method.signals": signals})
        for signals in ([], ["acclaim"])
    )
    assert own.metrics["valid"]["ndcg@20"] > 1.2 * plain.metrics["valid"]["ndcg@20"]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("name, terms = 'taste', (Term('mine'),)", "uses the name taste"),
        ("name, terms = 'mine', (Term('count'),)", "uses the name count, as the signal popularity does"),
        ("terms = (Term('mine'),)", "needs a name"),
    ],
)
def test_a_signal_cannot_take_anothers_place(body, message, dataset, tmp_path, monkeypatch):
    monkeypatch.setenv("POPSHIFT_METHODS", str(tmp_path))
    imports = "from distrib.models.signals.signal import ItemSignal, Term"
    (tmp_path / "mine.py").write_text(f"{imports}\nclass Mine(ItemSignal):\n    {body}\n")
    with pytest.raises(UserError, match=message):
        train(dataset, tmp_path / "run", "method.signals=[mine]")


def test_the_page_shows_the_examples_as_they_are():
    files = ["hinge.py", "recent.py", "acclaim.py", "hinge.yaml"]
    for text, file in zip([*shown("python"), *shown("yaml")], files, strict=True):
        assert text in (FOLDER / file).read_text(encoding="utf-8")
