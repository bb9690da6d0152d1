"""What follows a user's first rows of a period, against plain loops."""

import numpy as np
import pandas as pd
import pytest

import distrib
from distrib.evaluation.truth import Truth
from distrib.evaluation.visits import Visits

GROUPS, ITEMS = 12, 240


def sessions(count=1500, seed=0):
    """A session stays within one group of items. A third of them belong to a few returning users."""
    random = np.random.default_rng(seed)
    rows = []
    for session in range(count):
        user, group = session if session % 3 else -1 - random.integers(80), random.integers(GROUPS)
        for click in range(random.integers(1, 8)):
            item = group + GROUPS * int(random.random() ** 2 * ITEMS / GROUPS)
            rows.append((user, item, 1_700_000_000 + 600 * session + click))
    return pd.DataFrame(rows, columns=["user_id", "item_id", "timestamp"])


def visits_by_loops(rows, start, repeats):
    """By user: the items that are shown, and those to find."""
    past, visits = rows[rows.timestamp < start].groupby("user_id").item_id.agg(set), {}
    for user, own in rows[rows.timestamp >= start].groupby("user_id"):
        items = (own if repeats else own.drop_duplicates("item_id", keep="last")).item_id.tolist()
        shown = items[: min(len(items) - 1, 3)]
        wanted = set(items[len(shown) :]) - (set() if repeats else past.get(user, set()))
        if shown and wanted:
            visits[user] = shown, wanted
    return visits


@pytest.mark.parametrize("repeats", [False, True])
def test_the_first_rows_are_shown_and_the_rest_are_to_be_found(repeats, tmp_path):
    dataset = distrib.prepare(rows := sessions(), tmp_path / "data", repeats=repeats)
    user_ids, item_ids = (dataset.ids(side).to_numpy() for side in ("user", "item"))
    visits = Visits(Truth(dataset, "test"), 10_000)
    users = visits.users()
    shown, pairs = visits.shown(users), visits.pairs(users)
    found = {
        user_ids[user]: (
            item_ids[shown.items[shown.owners == place]].tolist(),
            set(item_ids[pairs.items[pairs.liked & (pairs.rows == place)]]),
        )
        for place, user in enumerate(users)
    }
    assert found == visits_by_loops(rows, dataset.bounds["test"][0] / 1e9, repeats)
    assert 0 < len(sample := Visits(Truth(dataset, "test"), 20).users()) <= 20 and np.isin(sample, users).all()
    known = Visits(Truth(dataset, "test"), 10_000, item_ids % 2 == 0)
    shown = known.shown(known.users())
    assert len(shown) and shown.lengths.min() > 0 and not (item_ids[shown.items] % 2).any()


def test_rows_of_one_time_are_not_shown_by_their_codes(tmp_path):
    baskets = sessions().assign(timestamp=lambda rows: rows.timestamp // 600 * 600)
    visits = Visits(Truth(distrib.prepare(baskets, tmp_path / "data"), "test"), 10_000)
    users = visits.users()
    shown, pairs = visits.shown(users), visits.pairs(users)
    assert 0.3 < np.mean(shown.items[shown.offsets[:-1]][pairs.rows] < pairs.items) < 0.7
