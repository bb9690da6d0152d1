"""The examples of the pages on logs and catalogues, run as they are printed."""

import json
import re
import shlex

import pandas as pd
import pytest
from log_files import csv_text, moment, write
from support import ROOT, popshift

from distrib.data.dataset import Dataset


def run_examples(page):
    for language, code in re.findall(r"(?ms)^```(\w*)\n(.*?)^```", (ROOT / "docs" / page).read_text()):
        if language == "python":
            exec(code, {})
        elif language != "text":
            for command in re.split(r"(?m)^popshift ", code.replace("\\\n", ""))[1:]:
                popshift(*shlex.split(command))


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
    for name, part in [("orders", rows), ("products", products[:215]), ("more-products", products[215:])]:
        part.to_csv(f"{name}.csv", index=False)
    run_examples("catalog.md")
    wanted = products[:215].query("category == 'Toys' and price < 20").item_id
    assert set() < set(pd.read_csv("toys.csv").item_id) <= set(wanted)
    # The log ends at i198.
    popshift("recommend", "run=tuesday", "out=new.csv", "items_where=item_id IN ('i214', 'i229')")
    assert set(pd.read_csv("new.csv").item_id) == {"i214", "i229"}


def test_the_recipes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = [(place % 23, place * 7 % 30, 1_700_000_000 + 3600 * place, place % 3) for place in range(120)]

    def save(name, header, cells):
        write(tmp_path / name, csv_text(cells, header.split(",")))

    orders = [
        (f"#{time}", f"c{user}@example.com", f"{moment(time):%F %T %z}", 1, f"S-{item}") for user, item, time, _ in rows
    ]
    save("orders_export.csv", "Name,Email,Created at,Lineitem quantity,Lineitem sku", orders)
    named = [
        (f"Lamp {item}", "AB"[item % 4 // 2], "desk, led") if item % 2 == 0 else ("", "", "") for item in range(30)
    ]
    variants = [(f"lamp-{item // 2}", *named[item], f"S-{item}", item + 0.5) for item in range(30)]
    save(
        "products_export.csv", "Handle,Title,Vendor,Tags,Variant SKU,Variant Price", [*variants, ["lamp-0", *[""] * 5]]
    )
    hits = [
        {"event_timestamp": f"{time}000000", "event_name": ["view_item", "purchase", "scroll"][kind]}
        | {"user_id": None, "user_pseudo_id": f"{user}.1700000010", "items": [{"item_id": f"{item:03}"}] * (kind < 2)}
        for user, item, time, kind in rows
    ]
    write(tmp_path / "bigquery/events_20231115", "\n".join(map(json.dumps, hits)))
    tracked = [
        ("shop", "page_view" if kind else "transaction_item", "", f"d{user}", "" if kind else item, moment(time))
        for user, item, time, kind in rows
    ]
    save("atomic_events.csv", "app_id,event,user_id,domain_userid,ti_sku,derived_tstamp", tracked)
    events = [
        (time * 1000, user, ["view", "addtocart", "transaction"][kind], item, "") for user, item, time, kind in rows
    ]
    save("events.csv", "timestamp,visitorid,event,itemid,transactionid", events)
    for part in (1, 2):
        changes = [(-part, item, name, part + item % 2) for item in range(30) for name in ("categoryid", "888")]
        save(f"item_properties_part{part}.csv", "timestamp,itemid,property,value", changes)
    clicks = [
        {"aid": item, "ts": time * 1000, "type": ["clicks", "carts", "orders"][kind]} for _, item, time, kind in rows
    ]
    write(tmp_path / "train.jsonl", "\n".join(json.dumps({"session": n, "events": clicks[n::23]}) for n in range(23)))

    run_examples("recipes.md")
    made = {name: Dataset(tmp_path / name) for name in ("shopify", "ga4", "snowplow", "retailrocket", "otto")}
    sizes = {name: (sum(each.manifest["rows"].values()), each.num_users, each.num_items) for name, each in made.items()}
    assert sizes == dict.fromkeys(made, (120, 23, 30)) | {"ga4": (80, 23, 20), "snowplow": (40, 23, 10)}
    assert all(each.has_times for each in made.values()) and "0.1700000010" in made["ga4"].ids("user").to_pylist()
    assert made["shopify"].catalog.where("vendor = 'A' AND price < 4").sum() == 2
    assert made["retailrocket"].catalog.where("category_id = 2").sum() == 15
