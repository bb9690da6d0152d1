"""A return undoes its purchase, in a log and on a later night."""

import numpy as np
import pytest
from dataset_views import DAY, START
from log_files import csv_text, from_text, write

from distrib.data.history import History
from distrib.data.preparation.extend import extend

HEADER = ["user", "item", "quantity", "timestamp"]
# By item: its quantities, a day apart, and how many purchases stand.
CASES = {
    "kept": ([3], 1),
    "returned": ([3, -3], 0),
    "in_part": ([10, -9], 1),
    "in_two_parts": ([10, -4, -6], 0),
    "bought_again": ([2, -2, 1], 1),
    "both_orders": ([1, 2, -3], 0),
    "from_before_the_log": ([-5, 2], 1),
    "money": ([0.1, 0.2, -0.3], 0),
}
ROWS = [
    ("u", item, amount, START + day * DAY) for item, (amounts, _) in CASES.items() for day, amount in enumerate(amounts)
]


def own_items(dataset, user=0):
    return sorted(
        dataset.ids("item").take(History(dataset, dataset.splits).of_users(np.array([user])).items).to_pylist()
    )


def night(dataset, folder, text):
    return extend(dataset, dataset.splits, str(write(folder.with_suffix(".csv"), text)), folder, night="judged")


@pytest.mark.parametrize("repeats", ["true", "false"])
def test_what_was_sent_back_is_not_liked_whenever_the_return_comes(repeats, tmp_path):
    options = ["split=none", "columns.item=item", "columns.weight=quantity", f"repeats={repeats}"]
    expected = sorted(item for item, (_, standing) in CASES.items() if standing)
    whole = from_text(tmp_path / "whole", csv_text(ROWS, HEADER), *options)
    assert own_items(whole) == expected and History(whole, ["train"]).num_items == len(expected)
    by_day = [csv_text([row for row in ROWS if row[3] == START + day * DAY], HEADER) for day in range(3)]
    other = "".join(f"v,{item},1,{START + day * DAY}\n" for day in range(3) for item in ["kept"])
    chain = from_text(tmp_path / "chain", by_day[0], *options)
    for day in (1, 2):
        chain = night(chain, tmp_path / f"night{day}", by_day[day] + other.splitlines()[day] + "\n")
    # Without repeats only a pair's largest amount is kept, and the item is never offered again.
    assert own_items(chain) == expected or (repeats == "false" and set(own_items(chain)) <= set(expected))
    for name, dataset in {"a": whole, "b": chain}.items():
        assert night(dataset, tmp_path / name, csv_text(ROWS, HEADER)).manifest["update"]["new_rows"] == 0


def test_a_cancelled_order_goes_and_an_earlier_one_stays_though_the_log_has_only_days(tmp_path):
    rows = [("u", "a", 2, START), ("u", "a", -900, START + DAY), ("u", "a", 900, START + DAY), ("u", "b", 1, START)]
    dataset = from_text(tmp_path, csv_text(rows, HEADER), "split=none", "columns.weight=quantity", "repeats=true")
    histories = History(dataset, ["train"]).of_users(np.array([0]))
    assert own_items(dataset) == ["a", "b"] and histories.times.max() == START * 10**9


def test_events_undo_without_any_option_and_reach_no_earlier_split(tmp_path):
    header = ["user", "item", "event", "timestamp"]
    rows = [
        ("u", "a", "purchase"),
        ("u", "b", "purchase"),
        ("u", "b", "refund"),
        ("u", "c", "view"),
        ("u", "c", "view"),
    ]
    rows += [("u", "c", "dislike"), ("u", "d", "view"), ("u", "d", "skip"), ("v", "a", "purchase")]
    old = from_text(
        tmp_path, csv_text([(*row, START + n) for n, row in enumerate(rows)], header), "split=none", "repeats=true"
    )
    assert own_items(old) == ["a", "d"]
    new = night(old, tmp_path / "new", csv_text([(user, "a", "refund", START + DAY) for user in "uv"], header))
    assert own_items(new) == ["d"] and own_items(new, user=1) == []
    assert History(new, ["train"]).of_users(np.arange(2)).lengths.tolist() == [2, 1]
    assert History(new, new.splits).by_user().lengths.tolist() == [1, 1]
