"""A log's files, read into one view of clean rows, with every other row accounted for."""

import re
from dataclasses import dataclass, field
from functools import cache

import duckdb

from distrib import console
from distrib.data.database import Database, first_line, identifier, literal
from distrib.data.dataset import SIDES
from distrib.data.limits import MAX_ID_BYTES
from distrib.data.logs import times
from distrib.data.logs.columns import Rows, choose_columns, plain
from distrib.data.logs.readers import Reader, Relation
from distrib.data.logs.sources import Source
from distrib.data.logs.where import filter_condition, typed_columns
from distrib.data.prepare_options import SplitOptions
from distrib.errors import UserError

SAMPLE_ROWS = 1000
# Building a dictionary of ids, only to find it too large, is a third of the time that writing takes.
SCRATCH_PARQUET = "(DICTIONARY_SIZE_LIMIT 100)"
HARMLESS_DROPS = ("where", "since", "until", "repeated_header")
MISSING_VALUES = "('', 'na', 'n/a', 'nan', 'null', 'none', 'nat', '\\n')"
# The largest whole number up to which a float type holds them all.
EXACT_FLOATS = {"FLOAT": 2**24, "DOUBLE": 2**53}


@dataclass
class Log:
    """Describes the view `log`: user_id and item_id as text, time, rating, and `part`, the place of a given split."""

    columns: dict[str, str]
    settled: dict[str, str]  # options that the log itself decided
    rows_read: int
    dropped: dict[str, int]
    files_read: int
    files_skipped: int
    notes: list[str] = field(default_factory=list)

    @property
    def has_times(self) -> bool:
        return "time" in self.columns

    @property
    def has_ratings(self) -> bool:
        return "rating" in self.columns


class LogReader:
    """Stages each file's four columns as Parquet, then cleans them all together."""

    def __init__(self, database: Database, name: str, options: SplitOptions) -> None:
        self.database = database
        self.name = name
        self.options = options
        self.reader = Reader(database, options)
        self.condition = filter_condition(options.where)
        times.check_time_format(database, options.time_format)
        self.bounds = {
            key: times.parse_date(database, key, text)
            for key, text in (("since", options.since), ("until", options.until))
            if text
        }
        if len(self.bounds) == 2 and self.bounds["since"] >= self.bounds["until"]:
            raise UserError(f"since={options.since} is not before until={options.until}")
        self.staging = database.scratch / "staged"
        self.staging.mkdir()
        self.files: list[Source | str] = []
        self.files_skipped = 0
        self.columns: dict[str, str] = {}
        self.settled: dict[str, str] = {}

    def add_files(self, parts: list[list[Source]]) -> None:
        wanted = [(part, source) for part, sources in enumerate(parts) for source in sources if self._is_due(source)]
        self.files_skipped = sum(map(len, parts)) - len(wanted)
        with console.progress("Reading", len(wanted), "file") as bar:
            for part, source in wanted:
                with self.reader.open(source) as relation:
                    if relation:
                        self.add(source, _with_partition(self.database, relation, source), part)
                bar.update()
        self.settled |= {"format": "lists"} if self.reader.has_seen_lists else {}

    def add(self, origin: Source | str, relation: Relation, part: int = 0) -> None:
        database, file = self.database, str(origin)
        kinds = {name: kind for name, kind, *_ in database.rows(f"DESCRIBE {relation.query}")}

        @cache
        def sample() -> Rows:
            return database.rows(f"SELECT COLUMNS(*)::VARCHAR FROM ({relation.query}) LIMIT {SAMPLE_ROWS}")

        columns = choose_columns(file, list(kinds), relation.has_header, self.options.columns, sample)
        self._check_joins(file, columns)
        selected = [f"{id_text(database, file, relation, columns[side], kinds)} AS {side}_id" for side in SIDES]
        selected.append(self._time(file, columns.get("time"), kinds))
        rating = identifier(columns["rating"]) if "rating" in columns else "NULL"
        is_number = re.search("INT|FLOAT|DOUBLE|DECIMAL|BOOLEAN", kinds.get(columns.get("rating", ""), ""))
        text = f"trim({rating}::VARCHAR)"
        number = rating if is_number else f"replace({text}, ',', '.')"
        stars = f"TRY_CAST(TRY_CAST({number} AS DOUBLE) AS FLOAT)"
        selected.append(f"CASE WHEN isfinite({stars}) THEN {stars} + 0 END AS rating")
        selected.append(f"CASE WHEN NOT coalesce(isfinite({stars}), false) THEN {text} END AS rating_text")
        chosen = "true"
        if self.condition:
            chosen = self._chosen(file, relation, kinds)
        staged = self.staging / f"{len(self.files)}.parquet"
        database.run(
            f"""COPY (SELECT {", ".join(selected)}, {chosen} AS chosen, {part}::TINYINT AS part,
                {len(self.files)} AS file FROM ({relation.query}) AS source) TO {literal(staged)} {SCRATCH_PARQUET}"""
        )
        self.files.append(origin)

    def finish(self) -> Log:
        database = self.database
        if not self.files:
            cause = "has no partition between since= and until=" if self.files_skipped else "is empty"
            raise UserError(f"{self.name} {cause}")
        if self.bounds and "time" not in self.columns:
            raise UserError(f"{next(iter(self.bounds))}= needs times, and {self.name} has none; name columns.time=")
        staged = f"read_parquet({database.path(self.staging, '/*.parquet')}, hive_partitioning = false)"
        self._check_id_lengths(staged)
        timed = f"SELECT *, 0::BIGINT AS time FROM {staged}"
        if "time" in self.columns:
            timed, order = times.with_times(database, staged, self.options.time_format, self.name)
            self.settled |= {"time_format": order} if order else {}
        judged = database.scratch / "judged.parquet"
        database.run(
            f"""COPY (SELECT user_id, item_id, time, coalesce(rating, 0)::FLOAT AS rating, part, file,
                    {self._reason()} AS reason,
                    CASE WHEN time IS NULL THEN coalesce(written, whole::VARCHAR) ELSE rating_text END AS example
                FROM ({timed})) TO {literal(judged)} {SCRATCH_PARQUET}"""
        )
        for path in self.staging.iterdir():
            path.unlink()
        rows = f"read_parquet({database.path(judged)}, hive_partitioning = false)"
        database.run(f"CREATE VIEW log AS SELECT user_id, item_id, time, rating, part FROM {rows} WHERE reason IS NULL")
        return self._account(rows)

    def _is_due(self, source: Source) -> bool:
        if not self.bounds or source.period is None:
            return True
        start, end = self.database.row(
            "SELECT " + ", ".join(f"epoch_us(TIMESTAMP '{edge}'::TIMESTAMPTZ)" for edge in source.period)
        )
        return end * 1000 > self.bounds.get("since", -(2**63)) and start * 1000 < self.bounds.get("until", 2**63)

    def _check_joins(self, file: str, columns: dict[str, str]) -> None:
        if not self.files:
            self.columns = columns
        for side in ("user", "item"):
            names = {plain(name).removesuffix("id") for name in (columns[side], self.columns[side])}
            if len(names) > 1 and not any(re.fullmatch(r"column\d+", name) for name in names):
                raise UserError(
                    f"{file} has {columns[side]!r} where {self.files[0]} has {self.columns[side]!r}, so their "
                    f"{side}s may not be the same; give them one name"
                )
        for role in ("time", "rating"):
            if (role in columns) != (role in self.columns):
                has, lacks = (file, self.files[0]) if role in columns else (self.files[0], file)
                raise UserError(f"{has} has a {role} column and {lacks} has none; add columns.{role}=none to ignore it")

    def _time(self, file: str, name: str | None, kinds: dict[str, str]) -> str:
        column, kind = (identifier(name), kinds[name]) if name else ("NULL", "BIGINT")
        staged = times.staged_columns(column, kind, self.options.time_format)
        if staged is None:
            raise UserError(f"{file}: {name!r} holds {kind}, not times; name another columns.time=, or none")
        return staged

    def _chosen(self, file: str, relation: Relation, kinds: dict[str, str]) -> str:
        assert self.condition
        typed = typed_columns(self.database, relation.query, kinds, self.condition)
        chosen = f"(SELECT coalesce(({self.condition})::BOOLEAN, false) FROM (SELECT {typed}))"
        try:
            self.database.run(f"SELECT count(*) FILTER ({chosen}) FROM ({relation.query}) AS source")
        except (duckdb.BinderException, duckdb.CatalogException, duckdb.ConversionException) as error:
            columns = ", ".join(kinds)
            raise UserError(f"where= fails on {file}, whose columns are {columns}: {first_line(error)}") from error
        return chosen

    def _check_id_lengths(self, staged: str) -> None:
        for side in ("user", "item"):
            query = f"SELECT file, {side}_id[:20] FROM {staged} WHERE strlen({side}_id) > {MAX_ID_BYTES} LIMIT 1"
            for file, start in self.database.rows(query):
                limit = f"the limit of {MAX_ID_BYTES:,} bytes"
                raise UserError(f"{self.files[file]}: the {side} id that begins {start!r} is longer than {limit}")

    def _reason(self) -> str:
        """Why a row is dropped. The user's filters come first, so that rows they do not want are never faults."""
        tests = {"where": "NOT chosen"}
        tests |= {key: f"time {'<' if key == 'since' else '>='} {bound}" for key, bound in self.bounds.items()}
        tests |= {f"missing_{side}": f"coalesce(trim({side}_id), '') = ''" for side in ("user", "item")}
        # Files that were joined end to end repeat their header.
        tests["repeated_header"] = " AND ".join(
            f"{side}_id = {literal(self.columns[side])}" for side in ("user", "item")
        )
        tests["missing_time"] = f"time IS NULL AND lower(coalesce(written, whole::VARCHAR, '')) IN {MISSING_VALUES}"
        tests["unreadable_time"] = "time IS NULL"
        if "rating" in self.columns:
            tests["missing_rating"] = f"rating IS NULL AND lower(coalesce(rating_text, '')) IN {MISSING_VALUES}"
            tests["unreadable_rating"] = "rating IS NULL"
        return f"CASE {' '.join(f'WHEN {test} THEN {literal(reason)}' for reason, test in tests.items())} END"

    def _place(self, file: int, cells: list[str]) -> str:
        origin = self.files[file]
        line = self.reader.line_with(origin, cells) if isinstance(origin, Source) else None
        return f"{origin}, line {line}" if line else str(origin)

    def _account(self, rows: str) -> Log:
        log = Log(self.columns, self.settled, 0, {}, len(self.files), self.files_skipped)
        tally = self.database.rows(
            f"""SELECT file, reason, count(*), min([example, user_id, item_id]) FILTER (reason LIKE 'unreadable%')
            FROM {rows} GROUP BY ALL ORDER BY ALL"""
        )
        wanted, faults = [0] * len(self.files), [0] * len(self.files)
        worst: dict[int, tuple[int, str, str]] = {}
        for file, reason, count, example in tally:
            log.rows_read += count
            wanted[file] += 0 if reason in HARMLESS_DROPS else count
            if reason is None:
                continue
            shown = f", such as {example[0][:60]!r}" if example else ""
            if example and reason not in log.dropped:
                problem = f"the {reason.removeprefix('unreadable_')} {example[0][:60]!r} cannot be read"
                log.notes.append(f"{self._place(file, example)}: {problem}; such rows are dropped")
            log.dropped[reason] = log.dropped.get(reason, 0) + count
            if reason not in HARMLESS_DROPS:
                faults[file] += count
                worst[file] = max(worst.get(file, (0, "", "")), (count, reason, shown))
        for file, (_, reason, shown) in sorted(worst.items(), key=lambda entry: -entry[1][0]):
            state, role = reason.split("_")
            # One file of unreadable values is a fault in that file, however good the others are.
            if 2 * sum(faults) > sum(wanted) or (state == "unreadable" and 2 * faults[file] > wanted[file]):
                advice = {
                    "time": ", give time_format=, or add columns.time=none",
                    "rating": ", or add columns.rating=none",
                }
                raise UserError(
                    f"{self.files[file]}: {faults[file]:,} of {wanted[file]:,} rows cannot be used: the {role} in "
                    f"{self.columns[role]!r} is {state}{shown}; name another columns.{role}={advice.get(role, '')}"
                )
        if not log.rows_read:
            raise UserError(f"{self.name} has no rows")
        if not sum(wanted):
            raise UserError(f"{' and '.join(f'{key}=' for key in log.dropped)} left none of {log.rows_read:,} rows")
        return log


def id_text(database: Database, file: str, relation: Relation, name: str, kinds: dict[str, str]) -> str:
    """SQL for a column of ids as text."""
    column, kind = identifier(name), kinds[name]
    if re.search(r"\]$|^(STRUCT|MAP|UNION|JSON)", kind):
        raise UserError(f"{file}: {name!r} holds lists or records, not ids; write one row for each pair")
    if kind not in EXACT_FLOATS:
        return f"{column}::VARCHAR"
    # pandas turns integer ids into floats when one is missing.
    inexact = f"NOT isnan({column}) AND ({column} <> trunc({column}) OR abs({column}) >= {EXACT_FLOATS[kind]})"
    for (value,) in database.rows(f"SELECT {column} FROM ({relation.query}) WHERE {inexact} LIMIT 1"):
        raise UserError(f"{file}: {name!r} holds floats such as {value!r}, which cannot be exact ids; save it as text")
    return f"TRY_CAST({column} AS BIGINT)::VARCHAR"


def _with_partition(database: Database, relation: Relation, source: Source) -> Relation:
    """Adds the columns that the file's Hive folders stand for."""
    if not source.partition or not relation.has_header:
        return relation
    own = {name.lower() for name, *_ in database.rows(f"DESCRIBE {relation.query}")}
    added = [
        f"{literal(value)}::VARCHAR AS {identifier(key)}"
        for key, value in source.partition.items()
        if key.lower() not in own
    ]
    return Relation(f"SELECT {', '.join(['*', *added])} FROM ({relation.query})")
