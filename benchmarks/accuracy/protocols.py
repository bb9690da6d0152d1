"""What published benchmarks give a model, and what they ask of it."""

from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.future.cut import PAIR, Cut

_COLUMNS = [*PAIR, "timestamp"]
_START_SECONDS, _SECONDS_A_CLICK = 1_400_000_000, 10


def read_rows(path: Path) -> pd.DataFrame:
    return pd.read_parquet(path).astype(dict.fromkeys(PAIR, str))


def listed_split(folder: Path) -> Cut:
    """train.txt and test.txt, whose lines are `user item item …`."""
    parts = []
    for name in ("train.txt", "test.txt"):
        lines = [line.split() for line in (folder / name).read_text().splitlines()]
        parts.append(pd.DataFrame([(user, item) for user, *items in lines for item in items], columns=PAIR))
    return Cut(parts[0], parts[1].drop_duplicates())


def labelled_split(path: Path) -> Cut:
    """By the column `split`. The rows of valid are neither learnt nor to be listed."""
    rows = read_rows(path)
    train, valid, test = (rows.loc[rows.split == name, _COLUMNS] for name in ("train", "valid", "test"))
    return Cut(train, test[PAIR].drop_duplicates(), hidden=valid)


def next_item(path: Path) -> Cut:
    """Each user's last row is to be found. The one before it is shown when ranking, and is not learnt."""
    rows = read_rows(path)[_COLUMNS].sort_values("timestamp", kind="stable")
    rows_after = rows.groupby("user_id").cumcount(ascending=False)
    return Cut(rows[rows_after >= 2], rows.loc[rows_after == 0, PAIR], rows[rows_after == 1])


def sessions(path: Path) -> Cut:
    """Each click of a test session but the first is to be found, by a visitor who is shown the clicks before it.

    The clicks have an `order` and no times, so they are set some seconds apart.
    """
    rows = read_rows(path).sort_values("order")
    rows["timestamp"] = _START_SECONDS + _SECONDS_A_CLICK * rows.order
    test = rows[rows.split == "test"].sort_values(["user_id", "position"])
    lengths, visitors = test.position.to_numpy(), "before " + test.order.astype(str).to_numpy(object)
    asking = np.arange(len(test)).repeat(lengths)
    # A click's earlier ones lie just above it.
    shown = test.iloc[asking - (lengths.cumsum()[asking] - np.arange(len(asking)))].assign(user_id=visitors[asking])
    wanted = test.assign(user_id=visitors)[lengths > 0]
    return Cut(rows.loc[rows.split == "train", _COLUMNS], wanted[PAIR], shown[_COLUMNS])
