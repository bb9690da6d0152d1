"""A catalogue's files as the table `entries`: one row for each item, with its id as text and its listing date."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from distrib.console import logger
from distrib.data.catalog.listing import ID, add_listing_dates, find_listing
from distrib.data.catalog.usage import ItemUsage
from distrib.data.database import Database, identifier, literal
from distrib.data.ids import TEXT, codes_of, exact_codes
from distrib.data.logs import names, oddities, times
from distrib.data.logs.columns import HINTS, IGNORED
from distrib.data.logs.drops import NULL_MARKER
from distrib.data.logs.readers import Reader
from distrib.data.logs.relation import NESTED, Relation
from distrib.data.logs.sources import find_sources
from distrib.data.logs.unclear import Unclear, typed_option
from distrib.data.logs.where import typed
from distrib.data.prepare_options import Columns, SplitOptions
from distrib.errors import UserError

HEADER_NAMES = ["id", "title", "name", "description", "category", "categories", "genres", "tags", "brand", "price"]
ID_NAMES = {"id"}.union(*names.USUAL_NAMES["item"])


def read_entries(
    database: Database,
    options: SplitOptions,
    item_ids: pa.Array,
    item_column: str,
    usage: ItemUsage | None,
    earlier: Mapping[str, Any],
    earlier_kinds: Mapping[str, str],
) -> dict[str, Any]:
    """Returns how the files were read: `id`, `listed`, `time_format`, and what was `dropped`.

    `item_ids` and `item_column` are the log's. `earlier` says the same of the catalogue that this one adds to, if any.
    """
    name, expected = f"catalog={options.catalog}", earlier.get("id", item_column)
    reader = Reader(database, dataclasses.replace(options, columns=Columns(), format=None))
    named = [expected, options.catalog_id, options.catalog_listed, *(options.catalog_kinds or ()), *earlier_kinds]
    reader.named, reader.joins_lists = [*filter(None, named), *HEADER_NAMES], True
    sources = find_sources(str(options.catalog))
    relation = reader.together(sources, name, "catalog_select", options.catalog_select, if_it_fits=bool(earlier))
    if relation is None or not relation.sample:
        raise UserError(f"{name} has no rows")
    firsts = pa.nulls(len(item_ids), pa.int64()) if usage is None or usage.first_times is None else usage.first_times
    database.store("logged", pa.table({"id": item_ids.cast(TEXT), "first": firsts}))
    id = named_column(relation, "catalog_id", options.catalog_id) or _id_column(relation, expected, bool(earlier))
    dropped = _keep_one_row_an_item(relation, id, options)
    _check_ids(database, name, id, item_ids, item_column, None if options.columns.item else usage, bool(earlier))

    unread, spellings = Relation(database, name, "FROM unread"), {_letters(each): each for each in earlier_kinds}
    own = {each: each if each in earlier_kinds else spellings.get(_letters(each), each) for each in relation.kinds}
    del own[id]
    columns = ""
    for each, to in own.items():
        # A column that the run has keeps its type, however this file's few cells look.
        is_open = "INT" in earlier_kinds.get(to, "INT") or unread.kinds[each] in ("JSON", "BLOB")
        cell = typed(unread, each, most_keys=0) if is_open else identifier(each)
        columns += f", {'NULL::VARCHAR' if cell == 'NULL' else cell} AS {identifier(to)}"
    database.replace("entries", f"SELECT {ID}{columns} FROM unread AS source")
    database.run("DROP TABLE unread")

    entries = Relation(database, name, f"SELECT * EXCLUDE ({ID}) FROM entries" if own else "FROM entries")
    order = earlier.get("time_format") or (options.time_format if options.time_format in times.ORDERS else None)
    listed = earlier.get("listed") if earlier.get("listed") in entries.kinds else None
    if options.catalog_listed is None and not earlier.get("listed"):
        listed = find_listing(entries, [each for each in own.values() if each not in earlier_kinds], order)
    elif options.catalog_listed != IGNORED and not earlier:
        listed = named_column(relation, "catalog_listed", options.catalog_listed, but=id)
    order, dropped["unreadable_date"] = add_listing_dates(entries, listed, order)
    return {
        "id": earlier.get("id", id),
        "listed": earlier.get("listed") or listed,
        "time_format": order,
        "dropped": dropped,
    }


def named_column(relation: Relation, key: str, name: str | None, but: str = "") -> str | None:
    if name and relation.find(name) in (None, but):
        raise UserError(f"{relation.name}: there is no column {name!r} for {key}= among {relation.listed}")
    return name and relation.find(name)


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower()) or name


def _id_column(relation: Relation, expected: str, is_later: bool) -> str:
    """The column that holds the log's ids. Names break ties, and decide for a later file of new items."""
    own = [name for name, kind in relation.kinds.items() if not NESTED.match(kind)] or list(relation.kinds)
    same = [name for name in own if _letters(name).removesuffix("id") == _letters(expected).removesuffix("id")]
    usual = list(dict.fromkeys(same + [name for name in own if names.plain(name) in ID_NAMES]))
    usual = usual if relation.has_header or (is_later and same) else own[:1]
    if is_later:
        return (usual or own)[0]
    held = {name: _share_held(relation, name) for name in usual}
    if max(held.values(), default=0) < 0.9:
        held |= {name: share for name in own if name not in held and (share := _share_held(relation, name)) > 0.5}
    best = [name for name in held if held[name] >= 0.9 * max(held.values())]
    if not best or best[0] in usual:
        return (best or own)[0]
    # Any column of small numbers may hold a log's ids by chance.
    if len(best) > 1 or (usual and names.mostly(str.isdecimal, relation.sampled(best[0]))):
        best += [name for name in usual if held[name]]
        problem = f"{relation.name}: the log's item ids could be in {' or '.join(map(repr, best))}"
        raise Unclear(problem, *(f"catalog_id={relation.spelt(name)}" for name in best))
    return best[0]


def _share_held(relation: Relation, name: str) -> float:
    """How many of the log's ids a column has in any form, of as many as it could have."""
    cell, id = (
        f"regexp_replace(lower(trim({each}::VARCHAR)), '^0+\\B|[.]0+$', '', 'g')" for each in (identifier(name), "id")
    )
    return relation.database.value(
        f"""SELECT count(DISTINCT cell) FILTER (cell IN (SELECT {id} FROM logged))
            / least(count(*), (SELECT count(*) FROM logged)) FROM (SELECT {cell} AS cell FROM ({relation.query}))"""
    )


def _keep_one_row_an_item(relation: Relation, id: str, options: SplitOptions) -> dict[str, int]:
    """Makes the table `unread`, and counts the rows that it leaves out."""
    database, column = relation.database, identifier(id)
    # Joined files repeat their header, and a spreadsheet may end in a sum.
    markers = ", ".join(map(literal, ["", NULL_MARKER, id, "Total", "TOTAL", *(options.missing or ())]))
    rows = f"SELECT {relation.text(id)} AS {ID}, * EXCLUDE ({column}) FROM ({relation.query})"
    database.replace("unread", f"FROM ({rows}) WHERE coalesce(trim({ID}), '') NOT IN ({markers})")
    oddities.check_ids(database, f"(SELECT {ID} AS item_id, 0 AS file FROM unread)", "item", [relation.name])
    kept, items = database.row(f"SELECT count(*), count(DISTINCT {ID}) FROM unread")
    if kept > items:
        database.replace("unread", "SELECT DISTINCT * FROM unread")
    repeated = f"SELECT {ID}, count(*) FROM unread GROUP BY 1 HAVING count(*) > 1 ORDER BY 1 LIMIT 1"
    for item, count in database.rows(repeated) if kept > items else ():
        source = f"({options.catalog_select.rstrip('; ')})" if options.catalog_select else "catalog"
        query, hint = f"SELECT DISTINCT ON ({column}) * FROM {source} ORDER BY ALL", "it keeps one row of each"
        if (value := relation.find("value")) and (
            key := names.best_named(list(relation.kinds), [{"property", "attribute", "key"}])
        ):
            query = f"PIVOT {source} ON {identifier(key[0])} USING min({identifier(value)}) GROUP BY {column}"
            hint = "it makes a column of each property"
        problem = f"{relation.name} has the repeated id {item[:60]!r} in {count:,} rows that differ"
        raise Unclear(problem, typed_option("catalog_select", query), hint=hint)
    dropped = {"missing_id": database.value(f"SELECT count(*) FROM ({relation.query})") - kept, "copy": kept - items}
    if any(dropped.values()):
        counts = f"{dropped['missing_id']:,} with no {id!r}, and {dropped['copy']:,} that repeat another exactly"
        logger.info(f"Note: some rows of the catalogue are left out: {counts}")
    return dropped


def _check_ids(
    database: Database,
    name: str,
    id: str,
    item_ids: pa.Array,
    item_column: str,
    usage: ItemUsage | None,
    is_later: bool,
) -> None:
    ids = database.table(f"SELECT {ID} FROM unread ORDER BY 1")[0].combine_chunks().cast(TEXT)
    known, has_entry = item_ids.cast(TEXT), np.zeros(len(item_ids) + 1, bool)
    codes, loose = exact_codes(known, ids), codes_of(known, ids, loosely=True)
    has_entry[codes] = has_entry[-1] = True
    for place in np.flatnonzero((codes < 0) & ~has_entry[loose])[:1]:
        raise UserError(
            f"{name} writes its ids in another form than the log, such as {ids[place].as_py()[:60]!r} for "
            f"{known[loose[place]].as_py()[:60]!r}; write them alike"
        )
    # Amazon's reviews have both asin and parent_asin, and its catalogue the second.
    others = [each for each in (usage.log_columns if usage else ()) if each != item_column]
    others = [each for each in others if _letters(each) == _letters(id)]
    if others and has_entry.mean() < 0.95 and (HINTS["item"].search(_letters(id)) or _letters(id) in ID_NAMES - {"id"}):
        problem = f"{name} lacks {np.count_nonzero(~has_entry):,} of the items in the log's {item_column!r}"
        choices = [typed_option("columns.item", each) for each in [others[0], item_column][: 1 + (codes >= 0).any()]]
        raise Unclear(f"{problem}, and the log has its {id!r} too", *choices)
    if not is_later and not (codes >= 0).any():
        own, logged = (", ".join(repr(id[:40]) for id in each[:3].to_pylist()) for each in (ids, known))
        raise UserError(
            f"{name} has no item in common with the log: its ids are such as {own}, and the log's such as {logged}; "
            "catalog_id= names the column of ids, and catalog_select= can rewrite them"
        )
