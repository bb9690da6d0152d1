"""A catalogue's files as the table `entries`: one row for each item, with its id as text and its listing date."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from distrib.console import logger
from distrib.data.catalog.catalog import ID
from distrib.data.catalog.listing import add_listing_dates, find_listing
from distrib.data.catalog.usage import ItemUsage
from distrib.data.database import Database, identifier, literal
from distrib.data.ids import TEXT, codes_of, exact_codes
from distrib.data.logs import drops, names, times
from distrib.data.logs.cells import typed
from distrib.data.logs.columns import HINTS, IGNORED, unnesting
from distrib.data.logs.readers import Reader
from distrib.data.logs.relation import Relation
from distrib.data.logs.sources import find_sources
from distrib.data.logs.unclear import Unclear, typed_option
from distrib.data.prepare_options import Columns, SplitOptions
from distrib.errors import UserError

HEADER_NAMES = ["id", "title", "name", "description", "category", "categories", "genres", "tags", "brand", "price"]
ID_NAMES = {"id"}.union(*names.USUAL_NAMES["item"])
PROPERTY = re.compile(r"\b(property|attribute|key|field|feature)\b")


def read_entries(
    database: Database,
    options: SplitOptions,
    item_ids: pa.Array,
    item_column: str,
    usage: ItemUsage | None,
    schema: dict[str, Any],
    kinds: Mapping[str, str],
) -> dict[str, int]:
    """Returns what was dropped, and adds to `schema` how the files were read: `id`, `listed` and `time_format`.

    `schema` and the columns' `kinds` are those of the catalogue that this one adds to, or empty.
    """
    name, expected, is_first = f"catalog={options.catalog}", schema.get("id", item_column), not schema
    reader = Reader(database, dataclasses.replace(options, columns=Columns(), format=None), "catalog_encoding")
    named = [expected, options.catalog_id, options.catalog_listed, *(options.catalog_kinds or ()), *kinds]
    reader.named, reader.joins_lists = [*filter(None, named), *HEADER_NAMES], True
    sources = find_sources(str(options.catalog))
    relation = reader.together(sources, name, "catalog_select", options.catalog_select, if_it_fits=not is_first)
    if relation is None or not relation.sample:
        raise UserError(f"{name} has no rows")
    firsts = pa.nulls(len(item_ids), pa.int64()) if usage is None or usage.first_times is None else usage.first_times
    database.store("logged", pa.table({"id": item_ids.cast(TEXT), "first": firsts}))
    spellings = {_letters(each): each for each in kinds}
    own = {each: each if each in kinds else spellings.get(_letters(each), each) for each in relation.kinds}
    new = [each for each in relation.flat if own[each] not in kinds]
    id = options.catalog_id and relation.named("catalog_id", options.catalog_id)
    id = id or _id_column(relation, expected, new, is_first)
    dropped = _keep_one_row_an_item(relation, id, options)
    unread = relation.over("FROM unread")
    _check_ids(unread, id, item_ids, item_column, None if options.columns.item else usage, is_first)

    def column(each: str) -> str:
        # A column that the run has keeps its type, however this file's few cells look.
        is_open = "INT" in kinds.get(own[each], "INT") or unread.kinds[each] in ("JSON", "BLOB")
        cell = typed(unread, each, most_keys=0) if is_open else identifier(each)
        return f"{'NULL::VARCHAR' if cell == 'NULL' else cell} AS {identifier(own[each])}"

    # The ids keep their place, as an option may name a column by its number.
    columns = ", ".join(ID if each == id else column(each) for each in own)
    database.run(f"CREATE TABLE entries AS SELECT {columns} FROM unread AS source; DROP TABLE unread")
    entries, listed = relation.over("FROM entries"), schema.get("listed")
    order = schema.get("time_format") or (options.time_format if options.time_format in times.ORDERS else None)
    if options.catalog_listed is None and not listed:
        listed = find_listing(entries, [each for each in new if each != id], order)
    elif is_first and options.catalog_listed not in (None, IGNORED):
        listed = entries.named("catalog_listed", options.catalog_listed)
    order, dropped["unreadable_date"] = add_listing_dates(entries, listed if listed in entries.kinds else None, order)
    schema |= {"id": schema.get("id", id), "listed": listed, "time_format": order}
    return dropped


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower()) or name


def _id_column(relation: Relation, expected: str, own: list[str], is_first: bool) -> str:
    """The one of its `own` columns that holds the log's ids. Names break ties, and decide for a file of new items."""
    same = [name for name in own if _letters(name).removesuffix("id") == _letters(expected).removesuffix("id")]
    if same and not is_first:
        return same[0]
    usual = list(dict.fromkeys(same + [name for name in own if names.plain(name) in ID_NAMES]))
    usual = usual if relation.has_header else own[:1]
    held = {name: _share_held(relation, name) for name in usual}
    if max(held.values(), default=0) < 0.9:
        held |= {name: share for name in own if name not in held and (share := _share_held(relation, name)) > 0.5}
    for name in () if any(held.values()) else (name for name in relation.kinds if name not in relation.flat):
        word = f"SELECT unnest(regexp_extract_all({identifier(name)}::VARCHAR, $$[^\"',:\\s[\\]{{}}]+$$)) AS word"
        if is_first and _share_held(relation.over(f"{word} FROM ({relation.query})"), "word") > 0.5:
            problem = f"{relation.name}: the log's item ids are inside the lists or records of {name!r}"
            raise Unclear(problem, typed_option("catalog_select", unnesting(name, "catalog")))
    if not own or not (held or is_first):
        raise UserError(f"{relation.name} has no column of ids, such as {expected!r}, among {relation.listed}")
    best = [name for name in held if held[name] >= 0.9 * max(held.values())]
    # Any column of small numbers may hold a log's ids by chance.
    is_chance = best and usual and names.mostly(str.isdecimal, relation.sampled(best[0]))
    if best and best[0] not in usual and (len(best) > 1 or is_chance):
        best += [name for name in usual if held[name]]
        problem = f"{relation.name}: the log's item ids could be in {' or '.join(map(repr, best))}"
        raise Unclear(problem, *(f"catalog_id={relation.spelt(name)}" for name in best))
    return (best or own)[0]


def _share_held(relation: Relation, name: str) -> float:
    """How many of the log's ids a column has in any form, of as many as it could have."""
    bare = "regexp_replace(lower(trim({}::VARCHAR)), '^0+\\B|[.]0+$', '', 'g')".format
    cells = relation.over(f"SELECT {bare(identifier(name))} AS cell FROM ({relation.query})")
    held = f"count(DISTINCT cell) FILTER (cell IN (SELECT {bare('id')} FROM logged))"
    return cells.row(f"{held} / greatest(1, least(count(*), (SELECT count(*) FROM logged)))")[0]


def _keep_one_row_an_item(relation: Relation, id: str, options: SplitOptions) -> dict[str, int]:
    """Makes the table `unread`, and counts the rows that it leaves out."""
    database, column = relation.database, identifier(id)
    # Joined files repeat their header, and a spreadsheet may end in a sum.
    markers = ", ".join(map(literal, ["", drops.NULL_MARKER, id, "Total", "TOTAL", *(options.missing or ())]))
    others = {name: identifier(name) for name in relation.kinds if name != id}
    # A space around a cell would keep it from meeting a condition.
    cells = "".join(f", {'trim' * (relation.kinds[name] == 'VARCHAR')}({own}) AS {own}" for name, own in others.items())
    rows = f"SELECT {relation.text(id)} AS {ID}{cells} FROM ({relation.query})"
    database.replace("unread", f"FROM ({rows}) WHERE coalesce(trim({ID}), '') NOT IN ({markers})")
    drops.check_ids(database, f"(SELECT {ID} AS item_id, 0 AS file FROM unread)", "item", [relation.name])
    kept, items = database.row(f"SELECT count(*), count(DISTINCT {ID}) FROM unread")
    if kept > items:
        database.replace("unread", "SELECT DISTINCT * FROM unread")
    repeated = f"SELECT {ID}, count(*) FROM unread GROUP BY 1 HAVING count(*) > 1 ORDER BY 1 LIMIT 1"
    for item, count in database.rows(repeated) if kept > items else ():
        source = f"({options.catalog_select.rstrip('; ')})" if options.catalog_select else "catalog"
        query, hint = f"SELECT min(COLUMNS(*)) FROM {source}", "it keeps the least of an item's cells in each column"
        if len(others) == 1:
            query = "SELECT {0}, list({2}) AS {2} FROM {1}".format(column, source, *others.values())
            hint = "it makes a list of an item's cells"
        elif (value := relation.find("value")) and (keys := [name for name in others if names.says(PROPERTY, name)]):
            query = f"PIVOT {source} ON {identifier(keys[0])} USING min({identifier(value)})"
            hint = "it makes a column of each property"
        problem = f"{relation.name} has the repeated id {item[:60]!r} in {count:,} rows that differ"
        raise Unclear(problem, typed_option("catalog_select", f"{query} GROUP BY {column}"), hint=hint)
    dropped = {"missing_id": relation.row("count(*)")[0] - kept, "copy": kept - items}
    if any(dropped.values()):
        counts = f"{dropped['missing_id']:,} with no {id!r}, and {dropped['copy']:,} that repeat another exactly"
        logger.info(f"Note: some rows of the catalogue are left out: {counts}")
    return dropped


def _check_ids(rows: Relation, id: str, item_ids: pa.Array, column: str, usage: ItemUsage | None, first: bool) -> None:
    ids = rows.database.table(f"SELECT {ID} FROM unread ORDER BY 1")[0].combine_chunks().cast(TEXT)
    name, known, has_entry = rows.name, item_ids.cast(TEXT), np.zeros(len(item_ids) + 1, bool)
    codes, loose = exact_codes(known, ids), codes_of(known, ids, loosely=True)
    has_entry[codes] = has_entry[-1] = True
    for place in np.flatnonzero((codes < 0) & ~has_entry[loose])[:1]:
        example = f"{ids[place].as_py()[:60]!r} for {known[loose[place]].as_py()[:60]!r}"
        raise UserError(f"{name} writes its ids in another form than the log, such as {example}; write them alike")
    # Amazon's reviews have both asin and parent_asin, and its catalogue the second.
    others = [own for own in (usage.log_columns if usage else ()) if own != column and _letters(own) == _letters(id)]
    if others and has_entry.mean() < 0.95 and (HINTS["item"].search(_letters(id)) or _letters(id) in ID_NAMES - {"id"}):
        problem = f"{name} lacks {np.count_nonzero(~has_entry):,} of the items in the log's {column!r}"
        choices = [typed_option("columns.item", each) for each in [others[0], column][: 1 + (codes >= 0).any()]]
        raise Unclear(f"{problem}, and the log has its {id!r} too", *choices)
    if first and not (codes >= 0).any():
        own, logged = (", ".join(repr(id[:40]) for id in each[:3].to_pylist()) for each in (ids, known))
        raise UserError(
            f"{name} has no item in common with the log: its ids are such as {own}, and the log's such as {logged}; "
            "catalog_id= names the column of ids, and catalog_select= can rewrite them"
        )
