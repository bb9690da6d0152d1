"""Whether a night's rows are like the recent nights', from a few of their statistics. No model is needed.

Rows are `user`, `item` and `time`, in time order. `past` is the latest of those that the run has.
"""

from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from typing import NamedTuple

import numpy as np

from distrib.data.blocks import Block, joined, size, take
from distrib.data.dataset import NANOSECONDS
from distrib.data.preparation.pairs import pair_keys, runs

DAY = 86_400 * NANOSECONDS
# Fewer rows than this spoil nothing. Under the second number, one launch or one mailing can be the whole night.
FEWEST_ROWS, FEWEST_FOR_IDS = 10, 100
SIZES_KEPT, SWAPPED = 28, "swapped"
# A change that is still there on this many nights in a row is taken to be real.
NIGHTS_TO_LAST, _MOST_DAYS = 3, 31
_STRETCHES, _FEWEST_STRETCHES, _SHORTEST_STRETCH = 12, 3, 300
# A share is off if, with so many standard errors added, it is under this part of the recent stretches' lowest.
_ERRORS, _PART_OF_SHARE, _LEAST_FOR_NEWS = 2, 0.7, 0.25
# The popular items and the best sellers make up these parts of the rows of a few nights before.
_HEADS, _NIGHTS_BEFORE, _FEWEST_BEFORE = {"popular": 0.5, "best_sellers": 0.15}, 4, 10_000
# A film on its first day has been seen to take 45% of a night. No real change leaves a single item.
_MOST_OF_A_HIT, _MOST_OF_A_LASTING_HIT = 0.55, 0.9
_OF_ITEMS = {
    "other_items": "{:.0%} of its rows are of one item",
    "known_items": "{:.0%} of its rows are of known items",
    "popular": "{:.0%} of its rows are of the items that were popular",
    "best_sellers": "{:.0%} of its rows are of the best sellers",
    "unpopular": "{:.0%} of its rows are of items that were not popular",
    "rank": "its average item was more popular than {:.0%} of the items",
    "own_rank": "its average row's item was more popular than {:.0%} of its other items",
}
_OF_USERS = {
    "known_users": "{:.0%} of its rows are of known users",
    "repeats": "{:.0%} of its rows repeat an item that their user had",
}
# What wrong ids leave of a share, and the part of the usual lead over that under which the share has collapsed.
# `own_rank` tells ids that were exchanged among the night's own. A story that breaks can take nearly half of its lead.
# `unpopular` tells numbers that were cut short, where the first ones are the popular items. A sale leaves it 0.3.
_BY_CHANCE = {"rank": (0.5, 0.6), "own_rank": (0.5, 0.4), "repeats": (0.0, 0.4), "unpopular": (0.0, 0.2)}
_LEAST_LEAD = 0.05
# A night is partial if it has under this part of a quiet night's rows or users.
_PART_OF_QUIET = 0.45
# Or if it is silent in hours that hold these parts of nearly every recent night, and of a usual one. One row in
# `_STRAGGLERS` may fall in a silence. Only the longest few silences are looked at.
_SILENT_OF_ALL, _SILENT_OF_USUAL, _STRAGGLERS, _SILENCES = 0.2, 1 / 3, 50, 32
# One night in this many is a quiet one. Where nights usually have fewer users than this, their sizes are chance.
_QUIET, _FEWEST_USUAL_USERS = 14, 30
# Once updates have a rhythm, a pause is counted in them. A shop may shut for two weeks at Christmas.
_LONGEST_PAUSE, _MOST_NIGHTS_MISSED = 180 * DAY, 21
_HOUR = DAY // 24
_LONGEST_FREQUENT, _GAPS_TO_THE_HOUR = 4 * _HOUR, 8


class Fault(NamedTuple):
    kind: str  # items, users, swapped, size or time
    words: str
    follows_on: bool = True  # it could be the change for which the last nights were held
    days: tuple[int, ...] = ()  # since 1970, where it is in only some of the rows


class Size(NamedTuple):
    rows: int
    users: int
    advance: int  # nanoseconds from the end of the night before to its own

    @classmethod
    def of(cls, rows: Block, stride: int, since: int = 0) -> "Size":
        """The rows are those of one user in `stride`."""
        return cls(size(rows) * stride, len(np.unique(rows["user"])) * stride, int(rows["time"][-1]) - since)


def far_ahead(night: Block, span: list[int], earlier: Sequence[Size]) -> Fault | None:
    """Once learnt, such a night would make every real one look old."""
    gap = int(night["time"][size(night) // 2]) - span[1]
    pause = max(_LONGEST_PAUSE, (span[1] - span[0]) // 2)
    if len(earlier) >= _FEWEST_STRETCHES:
        pause = min(pause, _MOST_NIGHTS_MISSED * max(DAY, int(np.median([each.advance for each in earlier]))))
    if gap <= max(pause, _length(night)):
        return None
    return Fault("time", f"its rows are dated {gap / DAY:,.0f} days after the run's last")


def odd_ids(night: Block, past: Block, held: Block, has_times: bool) -> Fault | None:
    """Sets each share beside those of recent stretches of the log that are as long, and as far from the rows before."""
    if size(night) < FEWEST_FOR_IDS or size(past) < _SHORTEST_STRETCH:
        return None
    rows = _PastAndNight(past, night)
    if len(stretches := [rows.shares(*places) for places in _stretches(night, past)]) < _FEWEST_STRETCHES:
        return None
    # Without times, nothing shows how many new users a night brings.
    for name, words in (_OF_ITEMS | _OF_USERS if has_times else _OF_ITEMS).items():
        own, others = rows.tonight[name], [stretch[name] for stretch in stretches]
        if not (_has_collapsed(name, own, others) or _is_low(name, own, others)):
            continue
        share, usual = own.mean(), np.median([each.mean() for each in others])
        follows_on = True
        if name == "other_items":
            share, usual = 1 - share, 1 - usual
            follows_on = share < _MOST_OF_A_LASTING_HIT
        elif name in _OF_ITEMS and size(held):
            latest = take(past, slice(-size(held), None))
            by_held, by_past = (_PastAndNight(each, night).tonight["popular"].mean() for each in (held, latest))
            follows_on = by_held > 2 * by_past
        words = f"{words.format(share)}, against {usual:.0%} on recent nights"
        return Fault("items" if name in _OF_ITEMS else "users", words, follows_on)
    return None


def odd_days(late: Block, night: Block, past: Block) -> Fault | None:
    """Judges apart the days that the run missed, and each of a night's if it has several."""
    rows = joined([late, take(night, slice(None if size(night) and _length(night) > 1.5 * DAY else 0))])
    days, faults = rows["time"] // DAY, dict[int, Fault]()
    for day in np.unique(days)[-_MOST_DAYS:].tolist():
        own, (start, stop) = take(rows, days == day), past["time"].searchsorted([day * DAY, (day + 1) * DAY])
        before = take(past, slice(max(start - max(_STRETCHES * size(own), _FEWEST_BEFORE * 10), 0), start))
        # Stragglers of a day that the run has are no sample of it.
        is_judged = size(own) > stop - start
        if is_judged and (fault := odd_ids(own, before, take(own, slice(0)), has_times=True)):
            faults[day] = fault
        else:
            past = joined([take(past, slice(stop)), own, take(past, slice(stop, None))])
            past = take(past, past["time"].argsort(kind="stable"))
    # A change that is still there on the last days is a real one.
    if not faults or sum(day in faults for day in np.unique(days)[-NIGHTS_TO_LAST:].tolist()) == NIGHTS_TO_LAST:
        return None
    day, first = next(iter(faults.items()))
    others = f" and {len(faults) - 1} more days" * (len(faults) > 1)
    words = f"on {np.datetime64(day, 'D')}{others}, {first.words}"
    return Fault(first.kind, words, follows_on=False, days=tuple(faults))


def incomplete(night: Block, since: int, past: Block, earlier: Sequence[Size], stride: int) -> Fault | None:
    """Whether the night is only a part of one. `earlier` are the sizes of the updates that were learnt before it."""
    own, length = Size.of(night, stride), _usual_length(night["time"], since, earlier)
    periods, step = _periods(past, int(night["time"][0]), length)
    sizes = np.array([*earlier, *(Size.of(rows, stride) for rows in periods if step == DAY)], float)
    if len(sizes) < _FEWEST_STRETCHES or (usual := np.median(sizes, axis=0))[1] < _FEWEST_USUAL_USERS:
        return None
    quiet = np.minimum(_quiet(sizes), earlier[-1] if earlier else np.inf)
    if min(own.rows / quiet[0], own.users / quiet[1]) < _PART_OF_QUIET:
        words = "it has {:,.0f} rows of {:,.0f} users, against {:,.0f} of {:,.0f} on recent nights"
        return Fault("size", words.format(*own[:2], *usual[:2]))
    return _silence(night, periods, step, length)


def _silence(night: Block, periods: list[Block], step: int, length: int) -> Fault | None:
    """Lays the nights on one clock, which begins with tonight's first row. A basket's rows count as one moment."""
    first = night["time"][0]
    own, *others = (np.unique((rows["time"] - first) % step) for rows in (night, *periods))
    others = [moments for moments in others if len(moments) >= FEWEST_ROWS]
    # A night that is stamped with the time of its loading has no hours to miss.
    if len(own) == 1 or len(others) < _FEWEST_STRETCHES or night["time"][-1] - first >= length:
        return None
    marks, apart = np.append(own, length), len(own) // _STRAGGLERS + 1
    longest = (marks[apart:] - marks[:-apart]).argsort()[-_SILENCES * apart :]
    starts, stops = marks[longest], marks[longest + apart]
    shares = np.array([(each.searchsorted(stops) - each.searchsorted(starts, "right")) / len(each) for each in others])
    usual = np.median(shares, axis=0) * (_quiet(shares) >= _SILENT_OF_ALL)
    if usual[worst := usual.argmax()] < _SILENT_OF_USUAL:
        return None
    start, stop = (f"{datetime.fromtimestamp((first + at[worst]) / NANOSECONDS, UTC):%H:%M}" for at in (starts, stops))
    words = f"it is all but silent from {start} to {stop} UTC, hours that held {usual[worst]:.0%} of recent nights"
    return Fault("size", words)


def _quiet(by_night: np.ndarray) -> np.ndarray:
    return np.sort(by_night, axis=0)[len(by_night) // _QUIET]


def _length(rows: Block) -> int:
    """Nanoseconds, without the first and last few rows."""
    few = size(rows) // _STRAGGLERS
    return int(rows["time"][-1 - few]) - int(rows["time"][few])


def _has_collapsed(name: str, own: np.ndarray, stretches: list[np.ndarray]) -> bool:
    """It takes fewer users to see than `_is_low`, and a rank needs no item to stand out."""
    if name not in _BY_CHANCE or not all(map(len, [own, *stretches])):
        return False
    chance, part = _BY_CHANCE[name]
    lead, leads = own.mean() - chance, np.array([each.mean() for each in stretches]) - chance
    error = np.sqrt(np.mean([each.var() for each in stretches]) / len(own))
    return bool(lead < part * np.median(leads) and max(lead + _ERRORS * error, _LEAST_LEAD) < leads.min())


def _is_low(name: str, own: np.ndarray, stretches: list[np.ndarray]) -> bool:
    if name in ("rank", "own_rank", "unpopular"):
        return False
    means = np.array([each.mean() for each in stretches])
    if not (usual := np.median(means)):
        return False
    # The more the stretches differ, the further a night may fall below them.
    limit = _PART_OF_SHARE * means.min() ** 2 / usual
    if name in _HEADS:
        # Where the head loses its share quickly, as in news, one story can replace it overnight.
        limit *= np.clip((usual / _HEADS[name]) ** 3, _LEAST_FOR_NEWS, 1)
    if name == "other_items":
        limit = min(limit, 1 - _MOST_OF_A_HIT)
    variance = np.mean([each.var() for each in stretches]) * limit / usual
    return bool(own.mean() + _ERRORS * np.sqrt(variance / len(own)) < limit)


class _PastAndNight:
    """The past's rows and then the night's."""

    def __init__(self, past: Block, night: Block) -> None:
        rows = joined([past, night])
        self._before = max(_NIGHTS_BEFORE * size(night), _FEWEST_BEFORE)
        # An id stands for the place of its first row.
        self._users, self._items, self._pairs = map(_first_places, (rows["user"], rows["item"], pair_keys(rows)))
        self._known = np.flatnonzero(self._items == np.arange(size(rows)))
        self.tonight = self.shares(size(past), size(past), size(rows))

    def shares(self, cut: int, start: int, stop: int) -> Block:
        """Each user's shares of their rows in [start, stop), by what the rows before `cut` show."""
        users, items = self._users[start:stop], self._items[start:stop]
        counts = np.bincount(self._items[max(cut - self._before, 0) : cut], minlength=stop)
        falling = -np.sort(-counts[self._known[self._known < cut]])
        least = falling[falling.cumsum().searchsorted(falling.sum() * np.array([*_HEADS.values()]))]
        is_known, (owners, weights) = items < cut, _by_user(users)
        marks = {
            "other_items": items != np.bincount(items, weights).argmax(),
            "known_items": is_known,
            "known_users": users < cut,
            **{name: counts[items] >= count for name, count in zip(_HEADS, least, strict=True)},
            "unpopular": counts[items] < least[0],
            "repeats": self._pairs[start:stop] < cut,
        }
        shares = {name: np.bincount(owners, weights * marked) for name, marked in marks.items()}
        # A new item may be a hit or a wrong id, so it has no rank.
        items, (owners, weights) = items[is_known], _by_user(users[is_known])
        for name, among in (("rank", falling), ("own_rank", counts[np.unique(items)])):
            ties = np.bincount(among)
            shares[name] = np.bincount(owners, weights * (ties.cumsum() - ties / 2)[counts[items]] / len(among))
        return shares


def _by_user(users: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each row's user, from 0, and its part of that user's rows."""
    _, owners, lengths = np.unique(users, return_inverse=True, return_counts=True)
    return owners, 1 / lengths[owners]


def _first_places(keys: np.ndarray) -> np.ndarray:
    order = keys.argsort()
    starts, lengths = runs(keys[order])
    places = np.empty(len(keys), np.int64)
    places[order] = np.minimum.reduceat(order, starts).repeat(lengths)
    return places


def _stretches(night: Block, past: Block) -> Iterator[tuple[int, int, int]]:
    """The cut, start and stop of each. They reach back a week at least, to take in its busy and its slack hours."""
    times, count, length = past["time"], size(past), max(size(night), _SHORTEST_STRETCH)
    gap, duration = max(night["time"][0] - times[-1], 0), _length(night)
    reach = min(max(count - times.searchsorted(times[-1] - 7 * DAY), length * _STRETCHES), count // 2)
    for stop in np.linspace(count, count - reach, _STRETCHES).astype(int):
        start = min(stop - length, times.searchsorted(times[stop - 1] - duration, "right"))
        if start > 0 and (cut := min(start, times.searchsorted(times[start] - gap, "right"))) >= count // 4:
            yield cut, start, stop


def _usual_length(times: np.ndarray, since: int, earlier: Sequence[Size]) -> int:
    """How long tonight is meant to be: a day, unless updates come more often."""
    first, last = int(times[0]), int(times[-1])
    if earlier:
        length = min(int(np.median([each.advance for each in earlier])), earlier[-1].advance)
    else:
        # A first night that begins a day is meant to be one, unless it soon ends on the hour, as frequent updates do.
        is_on_the_hour = -last % _HOUR < _GAPS_TO_THE_HOUR * (last - first) / len(np.unique(times))
        is_frequent = is_on_the_hour and last - first < _LONGEST_FREQUENT
        length = DAY if first // DAY > since // DAY and not is_frequent else last - since
    return DAY if length > DAY * 3 // 4 else max(length, 1)


def _periods(past: Block, first: int, length: int) -> tuple[list[Block], int]:
    """The log's latest days, or tonight's hours on those days, and how far apart they are.

    Where `past` is of only a few days, they are the latest stretches of that length.
    """
    times = past["time"] if size(past) else np.array([first])
    step = DAY if times[-1] - times[0] > _FEWEST_STRETCHES * DAY else length
    starts = (times[-1] // DAY * DAY if length == DAY else first) - step * np.arange(1, SIZES_KEPT + 1)
    starts = np.append(starts, times[-1] + 1 - DAY) if length == DAY else starts
    bounds = past["time"].searchsorted(starts[starts >= times[0], None] + [0, length])
    return [take(past, slice(start, stop)) for start, stop in bounds if start < stop], step
