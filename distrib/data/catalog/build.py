"""Makes a dataset's catalogue from `catalog=`, and from the catalogue of the dataset that it continues."""

import dataclasses
import hashlib
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distrib import files
from distrib.console import logger
from distrib.data.catalog import features
from distrib.data.catalog.catalog import ALWAYS, CODE, ID, ITEM_CODE, LISTED, Catalog
from distrib.data.catalog.fields import Field, find_edges, find_fields, name_column, store_as_judged
from distrib.data.catalog.reading import read_entries
from distrib.data.catalog.usage import ItemUsage, find_outcomes
from distrib.data.database import Database, identifier, literal
from distrib.data.ids import TEXT, exact_codes, first_text_id
from distrib.data.limits import MAX_IDS
from distrib.data.logs.relation import NUMERIC, Relation
from distrib.data.logs.unclear import without_options
from distrib.data.prepare_options import SplitOptions
from distrib.errors import UserError, first_line


def build_catalog(
    database: Database,
    folder: Path,
    options: SplitOptions,
    item_ids: pa.Array,
    num_warm: int,
    known_by: int | None,
    item_column: str,
    earlier: Catalog | None = None,
    usage: ItemUsage | None = None,
) -> tuple[pa.Array, dict[str, Any]]:
    """Returns `item_ids` followed by the items that only the catalogue has, and the entry for the dataset's manifest.

    The encoding is settled by the first `num_warm` items and those listed by the time `known_by`, and by no other.
    """
    name = f"catalog={options.catalog}" if options.catalog else "the run's catalogue"
    schema, earlier_kinds = (dict(earlier.schema), _load_earlier(database, earlier)) if earlier else ({}, {})
    dropped = {}
    if options.catalog:
        with without_options("write it as the run's catalogue was") if earlier else nullcontext():
            dropped = read_entries(database, options, item_ids, item_column, usage, schema, earlier_kinds)
    if earlier:
        dropped |= _add_earlier(database, schema, earlier_kinds, options.catalog)
    all_ids = _add_codes(database, name, item_ids, keeps_type=earlier is not None)
    is_known = "true" if known_by is None else f"({CODE} < {num_warm} OR coalesce({LISTED} <= {known_by}, true))"
    if not earlier:
        known = Relation(database, name, f"FROM entries WHERE {is_known}")
        dropped |= _judge(known, schema, options.catalog_kinds or {}, usage)
    fields, kinds = [Field(**each) for each in schema["fields"]], _kinds(database, "entries")
    folder.mkdir()
    entries = Relation(database, name, "FROM entries")
    schema["num_features"] = features.write_features(entries, folder, fields, is_known, len(all_ids), earlier)
    schema["vector_size"] = features.write_vectors(entries, folder, fields, len(all_ids), earlier)
    schema |= {"name": name_column(kinds, fields), "timezone": options.timezone}
    num_items = _write_table(database, folder, schema, all_ids)
    files.write_json(folder / "catalog.json", schema)
    entry = {
        "items": num_items,
        "only_in_catalog": len(all_ids) - len(item_ids),
        "only_in_log": len(all_ids) - num_items,
        "id": schema["id"],
        "listed": schema["listed"],
        "columns": {field.name: field.kind for field in fields},
        "dropped": {reason: count for reason, count in dropped.items() if count},
        "digest": _digest(folder),
    }
    if options.catalog:
        used = {schema["listed"], *(column for field in fields for column in field.columns)}
        logger.info(_summary(entry, [column for column in kinds if column not in used]))
    return all_ids, entry


def _kinds(database: Database, table: str) -> dict[str, str]:
    kinds = Relation(database, table, f"FROM {table}").kinds
    return {name: kind for name, kind in kinds.items() if identifier(name) not in (ID, LISTED, CODE)}


def _judge(known: Relation, schema: dict[str, Any], wanted: dict[str, str], usage: ItemUsage | None) -> dict[str, int]:
    """Gives every column of `entries` its one type, and `schema` the `fields` that are features and the `others`."""
    own = known.over(f"SELECT * EXCLUDE ({LISTED}, {CODE}) RENAME ({ID} AS {identifier(schema['id'])}) FROM entries")
    given = {own.named("catalog_kinds", name): kind for name, kind in wanted.items()}
    judged = find_fields(known, [name for name in own.kinds if name not in (schema["id"], schema["listed"])], given)
    odd = store_as_judged(known.over("FROM entries"), "entries", judged)
    outcomes = find_outcomes(known.over("FROM entries"), [each for each in judged if each.name not in given], usage)
    if left := [each for each in judged if each.name in outcomes]:
        logger.info(
            f"Note: these may sum up what users did, and are no features: {', '.join(each.name for each in left)}; "
            f"'catalog_kinds={{{own.spelt(left[0].name)}:{left[0].kind}}}' makes one a feature"
        )
    schema["fields"], schema["others"] = [], []
    for each in judged:
        is_feature = each.name not in outcomes and given.get(each.name) != "none"
        each.edges = find_edges(known, each.name) if is_feature and each.kind == "number" else []
        schema["fields" if is_feature else "others"].append(dataclasses.asdict(each))
    return odd


def _load_earlier(database: Database, earlier: Catalog) -> dict[str, str]:
    """Makes the table `earlier`, and returns its columns' types."""
    id, listed = identifier(earlier.schema["id"]), earlier.listed
    codes = np.flatnonzero(earlier.present)
    dates = np.full(len(codes), ALWAYS) if listed is None else listed[codes]
    database.store("dates", pa.table({ITEM_CODE: codes, "time": pa.array(dates, mask=dates == ALWAYS)}))
    rows = f"{database.parquet(earlier.path_of('table.parquet'))} AS rows JOIN dates USING ({CODE})"
    database.replace("earlier", f"SELECT {id}::VARCHAR {ID}, rows.* EXCLUDE ({id}), dates.time {LISTED} FROM {rows}")
    return _kinds(database, "earlier")


def _add_earlier(database: Database, schema: dict[str, Any], kinds: dict[str, str], name: str | None) -> dict[str, int]:
    """A new row replaces the cells of the item's earlier one, in the columns that it has. No item is listed later."""
    numbers = {column: Field([column], "number", ".") for column, kind in kinds.items() if NUMERIC.match(kind)}
    judged = [Field(**each) for each in [*schema["fields"], *schema.get("others", ())]]
    fields = list((numbers | {each.name: each for each in judged if each.stored("VARCHAR")}).values())
    # A catalogue of format 2 has its prices and lists as text.
    store_as_judged(Relation(database, "the run's catalogue", "FROM earlier"), "earlier", fields)
    old = f"(SELECT * EXCLUDE ({CODE}) FROM earlier)"
    if name is None:
        database.replace("entries", f"FROM {old}")
        return {}
    odd = store_as_judged(Relation(database, f"catalog={name}", "FROM entries"), "entries", fields, is_later=True)
    if kinds and kinds.keys().isdisjoint(own := _kinds(database, "entries")):
        raise UserError(f"catalog={name} has none of the columns of the run's catalogue: {', '.join([*kinds][:12])}")
    kept = "".join(f", earlier.{identifier(column)}" for column in kinds if column not in own)
    date = f"CASE WHEN earlier.{ID} IS NULL THEN entries.{LISTED} WHEN earlier.{LISTED} IS NOT NULL THEN "
    date += f"least(entries.{LISTED}, earlier.{LISTED}) END"
    try:
        database.replace(
            "entries",
            f"""FROM {old} ANTI JOIN entries USING ({ID}) UNION ALL BY NAME
            SELECT entries.* REPLACE ({date} AS {LISTED}){kept} FROM entries LEFT JOIN earlier USING ({ID})""",
        )
    except (duckdb.ConversionException, duckdb.BinderException) as error:
        message = f"catalog={name} has columns of other types than the run's catalogue: {first_line(error)}"
        raise UserError(message) from error
    return odd


def _add_codes(database: Database, name: str, item_ids: pa.Array, keeps_type: bool) -> pa.Array:
    """Gives `entries` its codes. New items follow in the order of their listing, so that none moves an earlier one."""
    order = f"{LISTED} NULLS FIRST, TRY_CAST({ID} AS BIGINT) NULLS LAST, {ID}"
    ids = database.table(f"SELECT {ID} FROM entries ORDER BY {order}")[0].combine_chunks().cast(TEXT)
    codes = exact_codes(item_ids.cast(TEXT), ids)
    new = ids.filter(codes < 0)
    codes[codes < 0] = len(item_ids) + np.arange(len(new))
    if len(item_ids) + len(new) > MAX_IDS:
        raise UserError(f"the log and {name} have {len(item_ids) + len(new):,} items; the limit is {MAX_IDS:,}")
    database.store("item_places", pa.table({"id": ids, ITEM_CODE: codes.astype(np.int32)}))
    database.replace("entries", f"SELECT entries.*, {CODE} FROM entries JOIN item_places ON {ID} = item_places.id")
    database.run("DROP TABLE item_places")
    if pa.types.is_integer(item_ids.type) and (text := first_text_id(new)) is not None:
        if keeps_type:
            raise UserError(
                f"{name} has the item {text[:60]!r}, and the run's item ids are integers, which its outputs "
                "would no longer be; fix or remove such rows, or train a new run"
            )
        logger.info(f"Note: the catalogue has the item {text[:60]!r}, so item ids come back as text")
        item_ids = item_ids.cast(TEXT)
    return pa.concat_arrays([item_ids, pc.cast(new, item_ids.type)])


def _write_table(database: Database, folder: Path, schema: dict[str, Any], all_ids: pa.Array) -> int:
    """Returns how many items have an entry."""
    id = f"{ID}::{'BIGINT' if pa.types.is_integer(all_ids.type) else 'VARCHAR'} AS {identifier(schema['id'])}"
    rows = f"SELECT {id}, * EXCLUDE ({ID}, {LISTED}) FROM entries ORDER BY {CODE}"
    database.run(f"COPY ({rows}) TO {literal(folder / 'table.parquet')} (COMPRESSION zstd)")
    listings = database.table(f"SELECT {CODE}, {LISTED} FROM entries")
    codes, dates = listings[0].to_numpy(), listings[1].fill_null(ALWAYS).to_numpy()
    database.run("DROP TABLE entries")
    present, listed = np.zeros(len(all_ids), bool), np.full(len(all_ids), ALWAYS)
    present[codes], listed[codes] = True, dates
    np.save(folder / "present.npy", present)
    if schema["listed"]:
        np.save(folder / "listed.npy", listed)
    return len(codes)


def _digest(folder: Path) -> str:
    """Of all that a model reads."""
    digest = hashlib.sha256()
    for path in sorted(folder.glob("*.npy")):
        with open(path, "rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()


def _summary(entry: dict[str, Any], unused: list[str]) -> str:
    used = ", ".join(f"{name} ({kind})" for name, kind in entry["columns"].items()) or "none"
    lines = [
        f"The catalogue has {entry['items']:,} items, {entry['only_in_catalog']:,} of them not in the log, "
        f"and lacks {entry['only_in_log']:,} of the log's; its ids are in {entry['id']}",
        f"Features: {used}" + (f"; for items_where= only: {', '.join(unused)}" if unused else ""),
        f"An item is ranked from its {entry['listed']}"
        if entry["listed"]
        else "It has no listing date, so every item counts as listed from the start",
    ]
    return "\n".join(lines)
