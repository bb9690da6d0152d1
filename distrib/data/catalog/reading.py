"""A catalogue's files as the table `entries`: one row for each item, with its id as text and its listing date."""

import dataclasses
import re
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from distrib.data.database import Database, identifier, literal
from distrib.data.ids import TEXT, codes_of
from distrib.data.logs import names, oddities, times
from distrib.data.logs.drops import NULL_MARKER
from distrib.data.logs.log import is_one_name
from distrib.data.logs.readers import Reader
from distrib.data.logs.relation import NESTED, Relation
from distrib.data.logs.sources import find_sources
from distrib.data.logs.time_column import holds_times
from distrib.data.logs.unclear import Unclear
from distrib.data.logs.where import typed
from distrib.data.prepare_options import Columns, SplitOptions
from distrib.errors import UserError

ID, LISTED = '"popshift id"', '"popshift listed"'
HEADER_NAMES = ["id", "title", "name", "description", "category", "categories", "genres", "tags", "brand", "price"]
# From the surest name of the day that an item could first be had, to the least sure.
LISTING_NAMES = [
    re.compile(r"\blist|availab|launch|on ?sale|first|added|\blive"),
    re.compile(r"creat|publi|posted|upload|start|introduc|\bfrom\b|since"),
    re.compile(r"releas|premiere"),
]
DATE_WORD = re.compile(r"\b(date|datetime|timestamp|ts|at)\b")
LATER_DATES = re.compile(r"\b(updat|modif|last|end|expir|until|to\b|delist|unlist|discont|delet|export|sync|as of)")


class Entries(NamedTuple):
    id_column: str
    listed_column: str | None
    time_format: str | None


def read_entries(
    database: Database, options: SplitOptions, item_ids: pa.Array, item_column: str, earlier: Entries | None
) -> Entries:
    """`item_ids` and `item_column` are the log's. `earlier` says how the catalogue that this one adds to was read."""
    assert options.catalog
    id_column = _stage(database, options, item_ids, earlier.id_column if earlier else item_column)
    relation = Relation(database, options.catalog, "FROM unread")
    own = [name for name in relation.kinds if identifier(name) != ID and name != id_column]
    listed = earlier.listed_column if earlier and earlier.listed_column in own else _listing_column(relation, own)
    columns = "".join(f", {_typed(relation, name)} AS {identifier(name)}" for name in own)
    database.replace("entries", f"SELECT {ID}{columns} FROM unread AS source")
    database.run("DROP TABLE unread")
    time_format = _add_listing_dates(database, options, listed, earlier.time_format if earlier else None)
    return Entries(id_column, listed, time_format)


def _stage(database: Database, options: SplitOptions, item_ids: pa.Array, item_column: str) -> str:
    """Makes the table `unread` of all files' rows, and returns the name of their ids."""
    name, folder, id_column = str(options.catalog), database.scratch / "catalog", ""
    reader = Reader(database, dataclasses.replace(options, columns=Columns(), format=None))
    reader.named, reader.joins_lists = [item_column, *HEADER_NAMES], True
    folder.mkdir()
    for number, source in enumerate(find_sources(name)):
        with reader.open(source) as opened:
            if opened and opened.sample:
                relation = opened
                own = _id_column(relation, item_ids, id_column or item_column)
                id_column = id_column or own
                rows = f"SELECT {relation.text(own)} AS {ID}, * EXCLUDE ({identifier(own)}) FROM ({relation.query})"
                database.run(f"COPY ({rows}) TO {literal(folder / f'{number:09}.parquet')}")
    if not id_column:
        raise UserError(f"catalog={name} has no rows")
    parts = f"read_parquet({database.path(folder, '/*.parquet')}, hive_partitioning = false, union_by_name = true)"
    markers = ", ".join(map(literal, ["", NULL_MARKER, id_column, *(options.missing or ())]))
    database.replace("unread", f"FROM {parts} WHERE coalesce(trim({ID}), '') NOT IN ({markers})")
    for path in folder.iterdir():
        path.unlink()
    folder.rmdir()
    oddities.check_ids(database, f"(SELECT {ID} AS item_id, 0 AS file FROM unread)", "item", [name])
    repeated = f"SELECT {ID}, count(*), count(*) OVER () FROM unread GROUP BY {ID} HAVING count(*) > 1 ORDER BY 1"
    for id, rows, ids in database.rows(f"{repeated} LIMIT 1"):
        others = f", and {ids - 1:,} more ids are repeated" if ids > 1 else ""
        raise UserError(f"catalog={name} has the repeated id {id[:60]!r} in {rows:,} rows{others}; give each item one")
    return id_column


def _id_column(relation: Relation, item_ids: pa.Array, item_column: str) -> str:
    """The column that is named as the log's, or else the likely one that has most of the log's ids."""
    own = [name for name, kind in relation.kinds.items() if not NESTED.match(kind)]
    if not relation.has_header or not own:
        return next(iter(relation.kinds))
    if same := [name for name in own if names.plain(name) == names.plain(item_column)]:
        return same[0]
    usual = {"id"}.union(*names.USUAL_NAMES["item"])
    likely = [name for name in own if names.plain(name) in usual or is_one_name(name, item_column)] or own[:1]
    return max(likely, key=lambda name: np.count_nonzero(codes_of(item_ids, relation.sampled(name), True) >= 0))


def _typed(relation: Relation, name: str) -> str:
    """A column as `items_where` sees it."""
    if relation.kinds[name] != "JSON":
        column = typed(relation, name)
        return "NULL::VARCHAR" if column == "NULL" else column
    column = identifier(name)
    shapes = relation.database.rows(f"SELECT DISTINCT json_structure({column})::VARCHAR FROM ({relation.query})")
    found = {shape for (shape,) in shapes if shape and shape.strip('[]"') != "NULL"}
    if found and found <= {'["DOUBLE"]', '["BIGINT"]', '["UBIGINT"]'}:
        return column + ("::DOUBLE[]" if '["DOUBLE"]' in found else "::BIGINT[]")
    return f"from_json({column}, '[\"VARCHAR\"]')" if found == {'["VARCHAR"]'} else f"{column}::VARCHAR"


def _listing_column(relation: Relation, columns: list[str]) -> str | None:
    spaced = {name: " ".join(names.words_of(name)) for name in columns}
    dated = []
    for name, words in spaced.items():
        if NESTED.match(relation.kinds[name]) or LATER_DATES.search(words):
            continue
        # Only the new items may have a date. A column that is named as one must hold dates, or they would be ignored.
        query = f"SELECT {identifier(name)} FROM ({relation.query}) WHERE {identifier(name)}::VARCHAR <> ''"
        filled = Relation(relation.database, relation.name, query)
        is_named = DATE_WORD.search(words) and any(pattern.search(words) for pattern in LISTING_NAMES)
        if filled.sample and (is_named or holds_times(filled, name)):
            dated.append(name)
    # Barcodes look like epoch times, so a column needs some such name.
    ranks = [[name for name in dated if pattern.search(spaced[name])] for pattern in [*LISTING_NAMES, DATE_WORD]]
    ranks.append([name for name in dated if relation.kinds[name].startswith(("DATE", "TIMESTAMP"))])
    found = ["listed_at"] if "listed_at" in dated else next(filter(None, ranks), [])
    if len(found) > 1:
        raise UserError(
            f"catalog={relation.name}: the listing date could be {' or '.join(map(repr, found))}; "
            "name the right one listed_at"
        )
    return found[0] if found else None


def _add_listing_dates(database: Database, options: SplitOptions, column: str | None, order: str | None) -> str | None:
    """Returns the day-month order that the dates have settled."""
    if column is None:
        database.run(f"ALTER TABLE entries ADD COLUMN {LISTED} BIGINT")
        return order
    name = f"catalog={options.catalog}"
    settled: dict[str, str] = {}
    order = order or (options.time_format if options.time_format in times.ORDERS else None)
    staged = times.time_columns(Relation(database, name, "FROM entries"), column, None)
    rows = f"(SELECT {ID}, true AS chosen, {', '.join(f'{sql} AS {key}' for key, sql in staged.items())} FROM entries)"
    try:
        database.replace("listings", times.with_times(database, rows, order, name, settled).query)
    except Unclear as error:
        raise UserError(f"{error.problem}; write {column!r} as 2024-01-31") from error
    blanks = ", ".join(map(literal, names.BLANKS))
    cell = "coalesce(written, whole::VARCHAR)"
    unread = f"SELECT {ID}, {cell} FROM listings WHERE time IS NULL AND lower({cell}) NOT IN ({blanks}) ORDER BY 1"
    for id, text in database.rows(f"{unread} LIMIT 1"):
        raise UserError(
            f"{name}: the item {id[:60]!r} has the {column!r} {text[:60]!r}, which is no date from 1678 to 2261; "
            "fix it, or leave it empty"
        )
    database.replace("entries", f"SELECT entries.*, listings.time AS {LISTED} FROM entries JOIN listings USING ({ID})")
    database.run("DROP TABLE listings")
    return settled.get("time_format", order)


def check_id_forms(name: str, item_ids: pa.Array, ids: pa.Array, codes: np.ndarray, is_first: bool) -> None:
    """`ids` are the catalogue's, and `codes` their exact places among the log's."""
    known, has_entry = item_ids.cast(TEXT), np.zeros(len(item_ids) + 1, bool)
    has_entry[codes] = has_entry[-1] = True
    loose = codes_of(known, ids, loosely=True)
    for place in np.flatnonzero((codes < 0) & ~has_entry[loose])[:1]:
        raise UserError(
            f"catalog={name} writes its ids in another form than the log, such as {ids[place].as_py()[:60]!r} for "
            f"{known[loose[place]].as_py()[:60]!r}; write them alike"
        )
    if is_first and not (codes >= 0).any():
        own, others = (", ".join(repr(id[:40]) for id in each[:3].to_pylist()) for each in (ids, known))
        raise UserError(
            f"catalog={name} has no item in common with the log: its ids are such as {own}, and the log's such as "
            f"{others}; give its id column the name of the log's, with the same ids"
        )
