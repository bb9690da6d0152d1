"""Other systems' lists in a backtest, and which file is for which period."""

import bisect
import hashlib
import itertools
import re
from collections.abc import Sequence
from datetime import UTC, datetime
from zoneinfo import ZoneInfo

from distrib.console import logger
from distrib.data.dataset import NANOSECONDS, Dataset
from distrib.data.history import History
from distrib.data.logs.sources import find_sources
from distrib.errors import UserError
from distrib.evaluation.baselines import Baselines
from distrib.evaluation.external import served_users
from distrib.evaluation.external_file import name_of
from distrib.evaluation.value import item_values
from distrib.jobs.backtest_options import Backtest

_DAY = re.compile(r"\d{4}-\d\d-\d\d")
# The files that hold one period's lists.
Parts = tuple[str, ...]


def system_files(plan: Backtest, dataset: Dataset) -> dict[str, list[Parts]]:
    systems, timezone = plan.options.recommendations or {}, plan.trainings[0].prepare.timezone
    return {name: _by_period(name, glob, dataset, timezone) for name, glob in systems.items()}


def signature(glob: str) -> str:
    """Changes when the files may have."""
    listing = [(each.relative, each.size, each.modified) for each in find_sources(glob, with_outputs=True)]
    return hashlib.sha256(ascii(listing).encode()).hexdigest()[:8]


def check(plan: Backtest, dataset: Dataset) -> None:
    """Refuses, before anything is trained, what would fail afterwards."""
    given, methods = plan.options, [training.method.name for training in plan.trainings]
    item_values(dataset, given.value)
    own, systems = [*methods, *Baselines.default(History(dataset, ["train"])).half_lives], system_files(plan, dataset)
    if taken := systems.keys() & {*own, ""}:
        raise UserError(f"recommendations= needs another name than {min(taken)!r}, as in {{als:lists/*.csv}}")
    rivals = [name for name in (*systems, *own) if [name] != methods]
    if given.against not in (None, *rivals):
        raise UserError(f"against={given.against} is not one of {', '.join(rivals)}")
    for name, files in systems.items():
        logger.info(f"The lists of {name}, period by period: {', '.join(map(name_of, files))}")
        for file in dict.fromkeys(files):
            served_users(file, dataset)


def _by_period(name: str, glob: str, dataset: Dataset, timezone: str) -> list[Parts]:
    """For each scored period: by the dates in the files' names, or else by the order of the files or their folders."""
    times = (dataset.bounds[split][0] // NANOSECONDS for split in dataset.splits[2:])
    starts = [datetime.fromtimestamp(time, UTC).astimezone(ZoneInfo(timezone)) for time in times]
    files = {str(source): source.relative for source in find_sources(glob, with_outputs=True)}
    dates = {path: found[-1] for path, short in files.items() if (found := _DAY.findall(short))}
    days = [start.date().isoformat() for start in starts]
    if len(dates) == len(files) and len(set(days)) == len(days):
        return _latest_before(name, _grouped(dates), days)
    for groups in (_grouped(files), _grouped({path: short.rpartition("/")[0] for path, short in files.items()})):
        if len(groups) == len(starts) and all(groups):
            chosen = [groups[key] for key in sorted(groups, key=_natural)]
            for path, day in ((path, day) for parts, day in zip(chosen, days, strict=True) for path in parts):
                if dates.get(path, day) > day:
                    raise UserError(f"{path} is dated after its period, which starts on {day}; give earlier lists")
            return chosen
    raise UserError(
        f"recommendations= has {len(files)} file{'s' * (len(files) > 1)} for {name}, and needs one for each of the "
        f"{len(starts)} periods, made before it; they start at {', '.join(f'{each:%Y-%m-%d %H:%M}' for each in starts)}"
    )


def _grouped(keys: dict[str, str]) -> dict[str, Parts]:
    return {key: tuple(paths) for key, paths in itertools.groupby(sorted(keys, key=keys.__getitem__), keys.__getitem__)}


def _latest_before(name: str, by_day: dict[str, Parts], days: Sequence[str]) -> list[Parts]:
    dated = sorted(by_day)
    if dated[0] > days[0]:
        raise UserError(
            f"the earliest lists of {name} are of {dated[0]}, and the first period starts on {days[0]}; "
            f"give start={dated[0]}"
        )
    return [by_day[dated[bisect.bisect_right(dated, day) - 1]] for day in days]


def _natural(path: str) -> list[str | int]:
    """So that 10 comes after 9."""
    return [int(part) if place % 2 else part for place, part in enumerate(re.split(r"([0-9]+)", path))]
