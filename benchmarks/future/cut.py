"""The future test: a tool gets the first 90% of a log, and its lists are scored on what came next.

It shares no code with popshift's own evaluation, so that it can judge popshift and its peers alike.
"""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

K = 20
LOGS = ("ciao", "movietweetings", "amazon-beauty", "online-retail", "globo-news", "ml-1m", "yelp-2019", "grocery")
# Who is scored: users with a past, on new items or on any; or users with none, given their first few items.
TASKS = {
    "returning": LOGS,
    "repeats": ("online-retail", "grocery"),
    "visitors": ("online-retail", "amazon-beauty", "movietweetings"),
}
PAIR = ["user_id", "item_id"]
_COLUMNS = [*PAIR, "timestamp"]
_PAST_SHARE, _ITEMS_SHOWN = 0.9, 3


class Cut(NamedTuple):
    past: pd.DataFrame
    truth: pd.DataFrame
    history: pd.DataFrame | None = None  # rows that are shown when ranking, and not learnt
    hidden: pd.DataFrame | None = None  # pairs that are neither learnt nor to be listed

    @property
    def users(self) -> np.ndarray:
        return self.truth.user_id.unique()

    def ndcg(self, lists: pd.DataFrame, k: int = K) -> pd.Series:
        """For each user of the truth. `lists` has user_id, item_id and a rank from 1."""
        hits, possible = self._hits(lists, k), self.truth.user_id.value_counts().clip(upper=k)
        gained = (1 / np.log2(hits["rank"] + 1)).groupby(hits.user_id).sum()
        ideal = np.cumsum(1 / np.log2(np.arange(k) + 2))[possible.to_numpy(int) - 1]
        return gained.reindex(possible.index, fill_value=0) / ideal

    def recall(self, lists: pd.DataFrame, k: int = K) -> pd.Series:
        """With one item to find, this is the hit rate."""
        return (self._hits(lists, k).user_id.value_counts() / self.truth.user_id.value_counts()).fillna(0)

    def mrr(self, lists: pd.DataFrame, k: int = K) -> pd.Series:
        return (1 / self._hits(lists, k).groupby("user_id")["rank"].min()).reindex(self.users, fill_value=0)

    def _hits(self, lists: pd.DataFrame, k: int) -> pd.DataFrame:
        return lists[lists["rank"] <= k].astype(dict.fromkeys(PAIR, str)).merge(self.truth, on=PAIR)


def without(rows: pd.DataFrame, pairs: pd.DataFrame) -> pd.DataFrame:
    return rows[~pd.MultiIndex.from_frame(rows[PAIR].astype(str)).isin(pd.MultiIndex.from_frame(pairs[PAIR]))]


def moved_up(lists: pd.DataFrame, hidden: pd.DataFrame) -> pd.DataFrame:
    """The lists without those pairs. Each is in the order of its ranks."""
    kept = without(lists, hidden)
    return kept.assign(rank=kept.groupby("user_id").cumcount() + 1)


def read_log(folder: Path, name: str) -> pd.DataFrame:
    """Every row is a positive. `folder` holds the logs' files."""
    if name == "ciao":
        rows = pd.read_csv(folder / "ciao.csv", sep="\t", usecols=[0, 1, 3])
    elif name == "movietweetings":
        rows = pd.read_csv(folder / "movietweetings.dat", sep=":", header=None, usecols=[0, 2, 6])
    else:
        rows = pd.read_parquet(folder / f"{name}.parquet")
        rows = (rows[rows.quantity > 0] if "quantity" in rows else rows)[_COLUMNS]
    rows.columns = pd.Index(_COLUMNS)
    typed = rows.dropna().convert_dtypes().astype(dict.fromkeys(PAIR, str) | {"timestamp": np.int64})
    return typed.sort_values("timestamp", kind="stable")


def cut(folder: Path, name: str, task: str = "returning", earlier: int = 0) -> Cut:
    """`earlier=1` is the period before, on which to choose settings."""
    rows = read_log(folder, name)
    horizon = 0.01 if name == "globo-news" else 1 - _PAST_SHARE  # news is stale within hours
    share = _PAST_SHARE - earlier * horizon
    now, end = np.quantile(rows.timestamp, [share, min(share + horizon, 1)], method="lower")
    past, later = rows[rows.timestamp <= now], rows[rows.timestamp.between(now, end, "right")]
    is_returning = later.user_id.isin(past.user_id)
    if task == "visitors":
        # Shuffled first, so that the file's order says nothing of rows at one instant.
        visits = later[~is_returning].sample(frac=1, random_state=0).sort_values("timestamp", kind="stable")
        visits = visits.drop_duplicates(PAIR)
        is_shown = visits.groupby("user_id").cumcount() < _ITEMS_SHOWN
        wanted = visits.loc[~is_shown, PAIR]
        return Cut(past, wanted, visits[is_shown & visits.user_id.isin(wanted.user_id)])
    wanted = later.loc[is_returning, PAIR].drop_duplicates()
    return Cut(past, without(wanted, past) if task == "returning" else wanted)
