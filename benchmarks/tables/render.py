"""A table as Markdown and CSV, from whatever the records hold."""

import csv
import io
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import zip_longest
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.tables.catalogue import Column, Section
from benchmarks.tables.progress import Progress
from benchmarks.tables.records import Record
from distrib import files
from distrib.errors import UserError
from distrib.evaluation import intervals
from distrib.options import spell

_FIELDS = (
    "data,method,backbone,mode,split,metric,mean,seed_interval,user_interval,published,seeds,trials,"
    "train_seconds,epochs,device,jobs,options,fingerprint"
)
_FIRST_LINES = {".md": "<!-- Written by python -m benchmarks.tables -->", ".csv": _FIELDS}
_BACKBONES = {"mf": "MF", "lightgcn": "LightGCN"}

Filled = Sequence[tuple[Section, Sequence[Progress]]]


class Cell(NamedTuple):
    mean: float
    seed_interval: float | None  # half-widths of 95% intervals
    user_interval: float | None
    published: float | None


class Line(NamedTuple):
    progress: Progress
    mode: str | None
    runs: list[Record]
    cells: dict[Column, Cell]

    def mean(self, name: str) -> float:
        return float(np.mean([run["train"][name] for run in self.runs]))

    def distinct(self, name: str) -> str:
        return " + ".join(sorted({str(run[name]) for run in self.runs}))


def check_targets(stem: Path) -> None:
    for suffix, first_line in _FIRST_LINES.items():
        path = stem.with_suffix(suffix)
        if path.exists() and not path.read_bytes().startswith(first_line.encode()):
            raise UserError(f"{path} exists and was not written by this command; choose another out=")


def write(stem: Path, sections: Filled) -> str:
    """Returns the Markdown."""
    markdown = "\n\n".join(_markdown(section, rows) for section, rows in sections)
    for suffix, text in ((".md", f"{markdown}\n"), (".csv", _csv(sections))):
        files.write_bytes(stem.with_suffix(suffix), f"{_FIRST_LINES[suffix]}\n{text}".encode())
    return markdown


def _lines(section: Section, rows: Sequence[Progress]) -> Iterator[Line]:
    for progress in rows:
        row, runs = progress.row, progress.finished_runs()
        modes = list(runs[0]["modes"]) if runs else []
        for mode in modes:
            if row.modes and mode not in row.modes:
                continue
            shown, is_first = mode if len(modes) > 1 else None, mode == modes[0]
            figures = section.figures.get((row.name, row.backbone, shown))
            figures = figures or (section.figures.get((row.name, row.backbone, None), ()) if is_first else ())
            cells = {}
            for column, figure in zip_longest(section.columns, figures):
                found = [_measured(run, mode, column) for run in runs]
                # Traits belong to the model, not to a mode.
                if all(found) and (is_first or column.split != "traits"):
                    cells[column] = _cell(found, figure)
            yield Line(progress, shown, runs, cells)


def _measured(run: Record, mode: str, column: Column) -> Any:
    if column.split != "traits":
        return run["modes"][mode][column.split].get(column.metric)
    value = run["traits"].get(column.metric)
    return None if value is None else [value, None]


def _cell(found: list[list[Any]], published: float | None) -> Cell:
    mean, interval = intervals.mean_and_interval(intervals.moments(np.array([value for value, _ in found])))
    over_users = [reach for _, reach in found if reach is not None]
    return Cell(
        mean, interval[1] - mean if interval else None, float(np.mean(over_users)) if over_users else None, published
    )


def _markdown(section: Section, rows: Sequence[Progress]) -> str:
    lines = list(_lines(section, rows))
    parts = [f"## {section.title}"]
    if lines:
        header = ["Method", "Backbone", *(column.title for column in section.columns), "Seeds", "Training s"]
        grid = [header, ["---"] * 2 + ["---:"] * (len(header) - 2), *(_texts(section, line, lines) for line in lines)]
        parts += ["\n".join(f"| {' | '.join(cells)} |" for cells in grid), _legend(section, lines), section.note]
    return "\n\n".join(filter(None, [*parts, _about_data(section, rows[0]), _missing(rows)]))


def _texts(section: Section, line: Line, lines: list[Line]) -> list[str]:
    row, cells = line.progress.row, []
    for column in section.columns:
        if cell := line.cells.get(column):
            interval = "" if cell.seed_interval is None else f" ± {cell.seed_interval:.4f}"
            cells.append(f"{cell.mean:.4f}{interval}" + ("" if cell.published is None else f" ({cell.published:.4f})"))
        else:
            cells.append("")
    name = row.name + (f", {line.mode}" if line.mode else "")
    if not row.is_trained:
        return [name, "", *cells, "", ""]
    device = f" on {line.distinct('device')}" if len(_devices(lines)) > 1 else ""
    seeds = f"{len(line.runs)}" + (f" of {line.progress.wanted_seeds}" if line.progress.missing() else "")
    return [name, _BACKBONES[row.backbone], *cells, seeds, f"{line.mean('seconds'):,.1f}{device}"]


def _devices(lines: list[Line]) -> list[str]:
    return sorted({run["device"] for line in lines if line.progress.row.is_trained for run in line.runs})


def _legend(section: Section, lines: list[Line]) -> str:
    first = lines[0].progress
    tuning = f"{first.trials} tuning trials on the validation split" if first.trials else "its defaults, untuned"
    sentences = [
        "Each cell is the mean over seeds ± its 95% interval, with the published figure in brackets.",
        f"Every method had {tuning}" + (f", with `{_spelled(first.shared)}`." if first.shared else "."),
    ]
    untuned = {
        line.progress.row.name for line in lines if line.progress.row.is_trained and not line.progress.wanted_trials
    }
    if first.trials and untuned:
        sentences.append(f"These had no option left to tune: {'; '.join(sorted(untuned))}.")
    if section.variants and first.trials and not first.retune:
        sentences.append("An ablation keeps the whole method's tuned values.")
    reaches = {
        column.title: [cell.user_interval for line in lines if (cell := line.cells.get(column)) and cell.user_interval]
        for column in section.columns
    }
    if typical := "; ".join(f"± {np.median(found):.4f} for {title}" for title, found in reaches.items() if found):
        sentences.append(f"The seeds share their users, whose sampling adds its own interval, typically {typical}.")
    if devices := _devices(lines):
        jobs = max(run["jobs"] for line in lines for run in line.runs)
        sharing = f", with up to {jobs} runs at once" if jobs > 1 else ""
        sentences.append(f"Training time is one run's, without evaluation, on {' or '.join(devices)}{sharing}.")
    return " ".join(sentences)


def _about_data(section: Section, row: Progress) -> str | None:
    if not (record := row.records.find({"kind": "dataset", "data": section.data.name})):
        return None
    text = (
        f"Data: {record['users']:,} users, {record['items']:,} items, {record['rows']['train']:,} training rows, "
        f"fingerprint `{record['fingerprint'][:12]}`."
    )
    if (record["users"], record["items"]) != section.data.size:
        users, items = section.data.size
        text += f" **This is not the expected {section.data.title}, which has {users:,} users and {items:,} items.**"
    return text


def _missing(rows: Sequence[Progress]) -> str | None:
    names = defaultdict(list)
    for progress in rows:
        if state := progress.missing():
            names[progress.row.backbone, state].append(progress.row.name)
    listed = [f"- {_BACKBONES[backbone]}, {state}: {'; '.join(found)}" for (backbone, state), found in names.items()]
    return "\n".join(["Missing:", "", *listed]) if listed else None


def _spelled(values: Mapping[str, Any]) -> str:
    return " ".join(f"{key}={spell(value)}" for key, value in values.items())


def _csv(sections: Filled) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    for section, rows in sections:
        for line in _lines(section, rows):
            row, run = line.progress.row, line.runs[0]
            for column, cell in line.cells.items():
                writer.writerow(
                    [
                        *(section.data.name, row.name, row.backbone if row.is_trained else "", line.mode),
                        *(column.split, column.metric, *(None if each is None else round(each, 6) for each in cell)),
                        *(len(line.runs), line.progress.wanted_trials),
                        *(round(line.mean("seconds"), 3), round(line.mean("epochs"), 1)),
                        *(line.distinct("device"), line.distinct("jobs")),
                        *(_spelled(run["budget"] | run["values"]), run["fingerprint"]),
                    ]
                )
    return text.getvalue()
