"""What the log shows of its items, against which the guesses about a catalogue's columns are checked."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from distrib.data.blocks import Block
from distrib.data.catalog.catalog import CODE
from distrib.data.catalog.fields import LABEL, Field
from distrib.data.database import identifier
from distrib.data.logs.names import says
from distrib.data.logs.relation import NUMERIC, Relation

# What users did with an item by the day of the export, and so after any cut.
OUTCOMES = re.compile(
    r"\b(sales|sold|bought|purchases|orders|revenue|views|clicks|plays|likes|votes?|ratings?|reviews?|stars|score|rank"
    r"|popular(ity)?|best ?sellers?|trending|downloads|stock|inventory|(also|frequently) \w+|related|ctr|conversion)\b"
    r"|\b(view|click|play|like|order|purchase|sale|interaction) (count|total|rate)\b"
)
MEASURES = re.compile(r"price|cost|year|weight|size|length|width|height|page|duration|runtime|minutes|volume|\bage\b")
# The rank correlation with the log's counts from which whole numbers, and others, are taken to track them.
TRACKING_WHOLE, TRACKING_OTHER = 0.4, 0.6
# In standard errors, how far from chance it must be.
SIGNIFICANT = 3.5
MIN_VALUES, COMPARED_ITEMS = 5, 20_000


class ItemUsage(NamedTuple):
    counts: np.ndarray  # [2, items]: each item's training rows, and its held-out ones
    first_times: np.ndarray | None  # [items]
    log_columns: Sequence[str]

    @classmethod
    def of(cls, blocks: Iterable[Block], codes: np.ndarray, has_times: bool, columns: Sequence[str]) -> "ItemUsage":
        """`codes` has the final code of each of the blocks' items."""
        counts, firsts = np.zeros((2, codes.max() + 1), np.int64), np.full(codes.max() + 1, np.iinfo(np.int64).max)
        for rows in blocks:
            items = codes[rows["item"]]
            counts += np.bincount(items + len(firsts) * (rows["split"] > 0), minlength=counts.size).reshape(2, -1)
            if has_times:
                np.minimum.at(firsts, items, rows["time"])
        return cls(counts, firsts if has_times else None, columns)


def find_outcomes(entries: Relation, fields: list[Field], usage: ItemUsage | None) -> set[str]:
    """The columns that may sum up what users did, by their names or their numbers.

    A column of counts is cleared only by a log in which it could have shown: one whose items differ in popularity by
    more than chance.
    """
    named = {each.name for each in fields if says(OUTCOMES, each.name) and len(each.columns) == 1}
    if usage is None:
        return named
    tracking, doubtful = set(), set()
    for field in fields:
        if field.kind == "vector" or not NUMERIC.match(entries.kinds[field.name]) or says(LABEL, field.name):
            continue
        value, is_logged = f"{identifier(field.name)}::DOUBLE", f"{CODE} < {usage.counts.shape[1]}"
        rows = f"FROM entries WHERE {is_logged} AND isfinite({value}) ORDER BY hash({CODE}) LIMIT {COMPARED_ITEMS}"
        codes, values = (each.to_numpy() for each in entries.database.table(f"SELECT {CODE}, {value} {rows}").columns)
        if (distinct := len(np.unique(values))) < MIN_VALUES:
            continue
        is_whole = values.min() >= 0 and np.array_equal(values, values.round())
        is_year = is_whole and 1800 <= np.median(values) <= values.max() <= 2100
        could_count = is_whole and not (is_year or field.unit or says(MEASURES, field.name))
        least = max(TRACKING_WHOLE if could_count else TRACKING_OTHER, SIGNIFICANT / np.sqrt(len(values)))
        found = [_correlation(values, counts[codes]) for counts in (*usage.counts, usage.counts.sum(0))]
        # A sales rank falls as the counts rise.
        is_rank = could_count and distinct > 0.8 * len(values) and min(found) <= -least
        if is_rank or (max(found) >= least and not is_year):
            tracking.add(field.name)
        elif could_count and distinct > max(16, len(values) / 2):
            doubtful.add(field.name)
    return named | (tracking if tracking or usage.counts[0].var() > 2 * usage.counts[0].mean() else doubtful)


def _correlation(one: np.ndarray, other: np.ndarray) -> float:
    """Spearman's."""
    ranks = [np.sort(each).searchsorted(each) + np.sort(each).searchsorted(each, "right") for each in (one, other)]
    return float(np.corrcoef(ranks)[0, 1]) if np.ptp(other) else 0.0
