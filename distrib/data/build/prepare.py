"""`popshift prepare`: a log in, a dataset out."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

from distrib.console import logger
from distrib import console, files
from distrib.data.build import events
from distrib.data import locations
from distrib.data.logs import oddities
from distrib.data.build import splits
from distrib.data.database import Database, open_database
from distrib.data.dataset import EVERYDAY_SPLITS, Dataset
from distrib.data.logs.log import Log
from distrib.data.logs.log import LogReader
from distrib.data.prepare_options import PrepareOptions, SplitOptions
from distrib.data.logs.sources import Source
from distrib.data.logs.sources import find_sources
from distrib.data.logs.sources import given_splits
from distrib.data.logs.sources import input_signature
from distrib.data.build.summary import summarize
from distrib.data.logs.times import parse_date
from distrib.data.build.writer import Contents
from distrib.data.build.writer import write_dataset
from distrib.errors import UserError

__all__ = ["PrepareOptions", "build_dataset", "dataset_target", "input_signature", "log_entries", "prepare"]


def prepare(options: PrepareOptions, check_times: Callable[[bool], None] | None = None) -> Dataset:
    """`check_times` learns whether the log has times as soon as that is known, and may refuse it."""
    sources = find_sources(options.input)
    out = dataset_target(options.out, sources)
    given = _given_parts(sources, options)
    parts = list(given.values()) or [sources]

    def read(reader: LogReader) -> None:
        reader.add_files(parts)
        if check_times:
            check_times("time" in reader.columns)

    return build_dataset(options.input, read, list(given), out, options.overwrite, options)


def dataset_target(out: str, sources: list[Source]) -> Path:
    if locations.is_remote(out):
        raise UserError(f"out={out}: a dataset is memory-mapped, so it must be a local folder")
    path = files.path_of(out)
    resolved = path.resolve()
    if inside := [source for source in sources if source.is_local and resolved in Path(source.path).resolve().parents]:
        raise UserError(f"out={out} holds the input {inside[0]}; choose another out=")
    return path


def build_dataset(
    name: str, read: Callable[[LogReader], None], given: list[str], out: Path, overwrite: bool, options: SplitOptions
) -> Dataset:
    """`read` hands the log to the reader. `given` names its parts, if it comes already split."""
    with (
        files.staged_folder(out, "dataset", overwrite) as folder,
        open_database(folder.parent, options.timezone) as database,
    ):
        _check_options(database, options, bool(given))
        reader = LogReader(database, name, options)
        read(reader)
        rule = "given" if given else options.split or ("temporal" if "time" in reader.columns else "random")
        log = reader.finish()
        logger.info("Columns: " + ", ".join(f"{role}={column}" for role, column in log.columns.items()))
        _check_log(name, log, rule, options)
        with console.progress("Splitting", 3, "step") as bar:
            events.encode_ids(database)
            for note in [*log.notes, *oddities.of_ids(database), *oddities.of_times(database)]:
                logger.info(f"Note: {note}")
            bar.update()
            if options.min_count > 1:
                log.dropped["min_count"] = events.keep_core(database, options.min_count)
            min_rating = _min_rating(database, log, rule, options)
            names = given or splits.RULES[rule](database, options)
            bar.update()
            if not options.repeats:
                log.dropped["duplicate"] = events.keep_latest(database)
        contents = Contents(rule, names, log.has_times, log.has_ratings, min_rating, options.repeats, options.seed)
        _check_splits(database, contents)
        manifest = write_dataset(database, folder, contents) | log_entries(log, options)
        assert manifest["rows_read"] == sum(manifest["rows"].values()) + sum(manifest["dropped"].values())
        files.write_json(folder / "manifest.json", manifest)
    dataset = Dataset(out)
    logger.info(summarize(dataset))
    return dataset


def log_entries(log: Log, options: SplitOptions) -> dict[str, Any]:
    """The manifest's account of how the log was read."""
    recorded = dataclasses.asdict(options)
    return {
        "rows_read": log.rows_read,
        "dropped": {reason: count for reason, count in log.dropped.items() if count},
        "files_read": log.files_read,
        "files_skipped": log.files_skipped,
        "columns": log.columns,
        "settled": log.settled,
        "options": {field.name: recorded[field.name] for field in dataclasses.fields(SplitOptions)},
    }


def _given_parts(sources: list[Source], options: PrepareOptions) -> dict[str, list[Source]]:
    """The files of each split, or nothing if the log is to be split here."""
    if options.split not in (None, "given"):
        return {}
    parts = given_splits(sources)
    missing = [name for name, found in parts.items() if not found]
    if options.split is None and (not parts["train"] or sum(map(bool, parts.values())) < 2):
        return {}
    if missing:
        raise UserError(
            f"split=given needs train*, val* and test* files, and {options.input} has none for {missing[0]}; "
            "add it, or pool the files with split=temporal or split=random"
        )
    return parts


def _check_options(database: Database, options: SplitOptions, is_given: bool) -> None:
    if len(options.ratios) != 3 or min(options.ratios) <= 0:
        raise UserError("ratios= takes three positive numbers, for train, valid and test, such as [8,1,1]")
    if is_given and options.min_count > 1:
        raise UserError("a given split is never filtered again; drop min_count=, or choose another split=")
    if options.ratios != SplitOptions().ratios and (is_given or options.split not in (None, "temporal", "random")):
        raise UserError(f"split={options.split or 'given'} has fixed sizes; drop ratios=")
    if options.cuts is not None:
        if is_given or options.split not in (None, "temporal") or options.ratios != SplitOptions().ratios:
            raise UserError("cuts= goes with split=temporal, in place of ratios=")
        cuts = [parse_date(database, "cuts", text) for text in options.cuts]
        if len(cuts) != 2 or cuts[0] >= cuts[1]:
            raise UserError("cuts= takes two rising dates, where valid and test begin, such as [2024-05-01,2024-06-01]")


def _check_log(name: str, log: Log, rule: str, options: SplitOptions) -> None:
    if not log.has_times and (rule in splits.NEED_TIMES or options.cuts):
        needs = "cuts=" if options.cuts else f"split={rule}"
        raise UserError(f"{needs} needs times, and {name} has none; name columns.time=, or use split=random")
    if not log.has_ratings and options.min_rating is not None:
        raise UserError(f"min_rating= needs ratings, and {name} has none; name columns.rating=")


def _min_rating(database: Database, log: Log, rule: str, options: SplitOptions) -> float | None:
    if options.min_rating is not None or not log.has_ratings or rule not in EVERYDAY_SPLITS:
        return options.min_rating
    low, top = database.row("SELECT min(rating), max(rating) FROM events")
    half = (min(low, 0) + top) / 2
    if low == top:
        return None
    return float(database.value(f"SELECT min(rating)::VARCHAR FROM events WHERE rating > '{half!r}'::DOUBLE"))


def _check_splits(database: Database, contents: Contents) -> None:
    liked = dict(database.rows(f"SELECT split, count(*) FILTER ({contents.liked}) FROM events GROUP BY split"))
    for place, name in enumerate(contents.splits):
        if place not in liked:
            advice = {
                "given": "its files have no usable row",
                "temporal": "the log has too few distinct times for these ratios= or cuts=; try split=random",
            }.get(contents.rule, "the log is too small or too even for it; try another split=")
            raise UserError(f"split={contents.rule} leaves {name} empty: {advice}")
        if not liked[place]:
            raise UserError(f"{name} is empty of liked rows: none is rated {contents.min_rating:g}; lower min_rating=")
