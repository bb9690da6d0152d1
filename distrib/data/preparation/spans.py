"""When a log begins and ends, as no single user or broken clock can move it."""

import numpy as np

from distrib.data.blocks import Block, run_starts
from distrib.data.dataset import NANOSECONDS

# Among fewer users than this, nobody stands out.
FEWEST_USERS = 20
_MOST_WITNESSES = 10
# The last users may come this many times as slowly as those before them.
_SLACK = 4
_OUTER_SHARE = 0.02
# Up to this share of the users are ahead of the clock if they come at under this part of the others' pace.
_MOST_AHEAD, _THIN = 0.15, 0.15
_YEAR = 365 * 86_400 * NANOSECONDS

Span = list[int]


class UserTimes:
    """Each user's first and last time, gathered from rows that are sorted by user."""

    def __init__(self) -> None:
        self._firsts, self._lasts = [np.empty(0, np.int64)], [np.empty(0, np.int64)]

    def add(self, rows: Block) -> None:
        if len(starts := run_starts(rows["user"])):
            self._firsts.append(np.minimum.reduceat(rows["time"], starts))
            self._lasts.append(np.maximum.reduceat(rows["time"], starts))

    def __len__(self) -> int:
        return sum(map(len, self._firsts))

    def whole(self) -> Span | None:
        return [int(np.concatenate(self._firsts).min()), int(np.concatenate(self._lasts).max())] if len(self) else None

    def span(self, earlier: Span | None = None, others: "UserTimes | None" = None) -> Span | None:
        """The first and last time that several users bear out, with any `others`, or that lie within `earlier`."""
        if not (whole := self.whole()):
            return None
        witnessed = UserTimes()
        for times in {self, others or self}:
            witnessed._firsts += times._firsts
            witnessed._lasts += times._lasts
        low, high = witnessed._limits(earlier)
        return [min(max(time, low), high) for time in whole]

    def plausible(self, earlier: Span | None = None) -> Span | None:
        """The times beyond which a few users' rows are half the log's length from all others, and so are strays."""
        if len(self) < FEWEST_USERS:
            return None
        low, high = self._limits(earlier)
        low, high = low - (high - low) // 2, high + (high - low) // 2
        early, late = (np.concatenate(self._firsts) < low).sum(), (np.concatenate(self._lasts) > high).sum()
        several = witnesses(len(self))
        return [low if early < several else -(2**63), high if late < several else 2**63]

    def _limits(self, earlier: Span | None) -> Span:
        if earlier and len(self) < 2:
            return earlier
        firsts, lasts = np.sort(np.concatenate(self._firsts)), np.sort(np.concatenate(self._lasts))[::-1]
        if not earlier and len(self) < FEWEST_USERS:
            return [int(firsts[0]), int(lasts[0])]
        # A time of 0 stands for "unknown" in many exports, and there may be any number of them.
        if lasts[len(lasts) // 2] > 20 * _YEAR and (dated := (firsts < -_YEAR) | (firsts > _YEAR)).any():
            firsts = firsts[dated]
        start, end = (int(times[int(len(times) * _OUTER_SHARE)]) for times in (firsts, lasts))
        start, end = (min(start, earlier[0]), max(end, earlier[1])) if earlier else (start, end)
        width = max(end - start, 0)
        low, high = -_edge(-firsts[firsts >= start - width]), _edge(lasts[lasts <= end + width])
        high = min(high, _end_of_bulk(lasts[::-1], earlier[1] if earlier else low))
        return [min(low, earlier[0]), max(high, earlier[1])] if earlier else [min(low, high), high]


def joined_spans(spans: list[Span | None]) -> Span | None:
    known = [span for span in spans if span]
    return [min(span[0] for span in known), max(span[1] for span in known)] if known else None


def witnesses(num_users: int) -> int:
    """How many users it takes to bear out an extreme."""
    return min(max(num_users // 100, 2), _MOST_WITNESSES, num_users)


def _end_of_bulk(times: np.ndarray, earliest: int) -> int:
    """Of users' last times, rising: where they stop, but for a thin trail. It is not before `earliest`.

    A trail that has many users, or that thins out gradually, is a quieter part of the log, which has an end of its own.
    """
    count = len(times)
    if count < FEWEST_USERS:
        return int(times[-1])
    later = np.append(max(times[count // 2], earliest), times[count // 2 + 1 :].clip(min=earliest))
    # The median passes over gaps, such as that between a backfill and today's rows.
    pace = np.median(np.diff(np.quantile(times.astype(float), np.linspace(0.25, 0.75, 6)))) / (count / 10)
    gains = pace * (later > earliest).cumsum() - _THIN * (later - float(later[0]))
    trail = later[later > (end := later[gains.argmax()])]
    if not len(trail):
        return int(end)
    half = len(trail) // 2 + 1
    before, after = float(end) - times[max(count - len(trail) - half - 1, 0)], float(trail[half - 1]) - end
    is_abrupt = _SLACK * (float(trail[0]) - end) >= after if end == earliest else after >= _SLACK * before
    is_ahead = len(trail) <= _MOST_AHEAD * count and is_abrupt
    return int(end) if is_ahead else _end_of_bulk(trail, earliest)


def _edge(times: np.ndarray) -> int:
    """Of users' times, falling: the largest that follows on from the others at about their own pace."""
    count = witnesses(len(times))
    more = min(9 * count, len(times) - count)
    near, far = int(times[count - 1]), int(times[count - 1 + more])
    return int(times[times <= near + _SLACK * count * (near - far) // max(more, 1)][0])
