"""What a report compares: runs, files of lists and the baselines, all on one dataset."""

import dataclasses
from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import PurePosixPath

from distrib import files
from distrib.data.dataset import Dataset
from distrib.data.history import History
from distrib.errors import UserError
from distrib.evaluation.baselines import BUY_AGAIN, POPULAR, Baselines
from distrib.jobs.claim import FREE
from distrib.runs.run import Run

MOST_CANDIDATES, MOST_RUNS = 24, 240
BASELINES = {POPULAR: "what is popular now", BUY_AGAIN: "the user's own items again"}
SYSTEM = "another system's lists"


@dataclass(frozen=True)
class Candidate:
    """Runs that differ only in their seeds, a file of lists, or with neither, the baseline of that name."""

    name: str
    runs: tuple[Run, ...] = ()
    file: str | None = None

    @property
    def baseline(self) -> str | None:
        name = self.runs[0].options.method.name if self.runs else None if self.file else self.name
        return name if name in BASELINES else None

    @property
    def description(self) -> str:
        if self.baseline:
            return BASELINES[self.baseline]
        if self.file:
            return SYSTEM
        return f"{self.runs[0].options.method.name} on {self.runs[0].options.backbone.name}"


def open_runs(runs: list[str], lists: list[str], data: str | None) -> list[Run]:
    if not runs and not (lists and data):
        raise UserError("give runs=[RUN,…], or data= and recommendations=[FILE,…]")
    if len(runs) > MOST_RUNS:
        raise UserError(f"a report takes at most {MOST_RUNS} runs, not {len(runs)}")
    if not all([*runs, *lists]):
        raise UserError("runs= or recommendations= has an empty entry")
    for place, count in Counter(files.location_of(each).resolve() for each in [*runs, *lists]).items():
        if count > 1:
            raise UserError(f"{place} is named twice")
    return [Run.finished(files.location_of(path)) for path in runs]


def candidates_of(runs: list[Run], lists: list[str], data: str | None) -> tuple[Dataset, list[Candidate]]:
    dataset = Dataset(files.location_of(data)) if data else runs[0].dataset
    for run in runs:
        if run.dataset.fingerprint != dataset.fingerprint:
            raise UserError(
                f"{run.path} and {data or runs[0].path} are from different datasets (fingerprints "
                f"{run.dataset.fingerprint[:12]} and {dataset.fingerprint[:12]}), so their scores cannot be compared"
            )
    if len(dataset.splits) == 1:
        raise UserError(f"{data or runs[0].path} has no held-out rows, so there is nothing to report")
    given = [Candidate("", runs=repeats) for repeats in _by_settings(runs)]
    given += [Candidate("", file=str(files.location_of(path))) for path in lists]
    if len(given) > MOST_CANDIDATES:
        raise UserError(f"a report compares at most {MOST_CANDIDATES} models and files, not {len(given)}")
    named = [dataclasses.replace(each, name=_name(each, given)) for each in given]
    # A run of `popular` is the baseline itself, and the two could never be told apart.
    covered = {each.baseline for each in named}
    baselines = Baselines.default(History(dataset, ["train"])).half_lives
    return dataset, named + [Candidate(name) for name in baselines if name not in covered]


def named_against(against: str, candidates: list[Candidate]) -> Candidate:
    """By its name on the page, by its path, or by its file's name without the extension."""
    place = str(files.location_of(against))
    found = [each for each in candidates if against == each.name] or [
        each
        for each in candidates
        if place in (each.file, *(str(run.path) for run in each.runs)) or against == PurePosixPath(each.name).stem
    ]
    if len(found) != 1:
        raise UserError(f"against={against} must name one of {', '.join(each.name for each in candidates)}")
    return found[0]


def _by_settings(runs: list[Run]) -> list[tuple[Run, ...]]:
    """A seed counts once in a group, so a second run with the same one stands apart."""
    groups: dict[tuple[str, int], list[Run]] = defaultdict(list)
    met: Counter[tuple[str, int]] = Counter()
    for run in runs:
        given = run.manifest.options.items()
        settings = repr(
            sorted(each for each in given if each[0] not in ("seed", "refit") and not FREE.fullmatch(each[0]))
        )
        met[settings, run.options.seed] += 1
        groups[settings, met[settings, run.options.seed]].append(run)
    return list(map(tuple, groups.values()))


def _name(candidate: Candidate, given: list[Candidate]) -> str:
    """The shortest end of its path that is no other's. Repeats go by their method, where no other candidate has it."""

    def parts_of(each: Candidate) -> tuple[str, ...]:
        return PurePosixPath(each.file or str(each.runs[0].path)).parts

    parts, others = parts_of(candidate), [each for each in given if each is not candidate]
    taken = [*map(parts_of, others), *((name,) for name in BASELINES if name != candidate.baseline)]
    unique = (size for size in range(1, len(parts)) if all(other[-size:] != parts[-size:] for other in taken))
    name = str(PurePosixPath(*parts[-next(unique, len(parts)) :]))
    if len(candidate.runs) < 2:
        return name
    method = candidate.runs[0].options.method.name
    is_shared = any(each.runs and each.runs[0].options.method.name == method for each in others)
    return f"{name if is_shared else method} ({len(candidate.runs)} seeds)"
