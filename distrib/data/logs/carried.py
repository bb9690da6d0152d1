"""More log for a dataset, read exactly as its first log was: for `update`, `evaluate` and `history=`."""

import dataclasses
from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distrib.console import logger
from distrib.data.database import Database, identifier, scratch_database
from distrib.data.dataset import NANOSECONDS, SIDES, Dataset, Side
from distrib.data.ids import codes_of, respelled
from distrib.data.logs import events, names, times
from distrib.data.logs.columns import IGNORED, ROLES, choose_columns, given_names
from distrib.data.logs.log import Log, LogReader, is_one_name
from distrib.data.logs.readers import TABLE
from distrib.data.logs.relation import Relation
from distrib.data.logs.sources import Source, find_sources
from distrib.data.logs.unclear import without_options
from distrib.data.prepare_options import Columns, SplitOptions
from distrib.errors import UserError

# `until` ended the first log, and what follows it is the next.
CARRIED_OPTIONS = ["seed", "where", "since", "repeats", "timezone", "time_format", "format", "encoding", "quote"]
CARRIED_OPTIONS += ["missing", "weights", "hits", "seen", "select"]
CARRIED_OPTIONS += ["catalog_select", "catalog_listed", "catalog_encoding"]
ADVICE = "write it as the run's first log was, or train a new run"
NO_ROWS = """SELECT '' AS user_id, '' AS item_id, 0::BIGINT AS time, 0::FLOAT AS rating, 0::TINYINT AS part,
    1::FLOAT AS weight, true AS positive, true AS hit, true AS seen WHERE false"""


def carried_options(dataset: Dataset, weights: dict[str, float] | None = None) -> SplitOptions:
    """How the first log was read, with what it settled and one day of log could not, such as the day-month order.

    `weights` adds events to the first log's, or weighs them anew.
    """
    manifest = dataset.manifest
    recorded = manifest["options"] | manifest["settled"]
    if weights:
        if "event" not in manifest["columns"] or not (dataset.has_weights or set(weights.values()) <= {0, 1}):
            raise UserError("this run was trained without weights=, so it can only keep an event (1) or skip it (0)")
        alike = {event: float(not events.is_negative(event)) for event in recorded.get("events", ())}
        recorded["weights"] = (recorded.get("weights") or alike) | weights
    return SplitOptions(
        split="none",
        columns=Columns(**{role: manifest["columns"].get(role, IGNORED) for role in ROLES}),
        min_rating=manifest["min_rating"],
        **{key: recorded[key] for key in CARRIED_OPTIONS if key in recorded},
    )


def read_next(
    database: Database,
    dataset: Dataset,
    location: str | pa.Table | None,
    options: SplitOptions | None = None,
    is_exact: Callable[[pa.Array], np.ndarray] | None = None,
) -> Log:
    """Makes the view `log` of rows to add to the dataset, with ids spelt as it spells them. There may be none.

    `options` are the carried ones. The files of their catalogue are not the log's, though they lie in its folder.
    `is_exact` marks users who are no other spelling of the dataset's, as they were its own before it forgot them.
    """
    with without_options(ADVICE):
        log = _NextReader(database, dataset, location, options or carried_options(dataset)).read()
    database.run("ALTER VIEW log RENAME TO as_written")
    # Once an export has changed the ids' case, a catch-up holds both forms.
    rows, first, any_case = "as_written", dataset.manifest, [*dataset.manifest["settled"].get("any_case", ())]
    for side in SIDES:
        known = dataset.ids(side)
        written = database.table(f"SELECT DISTINCT {side}_id FROM as_written ORDER BY ALL")[0].combine_chunks()
        spelt = respelled(known, written, any_case=side in any_case)
        written = written.cast(spelt.type)
        if is_exact and side == "user" and not pa.types.is_integer(known.type) and spelt != written:
            spelt = pc.if_else(is_exact(written), written, spelt)
        if pc.any(pc.and_(pc.not_equal(spelt, written), pc.equal(*map(pc.utf8_lower, (spelt, written))))).as_py():
            any_case.append(side)
        if is_exact and side == "user" and side in any_case:
            for cased in (pc.utf8_lower(written), pc.utf8_upper(written)):
                spelt = pc.if_else(is_exact(cased) & (codes_of(known, spelt) < 0), cased, spelt)
        changed = pa.table({"written": written, "spelt": spelt}).filter(pc.field("written") != pc.field("spelt"))
        if len(changed):
            database.store(f"respelt_{side}s", changed)
            rows = f"""(SELECT rows.* REPLACE (coalesce(spelt, {side}_id) AS {side}_id)
                FROM {rows} AS rows LEFT JOIN respelt_{side}s ON {side}_id = written)"""
            one, other = changed["written"][0].as_py(), changed["spelt"][0].as_py()
            log.notes.append(f"{len(changed):,} {side} ids are read in the run's form, such as {one!r} as {other!r}")
    database.run(f"CREATE VIEW log AS FROM {rows}")
    # The record stays that of the first log, so that no day changes how the next is read.
    settled = log.settled | first["settled"] | {"any_case": sorted({*any_case})}
    return dataclasses.replace(log, columns=first["columns"], settled=settled)


def read_more(dataset: Dataset, location: str | pa.Table) -> pa.Table:
    """Rows that the dataset has not seen, in their files' order. Only the user and the item are required.

    The columns are user_id and item_id as text, liked, weight, hit and seen, and time and rating if there are any.
    """
    options = carried_options(dataset)
    with scratch_database(options.timezone) as database, without_options(ADVICE):
        log = _HistoryReader(database, dataset, location, options).read()
        if faults := {reason: count for reason, count in log.dropped.items() if reason not in ("where", "since")}:
            counts = ", ".join(f"{count:,} {reason.replace('_', ' ')}" for reason, count in faults.items())
            lines = [f"history: {sum(faults.values()):,} of {log.rows_read:,} rows are not liked: {counts}."]
            logger.info("\nNote: ".join(lines + log.notes))
        liked = "positive"
        if log.has_ratings and options.min_rating is not None:
            liked += f" AND NOT rating < '{options.min_rating!r}'::DOUBLE::FLOAT"
        optional = "".join(f", {role}" for role in ("time", "rating") if role in log.columns)
        rows = database.table(f"SELECT user_id, item_id, {liked} AS liked, weight, hit, seen{optional} FROM log")
    for place, side in enumerate(SIDES):
        ids = rows[place].combine_chunks().dictionary_encode()
        # The visitor 007 must not get the list of the user 7.
        spelt = respelled(dataset.ids(side), ids.dictionary, loosely=side == "item")
        rows = rows.set_column(place, f"{side}_id", spelt.take(ids.indices))
    return rows


class _NextReader(LogReader):
    is_first_log = False

    def __init__(self, database: Database, dataset: Dataset, location: str | pa.Table | None, options: SplitOptions):
        super().__init__(database, location if isinstance(location, str) else TABLE, options)
        self.dataset, self.location, first = dataset, location, dataset.manifest["settled"]
        self.first_columns: dict[str, str] = dataset.manifest["columns"]
        self.first_names: list[str] = first.get("names", [])
        self.had_header = not all(map(names.UNNAMED.fullmatch, self.first_columns.values()))
        ends = [end for _, end in dataset.manifest["time_spans"].values()]
        self.is_dated = max(ends, default=0) > times.LIKELY_SECONDS[0] * NANOSECONDS
        self.settled["time_unit"] = times.DATED if self.is_dated else first.get("time_unit", "s")
        self.settled["rated_events"] = first.get("rated_events", [])
        if not options.select:
            self.reader.named = given_names(options.columns) + self.first_names if self.had_header else []
            self.reader.guesses_header = self.had_header

    def read(self) -> Log:
        if isinstance(location := self.location, str):
            self.add_files([find_sources(location, self.options.catalog, may_be_empty=True)])
        elif location is not None:
            self.add_files([[location]])
        if not self.files:
            self.database.run(f"CREATE VIEW log AS {NO_ROWS}")
            return Log(self.first_columns, {}, 0, {}, 0, self.files_skipped, [], self.dataset.has_weights)
        log = dataclasses.replace(self.finish(), has_weights=self.dataset.has_weights)
        known = self.options.weights or self.dataset.manifest["settled"].get("events")
        if known and (new := [event for event in self.settled.get("events", ()) if event not in known]):
            log.notes.append(f"the first log had no {events.listed(new)}; weights= can give such events the weight 0")
        in_1970 = f"SELECT avg((time BETWEEN 0 AND {365 * 86400 * NANOSECONDS})::INTEGER) > 0.5 FROM log"
        if self.is_dated and log.has_times and self.database.value(in_1970):
            raise UserError(f"{self.name}: the times in {log.columns['time']!r} would be in 1970; {ADVICE}")
        return log

    def add(self, origin: Source | str, relation: Relation | None, part: int) -> None:
        if relation is None or not relation.sample:
            return
        if self.had_header and not relation.has_header and len(relation.kinds) == len(self.first_names):
            header = ", ".join(map(identifier, self.first_names))
            relation = relation.over(f"FROM ({relation.query}) AS named({header})")
        super().add(origin, relation, part)

    def _choose_columns(self, relation: Relation) -> dict[str, str]:
        columns = choose_columns(relation, self._options_for(relation))
        is_needed = any(map(events.is_negative, self.dataset.manifest["settled"].get("events", ())))
        for role in self.first_columns.keys() - columns.keys() - {"" if is_needed else "event"}:
            raise UserError(f"{relation.name} has no {role} column, and the log that it continues has one")
        for side in SIDES:
            first, own = self.first_columns[side], columns[side]
            is_general = is_one_name(own, side) and names.plain(first) not in names.SESSIONS
            if not (is_general or is_one_name(first, own)):
                problem = f"{relation.name} has {own!r} where the run's log has {first!r}, so their {side}s may not be"
                raise UserError(f"{problem} the same; if they are, give the column that name")
        return columns

    def _options_for(self, relation: Relation) -> SplitOptions:
        """Each role keeps its column where the file has that, and is otherwise looked for as in any log."""
        wanted: dict[str, str | None] = dict.fromkeys(ROLES, IGNORED)
        for role, name in self.first_columns.items():
            wanted[role] = relation.find(name) or relation.find(role)
        return dataclasses.replace(self.options, columns=Columns(**wanted))

    def _unknown(self, side: Side, ids: list[str]) -> list[str]:
        return ids and [id for id, code in zip(ids, codes_of(self.dataset.ids(side), ids), strict=True) if code < 0]


class _HistoryReader(_NextReader):
    """Applies what the first log's options say about the columns that a history has."""

    is_history = True

    def _choose_columns(self, relation: Relation) -> dict[str, str]:
        options = self._options_for(relation)
        if not relation.has_header and len(relation.kinds) < len(self.first_names or self.first_columns):
            absent = {role: IGNORED for role in ROLES if role not in self.first_columns}
            options = dataclasses.replace(options, columns=Columns(**absent))
        if not options.columns.event and not names.best_named(list(relation.kinds), names.USUAL_NAMES["event"]):
            self.options = dataclasses.replace(self.options, weights=None, hits=None, seen=None)
            options = dataclasses.replace(options, weights=None, hits=None, seen=None)
        columns = choose_columns(relation, options)
        if "time" not in columns:
            self.bounds = {}
        return columns
