"""Ways to get recommendations and to look at them."""

import csv
import hashlib
import tempfile
from collections import defaultdict
from pathlib import Path

import pyarrow.parquet as pq
from support import popshift


def recommended(run, *arguments, **id_files):
    """The rows that `popshift recommend` writes. Each keyword becomes a file of ids."""
    with tempfile.TemporaryDirectory() as folder:
        for name, ids in id_files.items():
            arguments += (f"{name}={write_ids(Path(folder) / name, ids)}",)
        out = Path(folder) / "top.parquet"
        popshift("recommend", f"run={getattr(run, 'path', run)}", f"out={out}", "device=cpu", *arguments)
        return pq.read_table(out).to_pylist()


def by_user(rows, column="item_id"):
    lists = defaultdict(list)
    for row in sorted(rows, key=lambda row: row["rank"]):
        lists[row["user_id"]].append(row[column])
    return dict(lists)


def write_ids(path, ids):
    path.write_text("".join(f"{id}\n" for id in ids), encoding="utf-8")
    return path


def write_log(path, rows, header=("user_id", "item_id")):
    with open(path, "w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([header, *rows])
    return path


def read_csv(path):
    with open(path, encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def items_had(*logs):
    had = defaultdict(set)
    for log in logs:
        for row in pq.read_table(log).to_pylist():
            had[row["user_id"]].add(row["item_id"])
    return had


def contents(folder):
    return {path: hashlib.sha256(path.read_bytes()).digest() for path in folder.rglob("*") if path.is_file()}
