"""The time from which each item of the table `entries` could be had."""

import re

from distrib.console import logger
from distrib.data.catalog.catalog import ID, LISTED
from distrib.data.database import identifier
from distrib.data.dataset import NANOSECONDS
from distrib.data.logs import names, times
from distrib.data.logs.relation import Relation
from distrib.data.logs.time_column import holds_times
from distrib.data.logs.unclear import Unclear
from distrib.errors import UserError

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
# The dates of an item's later life, and of its offers.
OTHER_DATES = re.compile(
    r"\b(updat|modif|last|end|expir|until|to\b|delist|unlist|discont|delet|export|sync|as of"
    r"|price|promo|special|discount|new from|restock)"
)
# A date may have no clock, or another zone.
SLACK = 86_400 * NANOSECONDS


def find_listing(entries: Relation, columns: list[str], order: str | None) -> str | None:
    """The table `logged` has the time of each item's first row, where that is known."""
    left = [name for name in columns if not names.says(OTHER_DATES, name)]
    for pattern, least in LISTING_NAMES.items():
        named = [name for name in left if names.says(pattern, name)]
        left = [name for name in left if name not in named]
        found = [name for name in named if _could_list(entries, name, order, least, is_named=bool(pattern.pattern))]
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
    order, is_odd = _read_dates(entries, column, order), f"time IS NULL AND lower(cell) NOT IN {names.BLANK_CELLS}"
    read, odd, cell = database.row(f"SELECT count(time), countif({is_odd}), min(cell) FILTER ({is_odd}) FROM listings")
    if odd and not read:
        problem = f"{entries.name}: {column!r} has no date from 1678 to 2261, but cells such as {cell[:60]!r}"
        raise Unclear(problem, "catalog_listed=none")
    if odd:
        logger.info(f"Note: {odd:,} cells of {column!r}, such as {cell[:60]!r}, are no dates and count as empty")
    database.replace("entries", f"SELECT entries.*, listings.time AS {LISTED} FROM entries JOIN listings USING ({ID})")
    return order, odd


def _could_list(entries: Relation, name: str, order: str | None, least: float, is_named: bool) -> bool:
    """A crawl's date, or an import's, comes after the first rows of most items."""
    # Only the new items may have a date. Barcodes look like epoch times, so numbers need some such name.
    filled = entries.over(f"SELECT {identifier(name)} FROM entries WHERE {identifier(name)}::VARCHAR <> ''")
    is_sure = least < 0.9
    is_dated = holds_times(filled, name) if is_named else names.mostly(names.DATE.fullmatch, filled.sampled(name))
    if not (is_dated or (is_sure and names.says(DATE_WORD, name) and filled.sample)):
        return False
    try:
        _read_dates(entries, name, order)
    except UserError:
        if is_sure:
            raise
        return False
    # Under a name that says so, an empty date means from the start.
    is_first = f"(time - {SLACK} <= first{' OR time IS NULL' * is_sure})"
    share = entries.database.value(f"SELECT avg({is_first}::INTEGER) FROM listings JOIN logged ON {ID} = logged.id")
    if share is not None and share < least:
        fault = f"{name!r} is no listing date, as {1 - share:.0%} of the log's items have earlier rows"
        logger.info(f"Note: {fault}; catalog_listed={entries.spelt(name)} makes it one")
    return is_sure if share is None else share >= least


def _read_dates(entries: Relation, column: str, order: str | None) -> str | None:
    """Makes the table `listings`, and returns the day-month order."""
    database, settled, cell = entries.database, {"time_unit": times.DATED}, f"{identifier(column)}::VARCHAR"
    form = "%Y" if entries.row(f"avg(regexp_full_match({cell}, '(1[89]|2[01])\\d\\d')::INTEGER) > 0.5")[0] else order
    cells = ", ".join(f"{sql} AS {key}" for key, sql in times.time_columns(entries, column, form).items())
    rows = f"(SELECT {ID}, {cell} AS cell, true AS chosen, {cells} FROM entries)"
    try:
        timed, _ = times.with_times(database, rows, form, f"{entries.name}, {column!r}", settled)
    except Unclear as error:
        orders = [choice for choice in error.choices if "first" in choice]
        raise Unclear(error.problem, *orders, "catalog_listed=none") from error
    # Programs write a missing date as the zero of their clock.
    database.replace("listings", f"SELECT {ID}, cell, nullif(time, 0) AS time FROM ({timed})")
    return settled.get("time_format", order)
