"""A log's files, read into one view of clean rows, with every other row accounted for."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from math import isinf
from typing import Any

import duckdb
import pyarrow as pa

from distrib import console
from distrib.data.database import Database, identifier, literal
from distrib.data.dataset import SIDES, Side
from distrib.data.expressions import row_expression
from distrib.data.logs import cells, drops, events, names, times
from distrib.data.logs.columns import MIN_ROWS_TO_VARY, choose_columns
from distrib.data.logs.readers import Reader
from distrib.data.logs.relation import NUMERIC, Relation
from distrib.data.logs.sources import Source
from distrib.data.logs.unclear import Unclear
from distrib.data.prepare_options import LARGEST_VALUE, SplitOptions
from distrib.errors import UserError, first_line

# Building a dictionary of ids, only to find it too large, is a third of the time that writing takes.
SCRATCH_PARQUET = "(DICTIONARY_SIZE_LIMIT 100, PARQUET_VERSION v2)"


@dataclass
class Log:
    """Describes the view `log`.

    user_id, item_id    text
    time                0 where the log has none
    rating              NaN where the row has none
    part                the place of a given split
    positive            false for a return, a weight of 0, a dislike, or an unrated row among rated ones
    weight              below 0 for a return or a dislike event, and 0 for any other row that is not positive
    hit, seen           whether `hits=` and `seen=` name the row's event
    """

    columns: dict[str, str]
    settled: dict[str, Any]  # what the log itself decided about how it is read
    rows_read: int
    dropped: dict[str, int]
    files_read: int
    files_skipped: int
    notes: list[str] = field(default_factory=list)
    has_weights: bool = False
    events: str = ""  # a line about them

    @property
    def has_times(self) -> bool:
        return "time" in self.columns

    @property
    def has_ratings(self) -> bool:
        return "rating" in self.columns


class LogReader:
    """Copies each file's columns as Parquet, then cleans them all together."""

    is_first_log = True
    is_history = False

    def __init__(self, database: Database, name: str, options: SplitOptions) -> None:
        self.database = database
        self.name = name
        self.options = options
        self.reader = Reader(database, options)
        self.condition = options.where and row_expression(options.where, "where")
        times.check_time_format(database, options.time_format)
        events.check_options(options)
        dates = {"since": options.since, "until": options.until}
        self.bounds = {key: times.parse_date(database, key, text) for key, text in dates.items() if text}
        if len(self.bounds) == 2 and self.bounds["since"] >= self.bounds["until"]:
            raise UserError(f"since={options.since} is not before until={options.until}")
        self.copies = database.scratch / "copies"
        self.copies.mkdir()
        self.files: list[Source | str] = []
        self.files_skipped = 0
        self.columns: dict[str, str] = {}
        self.settled: dict[str, Any] = {}
        # For each side, the files that hold its ids as text, and whether each writes 7 as 7.0.
        self._text_files: dict[Side, dict[int, bool]] = {side: {} for side in SIDES}

    def add_files(self, parts: Sequence[Sequence[Source | pa.Table]]) -> None:
        wanted = [[source for source in sources if self._is_due(source)] for sources in parts]
        self.files_skipped = sum(map(len, parts)) - sum(map(len, wanted))
        with console.progress("Reading", sum(map(len, wanted)), "file") as bar:
            for part, sources in enumerate(wanted):
                if sql := self.options.select:
                    self.add(self.name, self.reader.together(sources, self.name, "select", sql, self.is_history), part)
                for source in () if sql else sources:
                    with self.reader.open(source) as relation:
                        self.add(source if isinstance(source, Source) else self.name, relation, part)
                    bar.update()
        self.settled |= self.reader.settled

    def add(self, origin: Source | str, relation: Relation | None, part: int) -> None:
        if relation is None:
            return
        if not self.files:
            self.settled["names"] = list(relation.kinds)
        columns, file = self._choose_columns(relation), len(self.files)
        # A few rows may not show that a column is the earlier files' events.
        if self.columns.get("event") in relation.flat:
            columns.setdefault("event", self.columns["event"])
        self._check_joins(relation.name, columns)
        row = {f"{side}_id": relation.text(columns[side]) for side in SIDES}
        row |= times.time_columns(relation, columns.get("time"), self.options.time_format)
        for role, numbers, kind in (("rating", cells.ratings, "FLOAT"), ("weight", cells.amounts, "DOUBLE")):
            number, text = (numbers(relation, name), identifier(name)) if (name := columns.get(role)) else ["NULL"] * 2
            row[role] = f"nullif(({number})::{kind}, 'NaN'::{kind})"
            row[f"{role}_text"] = f"CASE WHEN ({number}) IS NULL THEN trim({text}::VARCHAR) END"
        row["event"] = f"trim({relation.text(columns['event'])})" if "event" in columns else "NULL::VARCHAR"
        self._copy(relation, row | {"part": f"{part}::TINYINT", "file": str(file)})
        for side in SIDES:
            if not NUMERIC.match(relation.kinds[columns[side]]):
                has_floats = names.mostly(re.compile(r"-?[0-9]+\.0").fullmatch, relation.sampled(columns[side]), 1)
                self._text_files[side][file] = has_floats
        self.files.append(origin)

    def finish(self) -> Log:
        database, options, columns = self.database, self.options, self.columns
        if not self.files:
            cause = "has no partition between since= and until=" if self.files_skipped else "is empty"
            raise UserError(f"{self.name} {cause}")
        if self.bounds and "time" not in columns:
            raise UserError(f"{next(iter(self.bounds))}= needs times, and {self.name} has none; name columns.time=")
        rows = self._copied_rows()
        # Quantities that no option names count only in a log where they mark returns.
        has_returns = f"SELECT min(weight) < 0 AND countif(weight <> 0) > 0.99 * count(*) FROM {rows}"
        if "weight" in columns and not options.columns.weight and not database.value(has_returns):
            del columns["weight"]
        suspects = {side: drops.check_ids(database, rows, side, self.files) for side in SIDES if self._text_files[side]}
        reason = drops.reason_of(columns, self.bounds, options, self.is_first_log)
        rows = f"(SELECT *, {reason} AS reason FROM ({self._with_times(rows)}))"
        # A day may well be mostly anonymous, and `missing=` says that a log is.
        harmless = ["missing_user"] * (not self.is_first_log) + ["missing_user", "missing_item"] * bool(options.missing)
        account = drops.Account(database, rows)
        account.check(self.files, columns, harmless + ["unknown_event"] * self.is_history, options.where)
        found = self._survey_events(rows)
        database.run(f"CREATE VIEW log AS {self._clean_rows(rows, found)}")
        if self.is_first_log:
            self._check_amount(account, rows)
            found.check_first(self.name, columns.get("event", ""))
        for side, ids in suspects.items():
            if options.missing is None and (ids := self._unknown(side, ids)):
                drops.check_placeholders(database, side, ids, self.name)
        huge = f"SELECT weight FROM {rows} WHERE reason IS NULL AND abs(weight) > {LARGEST_VALUE} LIMIT 1"
        for (weight,) in database.rows(huge) if "weight" in columns else ():
            what = "infinite" if isinf(weight) else "too large"
            raise UserError(f"{self.name}: the weight {weight:g} in {columns['weight']!r} is {what}; mend such rows")
        counts = account.read, dict(account.dropped), len(self.files), self.files_skipped
        has_weights = "weight" in columns or bool(options.weights or found.undoing())
        notes = list(account.notes(self._place))
        return Log(columns, self.settled, *counts, notes, has_weights, str(found) * bool(found.rows))

    def _survey_events(self, rows: str) -> events.Events:
        if "event" not in self.columns:
            return events.Events(self.options, {}, [])
        kept, rated_before = f"{rows} WHERE reason IS NULL AND event <> ''", self.settled.get("rated_events", ())
        found = self.database.rows(f"SELECT event, count(*), count(rating) FROM {kept} GROUP BY 1 ORDER BY 2 DESC, 1")
        counts = {event: count for event, count, _ in found}
        unrated = [event for event, count, rated in found if 2 * rated < count and event not in rated_before]
        self.settled |= {"events": [*counts], "rated_events": sorted({*counts} - {*unrated})}
        return events.Events(self.options, counts, unrated)

    def _choose_columns(self, relation: Relation) -> dict[str, str]:
        return choose_columns(relation, self.options, is_first=True)

    def _unknown(self, side: Side, ids: list[str]) -> list[str]:
        """Those that no earlier log has shown to be ids."""
        return ids

    def _is_due(self, source: Source | pa.Table) -> bool:
        if not self.bounds or isinstance(source, pa.Table) or source.period is None:
            return True
        start, end = self.database.row(
            "SELECT " + ", ".join(f"epoch_us(TIMESTAMP '{edge}'::TIMESTAMPTZ)" for edge in source.period)
        )
        return end * 1000 > self.bounds.get("since", -(2**63)) and start * 1000 < self.bounds.get("until", 2**63)

    def _check_joins(self, file: str, columns: dict[str, str]) -> None:
        if not self.files:
            self.columns = columns
        for side in (side for side in SIDES if not is_one_name(columns[side], self.columns[side])):
            problem = f"{file} has {columns[side]!r} where {self.files[0]} has {self.columns[side]!r}"
            raise UserError(f"{problem}, so their {side}s may not be the same; give them one name")
        # These may be in some files only, unless an option needs them.
        optional = {"event", "weight"}
        self.columns |= {role: columns[role] for role in columns.keys() & optional}
        for role in (columns.keys() ^ self.columns.keys()) - optional:
            has, lacks = (file, self.files[0]) if role in columns else (self.files[0], file)
            raise Unclear(f"{has} has a {role} column and {lacks} has none", f"columns.{role}=none")

    def _copy(self, relation: Relation, row: dict[str, str]) -> None:
        target = f"{literal(self.copies / f'{len(self.files):09}.parquet')} {SCRATCH_PARQUET}"
        if condition := self.condition:
            # The condition sees the file's columns alone, whatever they are called.
            own = [name for name in relation.kinds if identifier(name)[1:-1].lower() in condition.lower()]
            own = [f", {cells.typed(relation, name)} AS {identifier(name)}" for name in own]
            packed = ", ".join(f"{name} := {value}" for name, value in row.items())
            chosen = f"""SELECT unnest("popshift row"), coalesce(({condition})::BOOLEAN, false) AS chosen
                FROM (SELECT struct_pack({packed}) AS "popshift row"{"".join(own)} FROM ({relation.query}) AS source)"""
            try:
                return self.database.run(f"COPY ({chosen}) TO {target}")
            except (duckdb.BinderException, duckdb.CatalogException, duckdb.ConversionException) as error:
                # A history need not have the columns that the condition names.
                if not (self.is_history and isinstance(error, duckdb.BinderException) and "not found" in str(error)):
                    problem = f"where= fails on {relation.name}, whose columns are {relation.listed}"
                    raise UserError(f"{problem}: {first_line(error)}") from error
        selected = ", ".join(f"{value} AS {name}" for name, value in row.items())
        self.database.run(f"COPY (SELECT {selected}, true AS chosen FROM ({relation.query})) TO {target}")

    def _copied_rows(self) -> str:
        rows = self.database.parquet(self.copies, "/*.parquet")
        for side, has_floats in self._text_files.items():
            # pandas writes a day's ids as 7.0 when one of them is missing. They are the other files' 7.
            if 0 < len(files := list(filter(has_floats.get, has_floats))) < len(self.files):
                whole = f"CASE WHEN list_contains({files}, file) THEN regexp_replace({side}_id, '[.]0$', '')"
                rows = f"(SELECT * REPLACE ({whole} ELSE {side}_id END AS {side}_id) FROM {rows})"
        return rows

    def _with_times(self, rows: str) -> str:
        if "time" not in self.columns:
            return f"SELECT *, 0::BIGINT AS time FROM {rows}"
        timed, is_parsed = times.with_times(self.database, rows, self.options.time_format, self.name, self.settled)
        if not is_parsed:
            return timed
        # The rows are read many times, and text is parsed only once.
        path = self.database.scratch / "timed.parquet"
        parsed = f"SELECT * REPLACE (CASE WHEN time IS NULL THEN written END AS written) FROM ({timed})"
        self.database.run(f"COPY ({parsed}) TO {literal(path)} {SCRATCH_PARQUET}")
        for copy in self.copies.iterdir():
            copy.unlink()
        return f"FROM {self.database.parquet(path)}"

    def _clean_rows(self, rows: str, found: events.Events) -> str:
        options, columns = self.options, self.columns
        weight = found.weight("coalesce(rows.weight, 0)" if "weight" in columns else "1")
        positive = f"{weight} > 0 AND NOT {events.is_among(found.negative)}" + " AND reason IS NULL" * self.is_history
        if "rating" in columns:
            is_label = names.best_named([columns["rating"]], names.LABELS) and options.min_rating is None
            # Among events that are all unrated, a rating is as rare in any of them as in a log without events.
            unrated = events.is_among(found.unrated if len(found.rows) > 1 or not self.is_first_log else ())
            positive += " AND coalesce(rating > 0, false)" if is_label else f" AND (rating IS NOT NULL OR {unrated})"
        # A history's user has seen the item, whatever else in the row cannot be read.
        seen_only = " OR regexp_matches(reason, '_(time|rating|weight)$')" * self.is_history
        return f"""SELECT user_id, item_id, coalesce(time, 0) AS time, coalesce(rating, 'NaN')::FLOAT AS rating, part,
                CASE WHEN {positive} THEN {weight} ELSE least({weight}, 0) END::FLOAT AS weight, {positive} AS positive,
                {events.is_among(options.hits)} AS hit, {events.is_among(options.seen)} AS seen
            FROM {rows} AS rows WHERE reason IS NULL{seen_only}"""

    def _check_amount(self, account: drops.Account, rows: str) -> None:
        if not account.read:
            raise UserError(f"{self.name} has no rows")
        if not (kept := account.read - account.dropped.total()) and account.dropped.keys() <= {*drops.FILTERS}:
            raise UserError(f"{' and '.join(f'{key}=' for key in account.dropped)} left none of {account.read:,} rows")
        first = f"SELECT item_id FROM {rows} WHERE item_id <> '' LIMIT 1"
        other = f"SELECT 1 FROM {rows} WHERE item_id <> ({first}) LIMIT 1"
        if kept >= MIN_ROWS_TO_VARY and not self.database.rows(other):
            raise UserError(f"{self.name} has only one item in {self.columns['item']!r}; name another columns.item=")
        is_open = "rating" in self.columns and self.options.min_rating is None
        if is_open and 2 * self.database.value(f"SELECT count(*) - count(rating) FROM {rows}") > kept:
            unrated, usual = self.database.row(
                "SELECT countif(isnan(rating) AND NOT positive), avg(rating) FILTER (isfinite(rating)) FROM log"
            )
            if 2 * unrated > kept:
                problem = f"{self.name}: {unrated:,} of {kept:,} rows have no {self.columns['rating']!r}"
                choices = ["columns.rating=none", *[f"min_rating={(usual or 0) // 1:g}"] * (usual is not None)]
                raise Unclear(f"{problem}, and could be liked or only seen", *choices, hint="none likes every row")

    def _place(self, file: int, cells: Sequence[str]) -> str:
        origin = self.files[file]
        line = self.reader.line_with(origin, cells) if isinstance(origin, Source) else None
        return f"{origin}, line {line}" if line else str(origin)


def is_one_name(one: str, other: str) -> bool:
    """`user`, `userId` and a column without a name may hold the same ids."""
    spellings = {names.plain(name).removesuffix("id") for name in (one, other)}
    return len(spellings) == 1 or any(map(names.UNNAMED.fullmatch, spellings))
