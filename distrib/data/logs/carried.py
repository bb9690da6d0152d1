"""More log for a dataset, read exactly as its first log was: for `update`, `evaluate` and `history=`."""

import dataclasses
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import duckdb
import pyarrow as pa
import pyarrow.compute as pc

from distrib.data.database import Database, identifier, open_database
from distrib.data.dataset import SIDES, Dataset, Side
from distrib.data.ids import codes_of, first_text_id, respelled
from distrib.data.logs import names
from distrib.data.logs.columns import IGNORED, ROLES, choose_columns, find_named, given_names
from distrib.data.logs.log import UNNAMED, Log, LogReader, is_one_name
from distrib.data.logs.relation import Relation
from distrib.data.logs.sources import Source, find_sources
from distrib.data.logs.unclear import Unclear
from distrib.data.prepare_options import Columns, SplitOptions
from distrib.errors import UserError

# `until` ended the first log, and what follows it is the next.
CARRIED_OPTIONS = ["seed", "where", "since", "repeats", "timezone", "time_format", "format", "encoding", "quote"]
CARRIED_OPTIONS += ["missing", "weights", "hits", "seen"]
NO_ROWS = """SELECT '' AS user_id, '' AS item_id, 0::BIGINT AS time, 0::FLOAT AS rating, 0::TINYINT AS part,
    1::FLOAT AS weight, true AS positive, true AS hit, true AS seen WHERE false"""


def carried_options(dataset: Dataset) -> SplitOptions:
    """How the first log was read, with what it settled and one day of log could not, such as the day-month order."""
    manifest = dataset.manifest
    recorded = manifest["options"] | manifest["settled"]
    return SplitOptions(
        split="none",
        columns=Columns(**{role: manifest["columns"].get(role, IGNORED) for role in ROLES}),
        min_rating=manifest["min_rating"],
        **{key: recorded[key] for key in CARRIED_OPTIONS if key in recorded},
    )


def read_next(database: Database, dataset: Dataset, location: str | pa.Table, catalog: str | None = None) -> Log:
    """Makes the view `log` of rows to add to the dataset, with ids spelt as it spells them. There may be none.

    The files of `catalog` are not the log's, though they lie in its folder.
    """
    with _without_options():
        log = _NextReader(database, dataset, location).read(catalog)
    database.run("ALTER VIEW log RENAME TO as_written")
    rows = "as_written"
    for side in SIDES:
        known = dataset.ids(side)
        written = database.table(f"SELECT DISTINCT {side}_id FROM as_written ORDER BY ALL")[0].combine_chunks()
        spelt = respelled(known, written)
        if pa.types.is_integer(known.type) and (text := first_text_id(spelt)) is not None:
            raise UserError(
                f"{_name_of(location)} has the {side} {text[:60]!r}, and the run's {side} ids are integers, which its "
                "outputs would no longer be; fix or remove such rows, or train a new run on the whole log"
            )
        changed = pa.table({"written": written, "spelt": spelt}).filter(pc.field("written") != pc.field("spelt"))
        if len(changed):
            database.store(f"respelt_{side}s", changed)
            rows = f"""(SELECT rows.* REPLACE (coalesce(spelt, {side}_id) AS {side}_id)
                FROM {rows} AS rows LEFT JOIN respelt_{side}s ON {side}_id = written)"""
            one, other = changed["written"][0].as_py(), changed["spelt"][0].as_py()
            log.notes.append(f"{len(changed):,} {side} ids are read in the run's form, such as {one!r} as {other!r}")
    database.run(f"CREATE VIEW log AS FROM {rows}")
    # The record stays that of the first log, so that no day changes how the next is read.
    first = dataset.manifest
    return dataclasses.replace(log, columns=first["columns"], settled=log.settled | first["settled"])


def read_more(dataset: Dataset, location: str | pa.Table) -> pa.Table:
    """Rows that the dataset has not seen, in their files' order. Only the user and the item are required.

    The columns are user_id and item_id as text, liked, weight, hit and seen, and time and rating if there are any.
    """
    options = carried_options(dataset)
    with (
        tempfile.TemporaryDirectory(prefix="popshift-") as scratch,
        open_database(Path(scratch), options.timezone) as database,
        _without_options(),
    ):
        database.run("SET preserve_insertion_order = true")
        log = _HistoryReader(database, dataset, location).read()
        liked = "positive"
        if log.has_ratings and options.min_rating is not None:
            liked += f" AND rating >= '{options.min_rating!r}'::DOUBLE::FLOAT"
        optional = "".join(f", {role}" for role in ("time", "rating") if role in log.columns)
        rows = database.table(f"SELECT user_id, item_id, {liked} AS liked, weight, hit, seen{optional} FROM log")
    for place, side in enumerate(SIDES):
        ids = rows[place].combine_chunks().dictionary_encode()
        # The visitor 007 must not get the list of the user 7.
        spelt = respelled(dataset.ids(side), ids.dictionary, loosely=side == "item")
        rows = rows.set_column(place, f"{side}_id", spelt.take(ids.indices))
    return rows


@contextmanager
def _without_options() -> Iterator[None]:
    try:
        yield
    except Unclear as error:
        raise UserError(f"{error.problem}; write it as the run's first log was, or train a new run") from error


def _name_of(location: str | pa.Table) -> str:
    return location if isinstance(location, str) else "the table"


class _NextReader(LogReader):
    is_first_log = False

    def __init__(self, database: Database, dataset: Dataset, location: str | pa.Table) -> None:
        super().__init__(database, _name_of(location), carried_options(dataset))
        self.dataset, self.location = dataset, location
        self.first_columns: dict[str, str] = dataset.manifest["columns"]
        self.first_names: list[str] = dataset.manifest["settled"].get("names", [])
        self.had_header = not all(map(UNNAMED.fullmatch, self.first_columns.values()))
        self.settled["time_unit"] = dataset.manifest["settled"].get("time_unit", "s")
        self.reader.named = given_names(self.options.columns) + self.first_names if self.had_header else []
        self.reader.guesses_header = self.had_header

    def read(self, catalog: str | None = None) -> Log:
        if isinstance(self.location, str):
            self.add_files([find_sources(self.location, catalog, may_be_empty=True)])
        elif len(self.location):
            self.database.connection.register("in_memory", self.location)
            self.add(self.name, Relation(self.database, self.name, "FROM in_memory"))
        if self.files:
            return self.finish()
        self.database.run(f"CREATE VIEW log AS {NO_ROWS}")
        has_weights = "weight" in self.first_columns or bool(self.options.weights)
        return Log(self.first_columns, {}, 0, {}, 0, self.files_skipped, [], has_weights)

    def add(self, origin: Source | str, relation: Relation, part: int = 0) -> None:
        if not relation.sample:
            return
        if self.had_header and not relation.has_header and len(relation.kinds) == len(self.first_names):
            named = f"FROM ({relation.query}) AS named({', '.join(map(identifier, self.first_names))})"
            relation = Relation(self.database, relation.name, named)
        super().add(origin, relation, part)

    def _choose_columns(self, relation: Relation) -> dict[str, str]:
        columns = choose_columns(relation, self._options_for(relation))
        for role in self.first_columns.keys() - columns.keys():
            raise UserError(f"{relation.name} has no {role} column, and the log that it continues has one")
        for side in SIDES:
            first, own = self.first_columns[side], columns[side]
            is_general = is_one_name(own, side) and names.plain(first) not in names.SESSIONS
            if not (is_general or is_one_name(first, own)):
                raise UserError(
                    f"{relation.name} has {own!r} where the run's log has {first!r}, so their {side}s may not be the "
                    "same; if they are, give the column that name"
                )
        return columns

    def _options_for(self, relation: Relation) -> SplitOptions:
        """Each role keeps its column where the file has that, and is otherwise looked for as in any log."""
        wanted: dict[str, str | None] = dict.fromkeys(ROLES, IGNORED)
        for role, name in self.first_columns.items():
            wanted[role] = find_named(relation, name) or find_named(relation, role)
        return dataclasses.replace(self.options, columns=Columns(**wanted))

    def _unknown(self, side: Side, ids: list[str]) -> list[str]:
        return ids and [id for id, code in zip(ids, codes_of(self.dataset.ids(side), ids), strict=True) if code < 0]


class _HistoryReader(_NextReader):
    """Applies what the first log's options say about the columns that a history has."""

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

    def _stage(self, relation: Relation, staged: dict[str, str]) -> None:
        condition = self.condition
        try:
            super()._stage(relation, staged)
        except UserError as error:
            if not (isinstance(error.__cause__, duckdb.BinderException) and "not found" in str(error.__cause__)):
                raise
            self.condition = None
            super()._stage(relation, staged)
            self.condition = condition
