"""The split of a backtest: train, valid, and then periods of one length up to the log's end."""

import re
from dataclasses import dataclass

import numpy as np

from distrib.data.blocks import take
from distrib.data.dataset import NANOSECONDS
from distrib.data.logs.times import spell_time
from distrib.data.preparation.splits import Ranks, Splitting, Unsplit, split_at
from distrib.errors import UserError

USUAL_COUNT, MOST_PERIODS = 8, 100
_UNITS = {"w": 7 * 86_400, "d": 86_400, "h": 3600, "min": 60, "s": 1}
_UNIT_NAMES = {"week": "w", "day": "d", "hour": "h", "minute": "min", "second": "s"}
_DAY = _UNITS["d"] * NANOSECONDS
_ROUND_LENGTHS = "1s 10s 1min 5min 15min 30min 1h 2h 3h 6h 12h 1d 2d 3d 1w 2w 4w 13w 26w 52w"
# By default the periods hold at most this share of the rows, and each is worth at least this many if it can be.
_MOST_SHARE, _ENOUGH_ROWS = 0.4, 2000
_PERIODS_IN_AN_AGE = 4


@dataclass(frozen=True)
class Periods:
    """What is None is taken from the data."""

    count: int | None = None
    every: str | None = None  # such as 7d
    start: str | None = None  # the date on which the first period begins

    def __post_init__(self) -> None:
        if self.count is not None and not 1 <= self.count <= MOST_PERIODS:
            raise UserError(f"periods={self.count} is not from 1 to {MOST_PERIODS}")
        if self.every is not None:
            parse_length(self.every)


def parse_length(text: str) -> int:
    """In nanoseconds."""
    found = re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]{1,9})?) ?([a-z]+)", text.strip().lower())
    unit = found and _UNITS.get(_UNIT_NAMES.get(found[2].removesuffix("s"), found[2]))
    if not found or not unit or float(found[1]) * unit < 1:
        raise UserError(f"every={text} is not a length of a second or more, such as 30min, 6h, 7d or 2w")
    return round(float(found[1]) * unit) * NANOSECONDS


def spell_length(length: int) -> str:
    seconds = length // NANOSECONDS
    return next(f"{seconds // size}{unit}" for unit, size in _UNITS.items() if unit != "w" and seconds % size == 0)


def split_periods(log: Unsplit, periods: Periods, start: int | None) -> Splitting:
    """Rows after the last period are left out. Only the times of the periods' rows bear on their bounds."""
    times = Ranks((rows["time"] for rows in log.ordinary()), log.scratch)
    first, last = times.quantile(0), times.quantile(1)
    extent = f"the log runs from {spell_time(first)} to {spell_time(last)}"
    if start is not None and not first < start <= last:
        raise UserError(f"start={periods.start} is outside the log: {extent}")
    length = parse_length(periods.every) if periods.every else _usual_length(log, times, periods.count, start)
    if start is None:
        end = _last_bound(times, length)
        count = periods.count or min(USUAL_COUNT, max(1, (end - times.quantile(0.5)) // length))
        start = end - count * length
    else:
        fitting = (last - start) // length + 1
        count = periods.count or (fitting if periods.every else min(fitting, USUAL_COUNT))
    if count > MOST_PERIODS:
        raise UserError(f"start= and every= make {count:,} periods, and the limit is {MOST_PERIODS}; set periods=")
    before = times.below(start)
    wanted = min(_ENOUGH_ROWS, before // 10)
    valid = min(start - length, times.at(before - wanted)) if wanted else start - length
    if not times.below(valid) or start + (count - 1) * length > last:
        raise UserError(
            f"the log is too short for {count} period{'s' * (count > 1)} of {spell_length(length)} and some rows to "
            f"learn from first ({extent}); lower periods= or every="
        )
    names = ["train", "valid", *(f"period_{number + 1}" for number in range(count))]
    return split_at(names, [valid, *(start + number * length for number in range(count + 1))])


def _usual_length(log: Unsplit, times: Ranks, count: int | None, start: int | None) -> int:
    """A fraction of the time for which an item stays in demand, as far as the log's size allows."""
    recent = times.quantile(0.99) - times.quantile(1 - _MOST_SHARE)
    enough = recent * _ENOUGH_ROWS / (_MOST_SHARE * times.total)
    longest = recent / ((count or USUAL_COUNT) + 1)
    if start is not None and count:
        longest = (times.quantile(1) - start + _resolution(times)) / count
    until = times.quantile(0.5) if start is None else min(times.quantile(0.5), start - 1)
    wanted = min(longest, max(enough, _median_age(log, until) / _PERIODS_IN_AN_AGE))
    # A day that a change of clocks has cut short is still a day.
    lengths = [each for each in map(parse_length, _ROUND_LENGTHS.split()) if each >= 0.9 * _resolution(times)]
    return max((each for each in lengths if each <= wanted), default=min(lengths, default=_resolution(times)))


def _median_age(log: Unsplit, until: int) -> int:
    """Of the rows up to that time: how long after its item's first row a row comes."""
    firsts = np.full(len(log.ids["item"]), until, np.int64)
    for rows in log.ordinary():
        np.minimum.at(firsts, rows["item"], rows["time"])
    early = (take(rows, rows["time"] <= until) for rows in log.ordinary())
    return Ranks((rows["time"] - firsts[rows["item"]] for rows in early), log.scratch).quantile(0.5)


def _resolution(times: Ranks) -> int:
    """The usual step of a log that is dated by the day or the hour; otherwise a small gap."""
    part = times.parts[0]
    gaps = np.diff(part[:100_000])
    gaps = gaps[gaps > 0]
    return int(np.quantile(gaps, 0.1, method="lower")) if len(gaps) else 1


def _last_bound(times: Ranks, length: int) -> int:
    """A round time near the log's end, before any thin trail of late rows."""
    unit = min(length, _DAY)
    usual = length * 0.48 * times.total / max(times.quantile(0.98) - times.quantile(0.5), length)
    ends = [(times.quantile(share) + min(_resolution(times), unit)) // unit * unit for share in (1, 0.999, 0.99, 0.98)]
    return next((end for end in ends if times.below(end) - times.below(end - length) >= usual / 20), ends[0])
