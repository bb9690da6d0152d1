"""Other systems' lists in a backtest, and which file is for which period."""

import bisect
import hashlib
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
from distrib.evaluation.value import item_values
from distrib.jobs.backtest_options import Backtest

_DAY = re.compile(r"\d{4}-\d\d-\d\d")


def system_files(plan: Backtest, dataset: Dataset) -> dict[str, list[str]]:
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
        logger.info(f"The lists of {name}, period by period: {', '.join(files)}")
        for file in dict.fromkeys(files):
            served_users(file, dataset)


def _by_period(name: str, glob: str, dataset: Dataset, timezone: str) -> list[str]:
    """A file, or a folder of parts, for each scored period: by the dates in their names, or else in their order."""
    times = (dataset.bounds[split][0] // NANOSECONDS for split in dataset.splits[2:])
    starts = [datetime.fromtimestamp(time, UTC).astimezone(ZoneInfo(timezone)) for time in times]
    files = {str(source): source.relative for source in find_sources(glob, with_outputs=True)}
    folders = {path.rpartition("/")[0]: short.rpartition("/")[0] for path, short in files.items()}
    days = [start.date().isoformat() for start in starts]
    for names in (files, folders):
        by_day = {found[-1]: path for path, short in names.items() if (found := _DAY.findall(short))}
        if len(by_day) == len(names) and len(set(days)) == len(days):
            return _latest_before(name, by_day, days)
    for names in (files, folders):
        if len(names) == len(starts) and all(names.values()):
            return sorted(names, key=_natural)
    raise UserError(
        f"recommendations= has {len(files)} file{'s' * (len(files) > 1)} for {name}, and needs one for each of the "
        f"{len(starts)} periods, made before it; they start at {', '.join(f'{each:%Y-%m-%d %H:%M}' for each in starts)}"
    )


def _latest_before(name: str, by_day: dict[str, str], days: Sequence[str]) -> list[str]:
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
