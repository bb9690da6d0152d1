"""The examples of the pages on logs and catalogues, run as they are printed."""

import re
import shlex

import pandas as pd
import pytest
from log_files import write
from support import ROOT, popshift

from distrib.data.dataset import Dataset


def run_examples(page):
    for language, code in re.findall(r"(?ms)^```(\w*)\n(.*?)^```", (ROOT / "docs" / page).read_text()):
        if language == "python":
            exec(code, {})
        else:
            for line in code.splitlines():
                popshift(*shlex.split(line)[1:])


@pytest.fixture
def rows(log, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return pd.read_parquet(log)[:2000]


def test_reading_logs(rows, tmp_path):
    rows.to_csv("ratings.csv", index=False)
    events = rows.assign(event=rows.rating.map({2: "view", 4: "view", 5: "purchase"})).drop(columns="rating")
    write(tmp_path / "events/dt=2023-12-01/part-0.csv", events.to_csv(index=False))
    run_examples("data.md")
    assert Dataset(tmp_path / "swapped").num_items == rows.user_id.nunique()
    assert {"where", "since"} <= Dataset(tmp_path / "purchases").manifest["dropped"].keys()


def test_the_catalogue(rows):
    numbers = pd.Series(range(230))
    products = {"item_id": "i" + numbers.astype(str), "category": numbers.mod(5).map(dict(enumerate("abcd")))}
    products = pd.DataFrame(products).fillna("Toys").assign(price=numbers % 40)
    for name, part in [("orders", rows[:1800]), ("products", products[:215])]:
        part.to_csv(f"{name}.csv", index=False)
    for name, part in [("orders", rows[1800:]), ("products", products[215:])]:
        part.to_csv(f"more-{name}.csv", index=False)
    run_examples("catalog.md")
    wanted = products[:215].query("category == 'Toys' and price < 20").item_id
    assert set() < set(pd.read_csv("toys.csv").item_id) <= set(wanted)
    # The log ends at i198.
    popshift("recommend", "run=tuesday", "out=new.csv", "items_where=item_id IN ('i214', 'i229')")
    assert set(pd.read_csv("new.csv").item_id) == {"i214", "i229"}
