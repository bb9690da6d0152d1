"""`popshift prepare`: a log in, a dataset out."""

import shutil
from collections.abc import Callable, Sequence

import numpy as np

from distrib import console, files
from distrib.console import logger
from distrib.data.blocks import Block, Piles, take
from distrib.data.catalog.usage import ItemUsage
from distrib.data.database import Database, open_database
from distrib.data.dataset import EVERYDAY_SPLITS, SIDES, Dataset, Side
from distrib.data.logs import drops
from distrib.data.logs.log import Log, LogReader
from distrib.data.logs.ratings import rating_scale
from distrib.data.logs.sources import Source, find_sources, given_splits, input_signature
from distrib.data.logs.times import parse_date
from distrib.data.preparation import coding, pairs, room, settle, splits
from distrib.data.preparation.assemble import Assembly, log_entries
from distrib.data.preparation.periods import Periods, split_periods
from distrib.data.preparation.settle import Contents, Settling
from distrib.data.preparation.summary import summarize
from distrib.data.preparation.writer import in_final_order
from distrib.data.prepare_options import PrepareOptions, SplitOptions
from distrib.errors import UserError

__all__ = ["PrepareOptions", "build_dataset", "input_signature", "prepare"]

# The rating scale of a larger log is taken from a sample of its users.
_MOST_RATERS = 500_000


def prepare(
    options: PrepareOptions, check_times: Callable[[bool], None] | None = None, periods: Periods | None = None
) -> Dataset:
    """`check_times` learns whether the log has times as soon as that is known, and may refuse it."""
    sources = find_sources(options.input, apart=options.catalog)
    given = {} if periods else _given_parts(sources, options)
    parts = list(given.values()) or [sources]

    def read(reader: LogReader) -> None:
        room.check_for_files(reader.database.scratch, [source for part in parts for source in part], options)
        reader.add_files(parts)
        if check_times:
            check_times("time" in reader.columns)

    out, inputs = files.location_of(options.out), [*map(str, sources)]
    return build_dataset(options.input, read, list(given), out, options.overwrite, options, periods, inputs)


def build_dataset(
    name: str,
    read: Callable[[LogReader], None],
    given: list[str],
    out: files.Location,
    overwrite: bool,
    options: SplitOptions,
    periods: Periods | None = None,
    inputs: Sequence[str] = (),
) -> Dataset:
    """`read` hands the log to the reader. `given` names its parts, if it comes already split."""
    with files.drafted_folder(out, "dataset", overwrite, [*inputs, options.catalog]) as folder:
        scratch = folder.parent
        with open_database(scratch / "log", options.timezone) as database:
            cuts = _check_options(database, options, bool(given), periods)
            start = parse_date(database, "start", periods.start) if periods and periods.start else None
            if options.split == "last":
                database.run("SET preserve_insertion_order = true")
            reader = LogReader(database, name, options)
            read(reader)
            rule = "given" if given else options.split or ("temporal" if "time" in reader.columns else "random")
            log = reader.finish()
            logger.info("Columns: " + ", ".join(f"{role}={column}" for role, column in log.columns.items()))
            if log.events:
                logger.info(log.events)
            _check_log(name, log, rule, options, periods)
            room.check_for_rows(scratch, log)
            ids = coding.encode_ids(database)
            for note in [*log.notes, *drops.oddities(database)]:
                logger.info(f"Note: {note}")
            if rule == "last":
                splits.set_ties_apart(database)
            piles = coding.load_rows(database, log, scratch)
        shutil.rmtree(scratch / "log")
        contents = Contents(
            rule=rule,
            splits=given,
            has_times=log.has_times,
            has_ratings=log.has_ratings,
            has_weights=log.has_weights,
            has_amounts="weight" in log.columns,
            weighs_hits=bool(options.weights and options.hits),
            repeats=options.repeats,
            seed=options.seed,
            is_bounded=rule in EVERYDAY_SPLITS,
        )
        with piles, console.progress("Splitting", 3, "step") as bar:
            limits = settle.sort_and_mark_strays(piles, contents)
            bar.update()
            unsplit = splits.Unsplit(piles, lambda: settle.ordinary_rows(piles, limits), ids, options, cuts, scratch)
            cuts = None if given else _split(unsplit, log, contents, periods, start)
            bar.update()
            settling = _settle(piles, log, contents, options, {side: len(ids[side]) for side in SIDES}, bool(periods))
            bar.close()
            assembly = Assembly(folder, contents, ids, settling.firsts)
            if options.catalog:
                usage = ItemUsage.of(piles, assembly.codes["item"], log.has_times, log.settled["names"])
                assembly.add_catalog(options, log.columns["item"], None, usage)
            assembly.write_part(contents.splits, in_final_order(piles, assembly.codes, contents, scratch))
        manifest = assembly.finish() | log_entries(log, options)
        manifest["bounds"] = _bounds(contents, cuts)
        assert manifest["rows_read"] == sum(manifest["rows"].values()) + sum(manifest["dropped"].values())
        files.write_json(folder / "manifest.json", manifest)
    dataset = Dataset(out)
    logger.info(summarize(dataset))
    return dataset


def _split(log: splits.Unsplit, read: Log, contents: Contents, periods: Periods | None, start: int | None) -> list[int]:
    """Sets each row's split, and applies `min_count`. Returns the cuts, if they are times."""
    min_count, sizes = log.options.min_count, {side: len(log.ids[side]) for side in SIDES}

    def keep_core(place: int) -> None:
        """Of the split at `place`, among the rows up to its end."""
        cores.append(pairs.core_of(lambda: (_pairs_until(rows, place) for rows in log.piles), sizes, min_count))
        if not cores[-1]["user"].any():
            raise UserError(f"min_count={min_count} leaves no rows to train on; lower it")

    def in_core(rows: Block) -> np.ndarray:
        kept = np.zeros(len(rows["user"]), bool)
        for place, core in enumerate(cores):
            kept |= (rows["split"] == place) & core["user"][rows["user"]] & core["item"][rows["item"]]
        return kept

    cores: list[dict[Side, np.ndarray]] = []
    if min_count > 1 and contents.rule != "temporal":
        keep_core(0)
        read.dropped["min_count"] = log.piles.keep(in_core)
    splitting = split_periods(log, periods, start) if periods else splits.RULES[contents.rule](log)
    contents.splits = splitting.names
    log.piles.update(lambda rows: rows | {"split": splitting.place(rows)})
    if periods:
        read.dropped["after_the_periods"] = log.piles.keep(lambda rows: rows["split"] < len(splitting.names))
    if min_count > 1 and contents.rule == "temporal":
        for place in range(len(splitting.names)):
            keep_core(place)
        read.dropped["min_count"] = log.piles.keep(in_core)
    return splitting.cuts


def _settle(
    piles: Piles, log: Log, contents: Contents, options: SplitOptions, sizes: dict[Side, int], has_periods: bool
) -> Settling:
    if log.has_ratings:
        rated = [_ratings_by_user(rows, contents, sizes["user"] // _MOST_RATERS + 1) for rows in piles]
        users, ratings, counts = map(np.concatenate, zip(*rated, strict=True))
        contents.min_rating, contents.top_rating = rating_scale(
            users,
            ratings,
            counts,
            column=log.columns["rating"],
            min_rating=options.min_rating,
            everyday=contents.is_bounded,
        )
    settling = Settling(contents, range(len(contents.splits)), sizes)
    settling.run(piles)
    log.dropped["duplicate"] = settling.duplicates
    # A backtest's period may fall on a day when the shop is shut.
    for place, name in enumerate(contents.splits[: 2 if has_periods else None]):
        if not settling.rows[place]:
            advice = {
                "given": "its files have no usable row",
                "last": "no user has three rows",
                "temporal": "the log has too few distinct times for these ratios= or cuts=; try split=random",
            }.get(contents.rule, "the log is too small or too even for it; try another split=")
            advice = "lower min_count=" if log.dropped.get("min_count") else advice
            raise UserError(f"split={contents.rule} leaves {name} empty: {advice}")
        if not settling.liked_rows[place] and contents.min_rating is not None:
            raise UserError(f"{name} is empty of liked rows: none is rated {contents.min_rating:g}; lower min_rating=")
        if not settling.liked_rows[place]:
            raise UserError(f"{name} is empty of liked rows: each is a return, has no weight or is a flood's")
    return settling


def _ratings_by_user(rows: Block, contents: Contents, stride: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each distinct user and rating, and its rows. On an everyday split, only train's."""
    kept = rows["liked"] & ~np.isnan(rows["rating"]) & ((rows["split"] == 0) | (not contents.is_bounded))
    kept &= stride == 1 or rows["user"] % stride == 0
    keys = rows["user"][kept].astype(np.int64) << 32 | rows["rating"][kept].view(np.uint32)
    keys, counts = np.unique(keys, return_counts=True)
    return keys >> 32, keys.astype(np.uint32).view(np.float32), counts


def _bounds(contents: Contents, cuts: list[int] | None) -> dict[str, list[int]]:
    if not cuts or not (span := contents.span):
        return {}
    edges = [span[0], *cuts, max(span[1], cuts[-1]) + 1]
    return {name: edges[place : place + 2] for place, name in enumerate(contents.splits)}


def _pairs_until(rows: Block, place: int) -> Block:
    return pairs.distinct_pairs(take({side: rows[side] for side in SIDES}, rows["split"] <= place))


def _given_parts(sources: list[Source], options: PrepareOptions) -> dict[str, list[Source]]:
    """The files of each split, or nothing if the log is to be split here."""
    if options.split not in (None, "given"):
        return {}
    parts = given_splits(sources, insisted=options.split == "given")
    missing = [name for name, found in parts.items() if not found]
    if options.split is None and (not parts["train"] or sum(map(bool, parts.values())) < 2):
        return {}
    if missing:
        raise UserError(
            f"split=given needs train*, val* and test* files, and {options.input} has none for {missing[0]}; "
            "add it, or pool the files with split=temporal or split=random"
        )
    return parts


def _check_options(
    database: Database, options: SplitOptions, is_given: bool, periods: Periods | None
) -> list[int] | None:
    """Returns the times of `cuts=`."""
    has_ratios = options.ratios != SplitOptions().ratios
    if periods and (has_ratios or options.cuts or options.split not in (None, "temporal")):
        raise UserError("a backtest is cut by periods=, every= and start=; drop split=, ratios= and cuts=")
    if len(options.ratios) != 3 or min(options.ratios) <= 0:
        raise UserError("ratios= takes three positive numbers, for train, valid and test, such as [8,1,1]")
    if options.seen and options.repeats:
        raise UserError(
            "seen= names the events that keep an item out of a list, and repeats=true keeps none out; drop one"
        )
    if is_given and options.min_count > 1:
        raise UserError("a given split is never filtered again; drop min_count=, or choose another split=")
    if has_ratios and (is_given or options.split not in (None, "temporal", "random")):
        raise UserError(f"split={options.split or 'given'} has fixed sizes; drop ratios=")
    if options.cuts is None:
        return None
    if is_given or options.split not in (None, "temporal") or has_ratios:
        raise UserError("cuts= goes with split=temporal, in place of ratios=")
    cuts = [parse_date(database, "cuts", text) for text in options.cuts]
    if len(cuts) != 2 or cuts[0] >= cuts[1]:
        raise UserError("cuts= takes two rising dates, where valid and test begin, such as [2024-05-01,2024-06-01]")
    return cuts


def _check_log(name: str, log: Log, rule: str, options: SplitOptions, periods: Periods | None) -> None:
    if not log.has_times and periods:
        raise UserError(f"a backtest needs times, and {name} has none; name their column with columns.time=")
    if not log.has_times and (rule in splits.NEED_TIMES or options.cuts):
        needs = "cuts=" if options.cuts else f"split={rule}"
        raise UserError(f"{needs} needs times, and {name} has none; name columns.time=, or use split=random")
    if not log.has_ratings and options.min_rating is not None:
        raise UserError(f"min_rating= needs ratings, and {name} has none; name columns.rating=")
