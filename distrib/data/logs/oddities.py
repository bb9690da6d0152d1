"""Things in a log that are kept as written, but are more often an accident of exporting than meant."""

from collections.abc import Iterator

from distrib.data.database import Database
from distrib.data.dataset import NANOSECONDS, SIDES

YEAR = 365 * 86_400 * NANOSECONDS


def of_ids(database: Database) -> Iterator[str]:
    for side in SIDES:
        padded, rounded, broken = database.row(
            f"""SELECT min(id) FILTER (id <> trim(id) OR regexp_full_match(id, '[0-9]+[.]0')),
                min(id) FILTER (regexp_full_match(id, '[0-9][.,][0-9]+E[+][0-9]+')),
                min(id) FILTER (contains(id, chr(10)))
            FROM {side}_ids WHERE number IS NULL"""
        )
        if padded:
            tidy = padded.strip().removesuffix(".0")
            yield f"ids stay as written, so the {side} {padded!r} is not the same as {tidy!r}"
        if rounded:
            yield f"the {side} {rounded!r} looks like a long number that a spreadsheet has rounded"
        if broken:
            yield f"the {side} {broken[:60]!r} has a line break; if a stray quote caused it, it has swallowed rows"


def of_times(database: Database) -> Iterator[str]:
    early, recent, total = database.row(
        f"SELECT count(*) FILTER (time < {5 * YEAR}), count(*) FILTER (time > {20 * YEAR}), count(*) FROM events"
    )
    if early and recent > 0.9 * total:
        yield f"{early:,} rows are dated before 1975, far from the rest; since=1975-01-01 would drop them"
