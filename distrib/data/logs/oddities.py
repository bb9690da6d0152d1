"""Ids that are more often an accident of exporting than meant."""

from collections.abc import Iterator, Sequence

from distrib.data.database import Database, literal
from distrib.data.dataset import SIDES
from distrib.data.limits import MAX_ID_BYTES
from distrib.data.logs.unclear import Unclear
from distrib.errors import UserError

_WORDS = ("na", "n/a", "#n/a", "<na>", "nan", "null", "(null)", "none", "nil", "undefined", "unknown", "(not set)")
# How programs write that there is no id. Each could be an id as well.
PLACEHOLDERS = sorted({"NaN", "-1", "-", "?"}.union(*({word, word.upper(), word.title()} for word in _WORDS)))
MIN_PLACEHOLDER_ROWS = 10


def check_ids(database: Database, rows: str, side: str, files: Sequence[object]) -> list[str]:
    """Refuses ids that cannot be stored, and returns the placeholders among the others."""
    is_broken = f"strlen(id) > {MAX_ID_BYTES} OR contains(id, chr(0))"
    found = database.rows(
        f"""SELECT {is_broken} AS is_broken, CASE WHEN NOT is_broken THEN id END, min((file, id))
        FROM (SELECT {side}_id AS id, file FROM {rows})
        WHERE is_broken OR list_contains([{", ".join(map(literal, PLACEHOLDERS))}], id) GROUP BY ALL ORDER BY ALL"""
    )
    for broken, _, (file, id) in found:
        if broken:
            fault = "has a NUL character" if "\0" in id else f"is longer than the limit of {MAX_ID_BYTES:,} bytes"
            raise UserError(f"{files[file]}: the {side} id that begins {id[:20]!r} {fault}")
    return [id for _, id, _ in found]


def check_placeholders(database: Database, side: str, placeholders: list[str], name: str) -> None:
    """Asks about a placeholder that has far more rows in `log` than an id usually has."""
    is_one = f"id IN ({', '.join(map(literal, placeholders))})"
    suspects, total, usual, most = database.row(
        f"""SELECT list((id, size) ORDER BY id) FILTER ({is_one}), sum(size), avg(size) FILTER (NOT {is_one}),
            max(size) FILTER (NOT {is_one})
        FROM (SELECT {side}_id AS id, count(*) AS size FROM log GROUP BY ALL)"""
    )
    least = max(MIN_PLACEHOLDER_ROWS, 2 * (usual or 0), min((total or 0) / 100, most or 0))
    if common := {id: size for id, size in suspects or [] if size >= least}:
        raise Unclear(
            f"{name}: the {side} {' or '.join(map(repr, common))} has {sum(common.values()):,} of {total:,} rows, "
            f"and could be one {side} or stand for a missing one",
            f"'missing=[{','.join(common)}]'",
            "'missing=[]'",
            hint="the first drops those rows, and the second keeps them",
        )


def of_ids(database: Database) -> Iterator[str]:
    for side in SIDES:
        padded, rounded = database.row(
            f"""SELECT min(id) FILTER (id <> trim(id) OR regexp_full_match(id, '[0-9]+[.]0')),
                min(id) FILTER (regexp_full_match(id, '[0-9][.,][0-9]+E[+][0-9]+'))
            FROM {side}_ids WHERE number IS NULL"""
        )
        if padded:
            tidy = padded.strip().removesuffix(".0")
            yield f"ids stay as written, so the {side} {padded!r} is not the same as {tidy!r}"
        if rounded:
            yield f"the {side} {rounded!r} looks like a long number that a spreadsheet has rounded"
