"""Decides which rows are liked, and within which times. No split's rows bear on what is decided for an earlier one."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from distrib.data.blocks import Block, Piles, joined, size, take
from distrib.data.dataset import SIDES, Side, is_walked
from distrib.data.preparation import pairs, returns, shares
from distrib.data.preparation.coding import ABSENT, note_firsts
from distrib.data.preparation.shares import Floods, Limits, Usage
from distrib.data.preparation.spans import FEWEST_USERS, Span, UserTimes, joined_spans
from distrib.data.preparation.weighing import Weights

# An update's splits: its rows that follow the model's end, and any that are older.
NEW, LATE = "new", "late"


@dataclass(kw_only=True)
class Contents:
    """What a dataset's rows hold. An update starts from its parent's."""

    rule: str
    splits: list[str]
    has_times: bool
    has_ratings: bool
    has_weights: bool
    repeats: bool
    seed: int
    is_bounded: bool  # one row or user is kept from deciding anything; not on the papers' splits
    has_amounts: bool = False  # its weights come from a column
    weighs_hits: bool = False  # or from `weights=`, with `hits=` to say which events matter
    min_rating: float | None = None
    top_rating: float | None = None
    weights: dict[str, float] | None = None
    limits: Limits | None = None  # the first split's
    window: int | None = None
    time_spans: dict[str, Span] = field(default_factory=dict)
    set_aside: Counter[str] = field(default_factory=Counter)

    @property
    def span(self) -> Span | None:
        return joined_spans(list(self.time_spans.values()))

    @property
    def columns(self) -> list[str]:
        counted = self.repeats or is_walked(self.rule, self.splits)
        optional = {"counted": counted, "time": self.has_times, "rating": self.has_ratings, "weight": self.has_weights}
        return [*SIDES, "split", "liked", "hit", "seen", *filter(optional.get, optional)]


def sort_and_mark_strays(piles: Piles, contents: Contents) -> Limits | None:
    """Sorts each pile by pair, and adds the column `aside` for stray times. Returns the whole log's limits."""
    times, usage = UserTimes(), Usage(contents.repeats)

    def sort(rows: Block) -> Block:
        rows = pairs.sorted_by_pair(rows)
        if contents.is_bounded:
            usage.add(_pairs_of(rows, rows["liked"]))
        if contents.is_bounded and contents.has_times:
            times.add(rows)
        return rows | {"aside": np.zeros(size(rows), bool)}

    piles.update(sort)
    plausible, whole = times.plausible(contents.span), times.whole()

    def mark(rows: Block) -> Block:
        assert plausible
        aside = (rows["time"] < plausible[0]) | (rows["time"] > plausible[1])
        contents.set_aside["stray_time"] += int(aside.sum())
        return rows | {"aside": aside, "liked": rows["liked"] & ~aside}

    if plausible and whole and joined_spans([plausible, whole]) != plausible:
        piles.update(mark)
    return usage.limits()


def ordinary_rows(piles: Piles, limits: Limits | None) -> Iterator[Block]:
    """Those that decide where a log is cut: all but stray times and floods."""
    for rows in piles:
        yield take(rows, ~(rows["aside"] | Floods().of(rows, limits)))


class Settling:
    """Judges the rows of the splits at `places`, which follow those that `contents` already has."""

    def __init__(self, contents: Contents, places: range, sizes: dict[Side, int], known_users: int = 0) -> None:
        self._contents, self._places, self._known_users = contents, places, known_users
        self.firsts = {side: np.full(sizes[side], ABSENT, np.int8) for side in SIDES}
        self.rows, self.liked_rows = np.zeros((2, places.stop), np.int64)
        self.duplicates = 0
        self._limits: dict[int, Limits | None] = dict.fromkeys(places)
        self._times = {place: UserTimes() for place in places}
        self._weights = Weights()

    def run(self, piles: Piles, returned: Block | None = None) -> None:
        """`returned` has the earlier splits' rows of the pairs that have a return."""
        contents = self._contents
        if contents.has_weights:
            piles.update(lambda rows: returns.undo(rows, contents.repeats, returned))
        if contents.is_bounded:
            self._find_limits(piles)
        piles.update(self._judge)
        if contents.has_weights and not contents.weights:
            contents.weights = self._weights.settled(contents.has_amounts, contents.weighs_hits)
        late = contents.splits.index(LATE) if LATE in contents.splits else -1
        for place, times in self._times.items():
            self._known_users += len(times)
            is_held = contents.is_bounded and self._known_users >= FEWEST_USERS
            # A backfill's users show the pace at which the night's own should come.
            if span := times.span(contents.span, self._times.get(late)) if is_held else times.whole():
                contents.time_spans[contents.splits[place]] = span
        if contents.window is None:
            contents.window = shares.counting_window(contents.time_spans.get("train"))

    def _find_limits(self, piles: Piles) -> None:
        usages = {place: Usage(self._contents.repeats) for place in self._places}
        for rows in piles:
            for place, usage in usages.items():
                usage.add(_pairs_of(rows, rows["liked"] & (rows["split"] == place)))
        for place, usage in usages.items():
            self._limits[place] = usage.limits(self._contents.limits)
            self._contents.limits = self._contents.limits or self._limits[place]

    def _judge(self, rows: Block) -> Block:
        floods = Floods()
        parts = [take(rows, rows["split"] == place) for place in self._places]
        judged = [self._judge_split(part, floods) for part in parts if size(part)]
        return joined(judged)

    def _judge_split(self, rows: Block, floods: Floods) -> Block:
        contents, place = self._contents, int(rows["split"][0])
        limits, before = self._limits[place], size(rows)
        flooding = floods.of(rows, limits) if contents.is_bounded else np.zeros(before, bool)
        contents.set_aside["flood"] += int((flooding & ~rows["aside"]).sum())
        rows["aside"] = rows["aside"] | flooding
        dislikes = pairs.is_dislike(rows, contents.min_rating) & ~rows["aside"]
        rows["liked"] = rows["liked"] & ~(dislikes | flooding)
        rows["hit"] = rows["hit"] & rows["liked"]
        if not contents.repeats:
            rows = pairs.merge_pairs(rows, dislikes)
        if limits:
            rows["liked"][surplus := shares.surplus(rows, limits)] = False
            contents.set_aside["surplus"] += len(surplus)
        aside = rows.pop("aside")
        if contents.has_times:
            self._times[place].add(take({"user": rows["user"], "time": rows["time"]}, ~aside))
        if contents.has_weights and place == 0:
            self._weights.add(take({"user": rows["user"], "weight": rows["weight"]}, rows["liked"]))
        note_firsts(self.firsts, rows)
        self.duplicates += before - size(rows)
        self.rows[place] += size(rows)
        self.liked_rows[place] += rows["liked"].sum()
        return rows


def manifest_entries(contents: Contents) -> dict[str, Any]:
    as_they_are = "has_times", "has_ratings", "top_rating", "min_rating", "repeats", "weights", "window", "time_spans"
    return {name: getattr(contents, name) for name in as_they_are} | {
        "split": contents.rule,
        "limits": contents.limits and vars(contents.limits),
        "set_aside": dict(+contents.set_aside),
    }


def _pairs_of(rows: Block, kept: np.ndarray) -> Block:
    return take({side: rows[side] for side in SIDES}, kept)
