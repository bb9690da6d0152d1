"""Another system's recommendations, read into each known user's entries from best to worst."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from distrib.data.blocks import mapped
from distrib.data.database import Database, identifier, literal, scratch_database
from distrib.data.dataset import SIDES, Dataset
from distrib.data.ids import codes_of
from distrib.data.logs.names import USUAL_NAMES, best_named, plain
from distrib.data.logs.readers import TABLE, Reader
from distrib.data.logs.relation import Relation
from distrib.data.logs.sources import find_sources
from distrib.data.logs.unclear import Unclear
from distrib.data.prepare_options import SplitOptions
from distrib.data.tables import arrow_of
from distrib.errors import UserError
from distrib.files import S3Path

_LAST_PLACE = 2**31 - 1


class Entries(NamedTuple):
    """Memory-mapped, so that a file of any length fits."""

    offsets: np.ndarray  # [users + 1]
    items: np.ndarray  # codes; −1 for an id that the dataset lacks
    places: np.ndarray  # from 0, as the file's ranks state them; all 0 where it has only scores
    counts: dict[str, int]  # of the whole file: its rows, and each kind of fault


def read_entries(location: str | Sequence[str], dataset: Dataset) -> Entries:
    """From a file, a folder or a glob, or from several files that are the parts of one."""
    with scratch_database() as database:
        database.run("SET preserve_insertion_order = false")
        by_rank = _load(database, location, dataset)
        for side in SIDES:
            ids = database.table(f"SELECT DISTINCT {side}_id FROM listed")[0].combine_chunks()
            codes = codes_of(dataset.ids(side), ids)
            database.store(f"{side}s", pa.table({f"{side}_id": ids, f"{side}_code": codes}).filter(codes >= 0))
        database.run("CREATE VIEW coded AS FROM listed LEFT JOIN users USING (user_id) LEFT JOIN items USING (item_id)")
        return _sort(database, dataset, by_rank, _count(database, name_of(location)))


def read_pairs(source: Any, dataset: Dataset) -> pa.Table:
    """user_id and item_id as text, from a file or a table of lists that need no order."""
    source = str(source) if isinstance(source, str | os.PathLike | S3Path) else arrow_of(source)
    with scratch_database() as database:
        _load(database, source, dataset, ordered=False)
        return database.table("SELECT user_id, item_id FROM listed WHERE user_id <> '' AND item_id <> ''")


def name_of(location: str | Sequence[str] | pa.Table) -> str:
    if isinstance(location, pa.Table):
        return TABLE
    first, *others = [location] if isinstance(location, str) else location
    return f"{first} (and {len(others)} more)" if others else first


def _load(database: Database, location: str | Sequence[str] | pa.Table, dataset: Dataset, ordered: bool = True) -> bool:
    """Makes the view `listed`: ids as text, and `key`, which is lowest for the best. True if the keys are ranks."""
    reader, folder, orders = Reader(database, SplitOptions(format="delimited")), database.scratch / "parts", set()
    folder.mkdir()
    own = dataset.manifest.get("columns", {})
    wanted: dict[str, list[set[str]]] = {"order": [{"rank"}, {"score"}]} if ordered else {}
    for side in SIDES:
        wanted[side] = [{f"{side}id"}, {plain(own.get(side, side))}, *USUAL_NAMES[side]]
    sources = [location]
    if not isinstance(location, pa.Table):
        paths = [location] if isinstance(location, str) else location
        sources = [source for path in paths for source in find_sources(path, with_outputs=True)]
    for number, source in enumerate(sources):
        try:
            with reader.open(source) as relation:
                if relation:
                    orders.add(_copy_part(relation, folder / f"{number}.parquet", wanted))
        except Unclear as error:
            if isinstance(error.__cause__, UnicodeError):
                raise UserError(f"{source} is neither Parquet nor UTF-8 text") from error
            raise UserError(f"{error.problem}; fix it, or save it as Parquet") from error
    if not orders:
        raise UserError(f"{name_of(location)} is empty")
    if len(orders) > 1:
        raise UserError(
            f"some files of {name_of(location)} have a rank and others only a score; give them the same columns"
        )
    parts = database.path(folder, "/*.parquet")
    database.run(f"CREATE VIEW listed AS FROM read_parquet({parts}, hive_partitioning = false)")
    return orders == {"rank"}


def _copy_part(relation: Relation, target: Path, wanted: dict[str, list[set[str]]]) -> str:
    database, file, ordered = relation.database, relation.name, "order" in wanted
    needs = "user_id, item_id, and rank or score" if ordered else "user_id and item_id"
    names = {role: _column(file, list(relation.kinds), ranks, needs) for role, ranks in wanted.items()}
    order, written = (plain(names["order"]), identifier(names["order"])) if ordered else ("score", "0")
    number = f"TRY_CAST({written} AS DOUBLE)"
    usable = f"isfinite({number}) AND {number} >= 0" if order == "rank" else f"NOT isnan({number})"
    for (cell,) in database.rows(
        f"SELECT {written}::VARCHAR FROM ({relation.query}) WHERE NOT coalesce({usable}, false) LIMIT 1"
    ):
        kind = "a number from 0 or 1 up" if order == "rank" else "a number"
        raise UserError(f"{file} has the {order} {(cell or '')[:40]!r}; every {order} must be {kind}")
    ids = [f"{relation.text(names[side])} AS {side}_id" for side in SIDES]
    key = number if order == "rank" else f"-{number}"
    database.run(f"COPY (SELECT {', '.join(ids)}, {key} AS key FROM ({relation.query})) TO {literal(target)}")
    return order


def _column(file: str, names: list[str], ranks: list[set[str]], needs: str) -> str:
    matches = best_named(names, ranks)
    if len(matches) != 1:
        found = ", ".join(repr(name[:40]) for name in names[:12])
        raise UserError(f"{file} needs a header with {needs}; its columns are {found}")
    return matches[0]


def _count(database: Database, location: str) -> dict[str, int]:
    rows, unknown_users, unknown_items, known = database.row(
        """SELECT count(*), count(DISTINCT coalesce(user_id, '')) FILTER (user_code IS NULL),
            count(*) FILTER (item_code IS NULL), count(user_code + item_code) FROM coded"""
    )
    if not rows:
        raise UserError(f"{location} has no rows")
    distinct = database.value(
        "SELECT count(*) FROM (SELECT DISTINCT user_code, item_code FROM coded WHERE user_code + item_code IS NOT NULL)"
    )
    return {
        "rows": rows,
        "unknown_users": unknown_users,
        "unknown_items": unknown_items,
        "repeated_items": known - distinct,
    }


def _sort(database: Database, dataset: Dataset, by_rank: bool, counts: dict[str, int]) -> Entries:
    place = "0"
    if by_rank:
        first_rank = min(database.value("SELECT ceil(min(key)) FROM listed"), 1)
        place = f"least(ceil(key) - {first_rank}, {_LAST_PLACE})"
    # Among equals an unknown item comes first, so that it can only cost; then the item's code, as in a run's lists.
    query = f"""SELECT user_code, coalesce(item_code, -1)::INTEGER AS item, ({place})::INTEGER AS place
        FROM coded WHERE user_code IS NOT NULL ORDER BY user_code, key, item"""
    rows = mapped(database.batches(query), dict.fromkeys(("user_code", "item", "place"), "int32"))
    offsets = rows["user_code"].searchsorted(np.arange(dataset.num_users + 1, dtype=np.int32))
    return Entries(offsets, rows["item"], rows["place"], counts)
