"""Whether a night's rows are like the recent nights', from a few of their statistics. No model is needed.

Rows are `user`, `item` and `time`, in time order. `past` is the latest of those that the run has.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from distrib.data.blocks import Block, joined, size, take
from distrib.data.dataset import NANOSECONDS
from distrib.data.preparation.pairs import pair_keys, runs

DAY = 86_400 * NANOSECONDS
# Fewer rows than this spoil nothing. Under the second number, one launch or one mailing can be the whole night.
FEWEST_ROWS, _FEWEST_FOR_IDS = 10, 100
SIZES_KEPT = 28
_STRETCHES, _FEWEST_STRETCHES, _SHORTEST_STRETCH = 12, 3, 300
# A share is off if, with so many standard errors added, it is under this part of the recent stretches' lowest.
_ERRORS, _PART_OF_SHARE, _LEAST_FOR_NEWS = 2, 0.7, 0.25
# The popular items and the best sellers make up these parts of the rows of a few nights before.
_HEADS, _NIGHTS_BEFORE, _FEWEST_BEFORE = {"popular": 0.5, "best_sellers": 0.15}, 4, 10_000
# A film on its first day has been seen to take 45% of a night. No real change leaves a single item.
_MOST_OF_A_HIT, _MOST_OF_A_LASTING_HIT = 0.55, 0.9
_OF_ITEMS = {
    "other_items": "are of one item",
    "known_items": "are of known items",
    "popular": "are of the items that were popular",
    "best_sellers": "are of the best sellers",
}
_OF_USERS = {"known_users": "are of known users", "repeats": "repeat an item that their user had"}
# A night is partial if it has under the first part of a quiet night's rows or users, or under the second of both a
# quiet night's length and a usual one's rows.
_PART_OF_QUIET, _PART_WHEN_CUT = 0.45, 0.65
# One night in this many is a quiet one. Where nights usually have fewer users than this, their sizes are chance.
_QUIET, _FEWEST_USUAL_USERS = 14, 30
_LONGEST_PAUSE, _HOUR, _GAPS_TO_THE_HOUR = 180 * DAY, DAY // 24, 8


class Fault(NamedTuple):
    kind: str  # items, users, size or time
    words: str
    follows_on: bool = True  # it could be the change for which the last nights were held


class Size(NamedTuple):
    rows: int
    users: int
    length: int  # nanoseconds, without the first and last few rows

    @classmethod
    def of(cls, rows: Block, stride: int = 1) -> "Size":
        """The rows are those of one user in `stride`."""
        count = size(rows)
        length = int(rows["time"][-1 - count // 50]) - int(rows["time"][count // 50])
        return cls(count * stride, len(np.unique(rows["user"])) * stride, length)


def far_ahead(night: Block, span: list[int]) -> Fault | None:
    """Once learnt, such a night would make every real one look old."""
    gap = int(night["time"][size(night) // 2]) - span[1]
    if gap <= max(_LONGEST_PAUSE, (span[1] - span[0]) // 2, Size.of(night).length):
        return None
    return Fault("time", f"its rows are dated {gap / DAY:,.0f} days after the run's last")


def odd_ids(night: Block, past: Block, held: Block | None, has_times: bool) -> Fault | None:
    """Sets each share beside those of recent stretches of the log that are as long, and as far from the rows before."""
    if size(night) < _FEWEST_FOR_IDS or size(past) < _SHORTEST_STRETCH:
        return None
    rows = _PastAndNight(past, night)
    stretches = [rows.shares(*places) for places in _stretches(night, past)]
    # Without times, nothing shows how many new users a night brings.
    for name, words in (_OF_ITEMS | _OF_USERS if has_times else _OF_ITEMS).items():
        if len(stretches) < _FEWEST_STRETCHES or not _is_low(name, rows.tonight[name], stretches):
            continue
        share, usual = rows.tonight[name].mean(), np.median([stretch[name].mean() for stretch in stretches])
        follows_on = True
        if name == "other_items":
            share, usual = 1 - share, 1 - usual
            follows_on = share < _MOST_OF_A_LASTING_HIT
        elif name in _OF_ITEMS and held and size(held):
            follows_on = _PastAndNight(held, night).tonight["popular"].mean() > 2 * rows.tonight["popular"].mean()
        kind = "items" if name in _OF_ITEMS else "users"
        return Fault(kind, f"{share:.0%} of its rows {words}, against {usual:.0%} on recent nights", follows_on)
    return None


def too_few(night: Block, past: Block, earlier: Sequence[Size], stride: int = 1) -> Fault | None:
    """Whether the night is only a part of one. `earlier` are the sizes of the updates that were learnt before it."""
    sizes = np.array([*earlier, *(Size.of(rows, stride) for rows in _periods(past, night, earlier))], float)
    if len(sizes) < _FEWEST_STRETCHES or (usual := np.median(sizes, axis=0))[1] < _FEWEST_USUAL_USERS:
        return None
    own, quiet = Size.of(night, stride), np.min([np.sort(sizes, axis=0)[len(sizes) // _QUIET], *earlier[-1:]], axis=0)
    is_thin = min(own.rows / quiet[0], own.users / quiet[1]) < _PART_OF_QUIET
    if not is_thin and not (own.rows < _PART_WHEN_CUT * usual[0] and own.length < _PART_WHEN_CUT * quiet[2]):
        return None
    tonight, recent = (
        f"{rows:,.0f} rows of {users:,.0f} users" + f" in {24 * length / DAY:.1f} hours" * bool(usual[2])
        for rows, users, length in (own, usual)
    )
    return Fault("size", f"it has {tonight}, against {recent} on recent nights")


def _is_low(name: str, own: np.ndarray, stretches: list[Block]) -> bool:
    means = np.array([stretch[name].mean() for stretch in stretches])
    if not (usual := np.median(means)):
        return False
    # The more the stretches differ, the further a night may fall below them.
    limit = _PART_OF_SHARE * means.min() ** 2 / usual
    if name in _HEADS:
        # Where the head loses its share quickly, as in news, one story can replace it overnight.
        limit *= np.clip((usual / _HEADS[name]) ** 3, _LEAST_FOR_NEWS, 1)
    if name == "other_items":
        limit = min(limit, 1 - _MOST_OF_A_HIT)
    variance = np.mean([stretch[name].var() for stretch in stretches]) * limit / usual
    return bool(own.mean() + _ERRORS * np.sqrt(variance / len(own)) < limit)


class _PastAndNight:
    """The past's rows and then the night's."""

    def __init__(self, past: Block, night: Block) -> None:
        rows = joined([past, night])
        self._before = max(_NIGHTS_BEFORE * size(night), _FEWEST_BEFORE)
        # An id stands for the place of its first row.
        self._users, self._items, self._pairs = map(_first_places, (rows["user"], rows["item"], pair_keys(rows)))
        self.tonight = self.shares(size(past), size(past), size(rows))

    def shares(self, cut: int, start: int, stop: int) -> Block:
        """Each user's shares of their rows in [start, stop), by what the rows before `cut` show."""
        users, items = self._users[start:stop], self._items[start:stop]
        _, owners, lengths = np.unique(users, return_inverse=True, return_counts=True)
        weights = 1 / lengths[owners]
        counts = np.bincount(self._items[max(cut - self._before, 0) : cut], minlength=stop)
        falling = -np.sort(-counts[counts > 0])
        least = falling[falling.cumsum().searchsorted(falling.sum() * np.array([*_HEADS.values()]))]
        marks = {
            "other_items": items != np.bincount(items, weights).argmax(),
            "known_items": items < cut,
            "known_users": users < cut,
            **{name: counts[items] >= count for name, count in zip(_HEADS, least, strict=True)},
            "repeats": self._pairs[start:stop] < cut,
        }
        return {name: np.bincount(owners, weights * marked) for name, marked in marks.items()}


def _first_places(keys: np.ndarray) -> np.ndarray:
    order = keys.argsort()
    starts, lengths = runs(keys[order])
    places = np.empty(len(keys), np.int64)
    places[order] = np.minimum.reduceat(order, starts).repeat(lengths)
    return places


def _stretches(night: Block, past: Block) -> Iterator[tuple[int, int, int]]:
    """The cut, start and stop of each. They reach back a week at least, to take in its busy and its slack hours."""
    times, count, length = past["time"], size(past), max(size(night), _SHORTEST_STRETCH)
    gap, duration = max(night["time"][0] - times[-1], 0), Size.of(night).length
    reach = min(max(count - times.searchsorted(times[-1] - 7 * DAY), length * _STRETCHES), count // 2)
    for stop in np.linspace(count, count - reach, _STRETCHES).astype(int):
        start = min(stop - length, times.searchsorted(times[stop - 1] - duration, "right"))
        if start > 0 and (cut := min(start, times.searchsorted(times[start] - gap, "right"))) >= count // 4:
            yield cut, start, stop


def _periods(past: Block, night: Block, earlier: Sequence[Size]) -> list[Block]:
    """The log's latest days or, where updates come more often, the night's hours on those days."""
    if not size(past):
        return []
    times, back = past["time"], DAY * np.arange(1, SIZES_KEPT + 1)
    first, last = night["time"][[0, -1]]
    usual = int(np.median([each.length for each in earlier])) if earlier else 0
    starts, length = first - back, max(last - first, usual)
    # A first night that begins a day is meant to be one, unless it ends on the hour as frequent updates do.
    is_on_the_hour = -last % _HOUR < _GAPS_TO_THE_HOUR * (last - first) / size(night)
    is_day = not earlier and first // DAY > times[-1] // DAY and not is_on_the_hour
    if is_day or max(last - times[-1], usual) >= DAY // 2:
        starts, length = (times[-1] - back) // DAY * DAY, DAY
    bounds = times.searchsorted(starts[starts >= times[0], None] + [0, length])
    return [take(past, slice(start, stop)) for start, stop in bounds if start < stop]
