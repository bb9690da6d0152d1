"""Makes a dataset's catalogue from `catalog=`, and from the catalogue of the dataset that it continues."""

import dataclasses
import hashlib
from pathlib import Path
from typing import Any

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distrib import files
from distrib.console import logger
from distrib.data.catalog import features
from distrib.data.catalog.catalog import ALWAYS, ITEM_CODE, Catalog
from distrib.data.catalog.features import CODE
from distrib.data.catalog.fields import Field, find_fields, name_column
from distrib.data.catalog.reading import ID, LISTED, Entries, check_id_forms, read_entries
from distrib.data.database import Database, identifier, literal
from distrib.data.ids import TEXT, exact_codes, first_text_id
from distrib.data.limits import MAX_IDS
from distrib.data.logs.relation import Relation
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
) -> tuple[pa.Array, dict[str, Any]]:
    """Returns `item_ids` followed by the items that only the catalogue has, and the entry for the dataset's manifest.

    The encoding is settled by the first `num_warm` items and those listed by the time `known_by`, and by no other.
    """
    name = options.catalog or "the run's"
    read = Entries(*(earlier.schema[key] for key in ("id", "listed", "time_format"))) if earlier else None
    if options.catalog:
        own = read_entries(database, options, item_ids, item_column, read)
        ids = database.table(f"SELECT {ID} FROM entries ORDER BY 1")[0].combine_chunks().cast(TEXT)
        check_id_forms(name, item_ids, ids, exact_codes(item_ids.cast(TEXT), ids), is_first=earlier is None)
        read = Entries(read.id_column, read.listed_column or own.listed_column, own.time_format) if read else own
    assert read
    if earlier:
        _add_earlier(database, earlier, options.catalog)
    all_ids = _add_codes(database, name, item_ids, keeps_type=earlier is not None)
    _find_unchanged(database, earlier)
    kinds = Relation(database, name, f"SELECT * EXCLUDE ({ID}, {LISTED}) FROM entries").kinds
    del kinds[ITEM_CODE]
    is_known = "true" if known_by is None else f"({CODE} < {num_warm} OR coalesce({LISTED} <= {known_by}, true))"
    described = {column: kind for column, kind in kinds.items() if column != read.listed_column}
    if earlier:
        fields = [Field(**each) for each in earlier.schema["fields"]]
    else:
        fields = find_fields(database, f"(FROM entries WHERE {is_known})", described, f"md5_number({ID})")
    folder.mkdir()
    schema: dict[str, Any] = {"id": read.id_column, "listed": read.listed_column, "time_format": read.time_format}
    schema |= _write_arrays(database, folder, name, fields, kinds, is_known, len(all_ids), earlier)
    schema |= {"name": name_column(described, fields), "timezone": options.timezone}
    schema["fields"] = [dataclasses.asdict(field) for field in fields]
    has_entry = _write_table(database, folder, read, all_ids)
    files.write_json(folder / "catalog.json", schema)
    entry = {
        "items": int(has_entry.sum()),
        "only_in_catalog": len(all_ids) - len(item_ids),
        "only_in_log": int((~has_entry).sum()),
        "listed": read.listed_column,
        "columns": {field.name: field.kind for field in fields},
        "digest": _digest(folder),
    }
    if options.catalog:
        used = {column for field in fields for column in field.columns}
        logger.info(_summary(entry, [column for column in described if column not in used]))
    return all_ids, entry


def _add_earlier(database: Database, earlier: Catalog, name: str | None) -> None:
    """A new row replaces the cells of the item's earlier one, in the columns that it has. No item is listed later."""
    id, listed = identifier(earlier.schema["id"]), earlier.listed
    codes = np.flatnonzero(earlier.present)
    dates = np.full(len(codes), ALWAYS) if listed is None else listed[codes]
    database.store("dates", pa.table({ITEM_CODE: codes, "time": pa.array(dates, mask=dates == ALWAYS)}))
    database.replace(
        "earlier",
        f"""SELECT {id}::VARCHAR AS {ID}, rows.* EXCLUDE ({id}, {CODE}), dates.time AS {LISTED}
        FROM {_table_of(database, earlier)} AS rows JOIN dates USING ({CODE})""",
    )
    if name is None:
        database.replace("entries", "FROM earlier")
    else:
        old, new = (
            set(map(identifier, Relation(database, name, f"FROM {each}").kinds)) for each in ("earlier", "entries")
        )
        described = [identifier(column) for field in earlier.schema["fields"] for column in field["columns"]]
        if described and new.isdisjoint(described):
            raise UserError(
                f"catalog={name} has none of the columns of the run's catalogue: {', '.join(described[:12])}"
            )
        kept = "".join(f", earlier.{column}" for column in sorted(old - new))
        date = f"CASE WHEN earlier.{ID} IS NULL THEN entries.{LISTED} WHEN earlier.{LISTED} IS NOT NULL THEN "
        date += f"least(entries.{LISTED}, earlier.{LISTED}) END"
        try:
            database.replace(
                "entries",
                f"""FROM earlier ANTI JOIN entries USING ({ID}) UNION ALL BY NAME
                SELECT entries.* REPLACE ({date} AS {LISTED}){kept} FROM entries LEFT JOIN earlier USING ({ID})""",
            )
        except (duckdb.ConversionException, duckdb.BinderException) as error:
            message = f"catalog={name} has columns of other types than the run's catalogue: {first_line(error)}"
            raise UserError(message) from error
    database.run("DROP TABLE earlier; DROP TABLE dates")


def _add_codes(database: Database, name: str, item_ids: pa.Array, keeps_type: bool) -> pa.Array:
    """Gives `entries` its codes. New items follow in the order of their listing, so that none moves an earlier one."""
    order = f"{LISTED} NULLS FIRST, TRY_CAST({ID} AS BIGINT) NULLS LAST, {ID}"
    ids = database.table(f"SELECT {ID} FROM entries ORDER BY {order}")[0].combine_chunks().cast(TEXT)
    codes = exact_codes(item_ids.cast(TEXT), ids)
    new = ids.filter(codes < 0)
    codes[codes < 0] = len(item_ids) + np.arange(len(new))
    if len(item_ids) + len(new) > MAX_IDS:
        raise UserError(f"the log and catalog={name} have {len(item_ids) + len(new):,} items; the limit is {MAX_IDS:,}")
    database.store("item_places", pa.table({"id": ids, ITEM_CODE: codes.astype(np.int32)}))
    database.replace("entries", f"SELECT entries.*, {CODE} FROM entries JOIN item_places ON {ID} = item_places.id")
    database.run("DROP TABLE item_places")
    if pa.types.is_integer(item_ids.type) and (text := first_text_id(new)) is not None:
        if keeps_type:
            raise UserError(
                f"catalog={name} has the item {text[:60]!r}, and the run's item ids are integers, which its outputs "
                "would no longer be; fix or remove such rows, or train a new run"
            )
        logger.info(f"Note: the catalogue has the item {text[:60]!r}, so item ids come back as text")
        item_ids = item_ids.cast(TEXT)
    return pa.concat_arrays([item_ids, pc.cast(new, item_ids.type)])


def _find_unchanged(database: Database, earlier: Catalog | None) -> None:
    """Makes the table `unchanged` of the items that the earlier catalogue describes just so."""
    query = "SELECT 0 AS code, 0 AS earlier_code WHERE false"
    if earlier:
        columns = [identifier(field["columns"][0]) for field in earlier.schema["fields"] if field["kind"] != "vector"]
        same = "".join(f" AND new.{column}::VARCHAR IS NOT DISTINCT FROM old.{column}::VARCHAR" for column in columns)
        query = f"""SELECT new.{CODE} AS code, old.{CODE} AS earlier_code FROM entries AS new
            JOIN {_table_of(database, earlier)} AS old
            ON new.{ID} = old.{identifier(earlier.schema["id"])}::VARCHAR{same}"""
    database.replace("unchanged", query)


def _table_of(database: Database, catalog: Catalog) -> str:
    return f"read_parquet({database.path(catalog.path_of('table.parquet'))}, hive_partitioning = false)"


def _write_arrays(
    database: Database,
    folder: Path,
    name: str,
    fields: list[Field],
    kinds: dict[str, str],
    is_known: str,
    num_items: int,
    earlier: Catalog | None,
) -> dict[str, int]:
    num_features = features.write_features(database, folder, fields, kinds, is_known, num_items, earlier)
    vectors = [field for field in fields if field.kind == "vector"]
    sizes = features.vector_sizes(database, vectors, kinds, name, ID)
    if earlier and sum(sizes) != (size := earlier.schema["vector_size"]):
        raise UserError(f"catalog={name} has vectors of {sum(sizes)} numbers, and the run's have {size}")
    if sum(sizes):
        features.write_vectors(database, folder / "vectors.npy", vectors, kinds, sizes, num_items)
    return {"num_features": num_features, "vector_size": sum(sizes)}


def _write_table(database: Database, folder: Path, read: Entries, all_ids: pa.Array) -> np.ndarray:
    """Returns which items have an entry."""
    id = f"{ID}::{'BIGINT' if pa.types.is_integer(all_ids.type) else 'VARCHAR'} AS {identifier(read.id_column)}"
    rows = f"SELECT {id}, * EXCLUDE ({ID}, {LISTED}) FROM entries ORDER BY {CODE}"
    database.run(f"COPY ({rows}) TO {literal(folder / 'table.parquet')} (COMPRESSION zstd)")
    listings = database.table(f"SELECT {CODE}, {LISTED} FROM entries")
    codes, dates = listings[0].to_numpy(), listings[1].fill_null(ALWAYS).to_numpy()
    database.run("DROP TABLE entries")
    present, listed = np.zeros(len(all_ids), bool), np.full(len(all_ids), ALWAYS)
    present[codes], listed[codes] = True, dates
    np.save(folder / "present.npy", present)
    if read.listed_column:
        np.save(folder / "listed.npy", listed)
    return present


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
        f"and lacks {entry['only_in_log']:,} of the log's",
        f"Features: {used}" + (f"; for items_where= only: {', '.join(unused)}" if unused else ""),
        f"An item is ranked from its {entry['listed']}"
        if entry["listed"]
        else "It has no listing date, so every item counts as listed from the start",
    ]
    return "\n".join(lines)
