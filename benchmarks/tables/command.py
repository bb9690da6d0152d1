"""`python -m benchmarks.tables NAME`: does the missing work, then writes the table."""

import math
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks.tables import render, schedule
from benchmarks.tables.catalogue import TABLES
from benchmarks.tables.datasets import open_dataset
from benchmarks.tables.options import PresetOptions, TableOptions, parse
from benchmarks.tables.presets import write_presets
from benchmarks.tables.progress import Progress
from benchmarks.tables.records import Records
from distrib import files
from distrib.commands.printing import say
from distrib.errors import UserError
from distrib.options import help_text, spell, split_arguments
from distrib.parallel.world import choose_device


def dispatch(arguments: list[str], started: float | None = None) -> None:
    name, *rest = arguments or ["--help"]
    if {"-h", "--help"} & {name, *rest}:
        say(help_text(PresetOptions if name == "presets" else TableOptions))
    elif name == "presets":
        write_presets(*parse(PresetOptions, split_arguments(rest)))
    elif name in TABLES:
        make_table(name, *parse(TableOptions, split_arguments(rest)), started or time.monotonic())
    else:
        raise UserError(f"unknown table {name!r}; the commands are {', '.join(TABLES)} and presets")


def make_table(name: str, options: TableOptions, shared: dict[str, Any], started: float) -> None:
    if options.ciao and name != "ablations":
        raise UserError(f"ciao= is for ablations; {name} takes data=")
    stem, records = files.path_of(options.out) / name, Records(options.results_file)
    render.check_targets(stem)
    depth = options.trials, options.seeds, options.retune
    sections = [
        (section, [Progress(records, section.data, row, shared, *depth) for row in section.rows()])
        for section in TABLES[name]
    ]
    located = {
        each.data: place for each, place in zip(TABLES[name], (options.data, options.ciao), strict=False) if place
    }
    wanted = [
        progress
        for _, rows in sections
        for progress in rows
        if progress.data in located
        and progress.row.backbone in options.backbones
        and progress.row.method in (options.methods or [progress.row.method])
    ]
    if located and not wanted:
        raise UserError(f"no row of {name} has those methods= and backbones=")
    if located and options.device == "cuda":
        choose_device("cuda")
    with tempfile.TemporaryDirectory(prefix="popshift-tables-", ignore_cleanup_errors=True) as scratch:
        datasets = {data.name: open_dataset(data, place, Path(scratch), records) for data, place in located.items()}
        try:
            failures = schedule.work(wanted, datasets, records, options, started + (options.seconds or math.inf))
        finally:
            say(f"\n{render.write(stem, sections)}\n\nWrote {stem}.md and {stem}.csv from {records.path}")
    for section, rows in sections:
        used = [progress.budget for progress in rows]
        for budget in records.budgets(section.data.name):
            if budget not in used and any(progress.missing() for progress in rows):
                spelled = " ".join(f"{key}={spell(value)}" for key, value in budget.items()) or "no options"
                say(f"Not shown: records of {section.data.name} that were made with {spelled}.")
    if failures:
        raise UserError(f"{failures} trials or runs failed, as shown above; the same command tries them again")
