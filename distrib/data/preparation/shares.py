"""How much of a split one user may be. The rest of their rows are seen, and not learned from."""

import math
from dataclasses import dataclass

import numpy as np

from distrib.data.blocks import Block, order_by, run_starts, take
from distrib.data.preparation.pairs import pair_keys, runs
from distrib.data.preparation.spans import FEWEST_USERS

_BUSY_SHARE, _TIMES_BUSY = 0.01, 3
_LEAST_ROWS, _LEAST_REPEATS = 128, 16
_TIMES_NEXT, _LEAST_USER_FLOOD, _LEAST_PAIR_FLOOD = 2.5, 500, 100
_WINDOWS_IN_SPAN = 8


@dataclass
class Limits:
    rows: int  # liked rows of a user
    repeats: int  # liked rows of a pair
    user_flood: int  # past this many, none of a user's rows is learned from
    pair_flood: int


class Usage:
    """How busy each user is, gathered from the rows that could be liked, sorted by pair."""

    def __init__(self, repeats: bool) -> None:
        self._repeats, self._found = repeats, [np.empty((3, 0), np.int64)]

    def add(self, rows: Block) -> None:
        starts, lengths = runs(rows["user"], rows["item"])
        if len(users := run_starts(rows["user"][starts])):
            kept = np.add.reduceat(lengths, users) if self._repeats else np.diff(users, append=len(starts))
            self._found.append(np.stack([kept, np.maximum.reduceat(lengths, users), _breadth(lengths, users)]))

    def limits(self, earlier: Limits | None = None) -> Limits | None:
        """A split with few users takes the `earlier` limits. What was no flood then is none in a shorter split."""
        rows, repeats, breadths = np.concatenate(self._found, axis=1)
        if len(rows) < FEWEST_USERS:
            return earlier
        return Limits(
            max(_LEAST_ROWS, _power_of_two(_TIMES_BUSY * _busy(rows))),
            max(_LEAST_REPEATS, _power_of_two(_TIMES_BUSY * _busy(repeats))),
            max(earlier.user_flood if earlier else _LEAST_USER_FLOOD, _many_times_next(breadths)),
            max(earlier.pair_flood if earlier else _LEAST_PAIR_FLOOD, _many_times_next(repeats)),
        )


class Floods:
    """The users and pairs with many times the rows of the next busiest. One that is found stays one in later splits."""

    def __init__(self) -> None:
        self._users = self._pairs = np.empty(0, np.int64)

    def of(self, rows: Block, limits: Limits | None) -> np.ndarray:
        """Which of the rows, sorted by pair, are in one."""
        likes = take({"user": rows["user"], "item": rows["item"]}, rows["liked"])
        starts, lengths = runs(likes["user"], likes["item"])
        if limits and len(starts):
            users = run_starts(likes["user"][starts])
            flooding = starts[users[_breadth(lengths, users) > limits.user_flood]]
            self._users = np.append(self._users, likes["user"][flooding])
            self._pairs = np.append(self._pairs, pair_keys(take(likes, starts[lengths > limits.pair_flood])))
        if not len(self._users) + len(self._pairs):
            return np.zeros(len(rows["user"]), bool)
        return np.isin(rows["user"], self._users) | np.isin(pair_keys(rows), self._pairs)


def surplus(rows: Block, limits: Limits) -> np.ndarray:
    """The places of the oldest liked rows past a pair's limit and then a user's, in rows sorted by pair and time."""
    liked = np.flatnonzero(rows["liked"])
    over = _all_but_last(limits.repeats, rows["user"][liked], rows["item"][liked])
    of_pairs, liked = liked[over], liked[~over]
    lengths = runs(rows["user"][liked])[1]
    busy = liked[np.repeat(lengths > limits.rows, lengths)]
    # Without times the choice must not favour low codes.
    later = rows["time"][busy] if "time" in rows else rows["item"][busy].astype(np.int64) * 0x9E3779B1 & 0xFFFFFFFF
    busy = busy[order_by(rows["user"][busy], later)]
    return np.append(of_pairs, busy[_all_but_last(limits.rows, rows["user"][busy])])


def counting_window(span: list[int] | None) -> int:
    """Nanoseconds in which a pair counts once towards its item's popularity. Without times, 0: it counts once."""
    return _power_of_two(max(span[1] - span[0], 1) / _WINDOWS_IN_SPAN) if span else 0


def counted(rows: Block, window: int, times: np.ndarray | None) -> np.ndarray:
    """Marks a pair's heaviest liked row in each window of a split, the latest among equals."""
    liked = np.flatnonzero(rows["liked"])
    windows = [] if times is None or not window else [times[liked] // window]
    starts, lengths = runs(*(rows[name][liked] for name in ("split", "user", "item")), *windows)
    chosen = starts + lengths - 1
    if "weight" in rows and len(liked):
        weights = rows["weight"][liked]
        is_largest = weights == np.repeat(np.maximum.reduceat(weights, starts), lengths)
        chosen = np.maximum.reduceat(np.arange(len(liked)) * is_largest, starts)
    marks = np.zeros(len(rows["liked"]), bool)
    marks[liked[chosen]] = True
    return marks


def first_likes(rows: Block) -> np.ndarray:
    """Of rows in the order of their splits, marks each pair's first liked one."""
    liked, marks = np.flatnonzero(rows["liked"]), np.zeros(len(rows["liked"]), bool)
    liked = liked[order_by(rows["user"][liked], rows["item"][liked])]
    marks[liked[run_starts(rows["user"][liked], rows["item"][liked])]] = True
    return marks


def _breadth(pair_lengths: np.ndarray, user_starts: np.ndarray) -> np.ndarray:
    """Each user's rows, with few for any one item, so that a flood on one pair does not take the user with it."""
    return np.add.reduceat(pair_lengths.clip(max=_LEAST_REPEATS), user_starts)


def _many_times_next(values: np.ndarray) -> int:
    return int(_TIMES_NEXT * np.partition(values, -2)[-2])


def _busy(values: np.ndarray) -> float:
    """What the busiest hundredth of the users reach, and at least two of them."""
    place = -max(2, int(len(values) * _BUSY_SHARE))
    return float(np.partition(values, place)[place])


def _power_of_two(value: float) -> int:
    """Rounding up so coarsely means that one user more seldom moves a limit."""
    return 1 << max(0, math.ceil(math.log2(value)))


def _all_but_last(count: int, *keys: np.ndarray) -> np.ndarray:
    starts, lengths = runs(*keys)
    if lengths.max(initial=0) <= count:
        return np.zeros(len(keys[0]), bool)
    return np.arange(len(keys[0])) < np.repeat(starts + lengths - count, lengths)
