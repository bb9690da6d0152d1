"""Files of ids, as `users=`, `items=` and `forget_users=` name them: one id a line, or a column of a table."""

import re

import pyarrow as pa
import pyarrow.compute as pc

from distrib.console import logger
from distrib.data.database import scratch_database
from distrib.data.dataset import Dataset, Side
from distrib.data.ids import TEXT, codes_of
from distrib.data.limits import MAX_ID_BYTES
from distrib.data.logs import layout, names
from distrib.data.logs.readers import Reader
from distrib.data.logs.relation import Relation
from distrib.data.logs.sources import find_sources
from distrib.data.logs.unclear import without_options
from distrib.data.prepare_options import SplitOptions
from distrib.errors import UserError


def read_ids(location: str, dataset: Dataset, side: Side) -> list[str]:
    """As written and in order, without the header and the blanks."""
    known, ids = dataset.ids(side).cast(TEXT), []
    headers = [
        {names.plain(dataset.manifest["columns"][side])},
        *names.USUAL_NAMES[side],
        {"id", "ids", f"{side}s", f"{side}ids"},
    ]

    def is_table(lines: list[str]) -> bool:
        """Where ids have commas, `a, b` is one of them, unless a header says otherwise."""
        for separator in layout.SEPARATORS:
            rows = [line.strip().split(separator) for line in lines if separator in line.strip()]
            is_named = rows and separator != " " and names.best_named(rows[0], headers)
            if 2 * len(rows) > len(lines) and (is_named or not pc.any(pc.match_substring(known, separator)).as_py()):
                return True
        return False

    with scratch_database() as database, without_options("save it as UTF-8 text with one id a line"):
        reader = Reader(database, SplitOptions(format="delimited"))
        reader.named, reader.is_table = [*headers[0]], is_table
        for source in find_sources(location, may_be_empty=True, with_outputs=True):
            with reader.open(source) as relation:
                if relation:
                    column = relation.text(_id_column(relation, headers, known, side))
                    cells = database.table(f"SELECT {column} FROM ({relation.query})")[0].to_pylist()
                    ids += _below_header([cell for cell in cells if cell and cell.strip()], headers, known)
    for id in (id for id in ids if len(id.encode()) > MAX_ID_BYTES):
        raise UserError(f"{location}: the id that begins {id[:20]!r} is longer than {MAX_ID_BYTES:,} bytes")
    return ids


def _id_column(relation: Relation, headers: list[set[str]], known: pa.Array, side: Side) -> str:
    filled = [name for name in relation.kinds if relation.sampled(name)] or list(relation.kinds)[:1]
    found = filled if len(filled) == 1 else names.best_named(list(relation.kinds), headers)
    # Without a name only the first column is trusted: any column of small numbers may hold someone's id by chance.
    if not found and [name for name in filled if codes_of(known, relation.sampled(name)).max() >= 0] == filled[:1]:
        found = filled[:1]
    if len(found) != 1:
        raise UserError(
            f"{relation.name} has {len(filled)} columns, and it is not clear which holds the {side}s; "
            f"give that one the header {side}_id, or write one id a line"
        )
    return found[0]


def _below_header(ids: list[str], headers: list[set[str]], known: pa.Array) -> list[str]:
    """A header has a usual name, or no digit where the run's ids are numbers."""
    first = ids[: layout.MAX_TITLE_ROWS]
    for place, (id, code) in enumerate(zip(first, codes_of(known, first), strict=True)):
        if code < 0 and names.best_named([id], headers):
            return ids[place + 1 :]
        if code >= 0:
            break
    is_apart = len(first) > 1 and [id for id in first if not re.search("[0-9]", id)] == first[:1]
    if is_apart and pc.all(pc.match_substring_regex(known, "^[0-9]+$")).as_py():
        logger.info(f"Note: {ids[0][:60]!r} is taken for a header, as the run's ids are numbers")
        return ids[1:]
    return ids
