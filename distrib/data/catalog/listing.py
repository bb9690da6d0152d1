"""The time from which each item of the table `entries` could be had."""

import re

from distrib.console import logger
from distrib.data.database import Database, identifier
from distrib.data.dataset import NANOSECONDS
from distrib.data.logs import names, times
from distrib.data.logs.relation import NESTED, Relation
from distrib.data.logs.time_column import holds_times
from distrib.data.logs.unclear import Unclear
from distrib.errors import UserError

ID, LISTED = '"popshift id"', '"popshift listed"'
DATE_WORD = re.compile(r"\b(date|datetime|timestamp|ts|at)\b")
# From the surest name of a listing date to any, with the share of the log's items whose first row it must precede.
LISTING_NAMES = {
    re.compile(r"^listed at$"): 0.0,
    re.compile(r"\blist|availab|launch|on ?sale|first|added|\blive"): 0.5,
    re.compile(r"creat|publi|posted|upload|start|introduc|\bfrom\b|since"): 0.5,
    re.compile(r"releas|premiere"): 0.5,
    DATE_WORD: 0.9,
    re.compile(""): 0.9,
}
LATER_DATES = re.compile(r"\b(updat|modif|last|end|expir|until|to\b|delist|unlist|discont|delet|export|sync|as of)")
# A date may have no clock, or another zone.
SLACK = 86_400 * NANOSECONDS


def find_listing(entries: Relation, columns: list[str], order: str | None) -> str | None:
    """The table `logged` has the time of each item's first row, where that is known."""
    ranks: dict[re.Pattern[str], list[str]] = {pattern: [] for pattern in LISTING_NAMES}
    for name in columns:
        words, column = " ".join(names.words_of(name)), identifier(name)
        if NESTED.match(entries.kinds[name]) or LATER_DATES.search(words):
            continue
        pattern = next(pattern for pattern in LISTING_NAMES if pattern.search(words))
        # Only the new items may have a date. Barcodes look like epoch times, so numbers need some such name.
        filled = Relation(entries.database, entries.name, f"SELECT {column} FROM entries WHERE {column}::VARCHAR <> ''")
        is_named = LISTING_NAMES[pattern] < 0.9 and DATE_WORD.search(words) and filled.sample
        if is_named or (
            holds_times(filled, name) if pattern.pattern else names.mostly(names.DATE.fullmatch, filled.sampled(name))
        ):
            ranks[pattern].append(name)
    for pattern, least in LISTING_NAMES.items():
        found = [name for name in ranks[pattern] if _comes_first(entries, name, order, least)]
        if len(found) > 1:
            choices = [f"catalog_listed={entries.spelt(name)}" for name in [*found, "none"]]
            raise Unclear(f"{entries.name}: the listing date could be {' or '.join(map(repr, found))}", *choices)
        if found:
            return found[0]
    return None


def add_listing_dates(entries: Relation, column: str | None, order: str | None) -> tuple[str | None, int]:
    """Returns the day-month order that the dates have settled, and how many cannot be read and so are left empty."""
    database = entries.database
    if column is None:
        database.run(f"ALTER TABLE entries ADD COLUMN {LISTED} BIGINT")
        return order, 0
    order = _read_dates(entries, column, order)
    is_odd = f"time IS NULL AND lower(cell) NOT IN {names.BLANK_CELLS}"
    read, odd, example = database.row(
        f"SELECT count(time), countif({is_odd}), min(cell) FILTER ({is_odd}) FROM listings"
    )
    if odd and not read:
        problem = f"{entries.name}: {column!r} has no date from 1678 to 2261, but cells such as {example[:60]!r}"
        raise Unclear(problem, "catalog_listed=none")
    if odd:
        logger.info(f"Note: {odd:,} cells of {column!r}, such as {example[:60]!r}, are no dates and count as empty")
    database.replace("entries", f"SELECT entries.*, listings.time AS {LISTED} FROM entries JOIN listings USING ({ID})")
    return order, odd


def _comes_first(entries: Relation, column: str, order: str | None, least: float) -> bool:
    """A crawl's date, or an import's, comes after the first rows of most items."""
    try:
        _read_dates(entries, column, order)
    except UserError:
        if least < 0.9:
            raise
        return False
    # Under a name that says so, an empty date means from the start.
    is_first = f"(time - {SLACK} <= first{' OR time IS NULL' * (least < 0.9)})"
    share = entries.database.value(f"SELECT avg({is_first}::INTEGER) FROM listings JOIN logged ON {ID} = logged.id")
    if share is not None and share < least:
        logger.info(
            f"Note: {column!r} is no listing date, as {1 - share:.0%} of the log's items have earlier rows; "
            f"catalog_listed={entries.spelt(column)} makes it one"
        )
    return least < 0.9 if share is None else share >= least


def _read_dates(entries: Relation, column: str, order: str | None) -> str | None:
    """Makes the table `listings`, and returns the day-month order."""
    database: Database = entries.database
    settled, cell = {"time_unit": times.DATED}, f"{identifier(column)}::VARCHAR"
    is_year = database.value(
        f"SELECT avg(regexp_full_match({cell}, '(1[89]|2[01])[0-9][0-9]')::INTEGER) > 0.5 FROM entries"
    )
    form = "%Y" if is_year else order
    cells = ", ".join(f"{sql} AS {key}" for key, sql in times.time_columns(entries, column, form).items())
    rows = f"(SELECT {ID}, {cell} AS cell, true AS chosen, {cells} FROM entries)"
    try:
        timed = times.with_times(database, rows, form, f"{entries.name}, {column!r}", settled)
    except Unclear as error:
        raise Unclear(
            error.problem, *(each for each in error.choices if "first" in each), "catalog_listed=none"
        ) from error
    # Programs write a missing date as the zero of their clock.
    database.replace("listings", f"SELECT {ID}, cell, nullif(time, 0) AS time FROM ({timed.query})")
    return settled.get("time_format", order)
