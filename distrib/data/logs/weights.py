"""What a row counts for: its weight, and whether its event is a hit and makes the item seen."""

import math
from collections.abc import Iterable

from distrib.data.database import Database, identifier, literal
from distrib.data.logs.numbers import decimal_mark, number_from
from distrib.data.logs.relation import NUMERIC, Relation
from distrib.data.logs.unclear import Unclear
from distrib.data.prepare_options import LARGEST_VALUE, SplitOptions
from distrib.errors import UserError

SHOWN_EVENTS = 10


def check_options(options: SplitOptions) -> None:
    if options.hits is not None and not options.hits:
        raise UserError("hits= names no event, so nothing could be scored")
    if options.weights is None:
        return
    for event, weight in options.weights.items():
        if not 0 <= weight <= LARGEST_VALUE:
            raise UserError(f"weights= gives {event!r} the weight {weight:g}; a weight is finite and not negative")
    if not any(options.weights.values()):
        raise UserError("weights= gives no event a weight above 0")
    if options.hits and not any(options.weights.get(event, 1) for event in options.hits):
        raise UserError("hits= names only events of weight 0, which are never hits; give one a weight")


def staged_amount(relation: Relation, name: str) -> tuple[str, str]:
    """SQL for a column's numbers, and for its text where that is none. An infinite one stays, to be refused."""
    number, text = f"{identifier(name)}::DOUBLE", f"trim({identifier(name)}::VARCHAR)"
    if not NUMERIC.match(relation.kinds[name]) and relation.kinds[name] != "BOOLEAN":
        number = number_from(text, decimal_mark(relation.database, f"({relation.query})", text))
    return f"nullif({number}, 'NaN'::DOUBLE)", f"CASE WHEN {number} IS NULL THEN {text} END"


def weight_of(options: SplitOptions, has_amounts: bool) -> str:
    """SQL for a staged row's weight: its event's, times its own amount. It is 0 for a blank, and below for a return."""
    factors = ["coalesce(amount, 0)"] * has_amounts
    if options.weights:
        cases = " ".join(f"WHEN {literal(event)} THEN '{weight}'::DOUBLE" for event, weight in options.weights.items())
        own = f"CASE event {cases} ELSE 0 END"
        # Whatever a return's event is called, what it takes back is a purchase, the heaviest event.
        heaviest = f"'{max(options.weights.values())}'::DOUBLE"
        factors.append(f"CASE WHEN amount < 0 THEN {heaviest} ELSE {own} END" if has_amounts else own)
    product = " * ".join(factors)
    return f"greatest(least({product}, {LARGEST_VALUE}), -{LARGEST_VALUE})::FLOAT" if factors else "1::FLOAT"


def is_among(events: list[str] | None) -> str:
    if events is None:
        return "true"
    return f"event IN ({', '.join(map(literal, events))})" if events else "false"


def check_amounts(database: Database, rows: str, name: str, column: str) -> None:
    lowest, highest = database.row(f"SELECT min(amount), max(amount) FROM {rows}")
    for amount in (highest or 0, lowest or 0):
        if abs(amount) > LARGEST_VALUE:
            what = "infinite" if math.isinf(amount) else "too large"
            raise UserError(f"{name}: the weight {amount:g} in {column!r} is {what}; fix or remove such rows")


def check_events(database: Database, rows: str, name: str, column: str, options: SplitOptions, is_first: bool) -> None:
    """Every event needs a weight. A misspelt one is caught in the first log; a later day may lack any."""
    found = [event for (event,) in database.rows(f"SELECT event FROM {rows} GROUP BY ALL ORDER BY count(*) DESC, 1")]
    if options.weights is not None and (unweighted := [event for event in found if event not in options.weights]):
        raise Unclear(
            f"{name}: {column!r} has {'an event' if len(unweighted) == 1 else 'events'} with no weight: "
            + _listed(unweighted),
            "give each one in weights=, where 0 keeps an event from being learned, or drop its rows with where=",
        )
    for key, events in (("hits", options.hits), ("seen", options.seen)):
        known = {*found, *(options.weights or ())}
        if is_first and events and (unknown := set(events) - known or (key == "hits" and _all_absent(events, found))):
            raise UserError(f"{key}= names {_listed(sorted(unknown))}, and the events of {name} are {_listed(found)}")


def _all_absent(events: list[str], found: list[str]) -> set[str]:
    return set(events) if set(events).isdisjoint(found) else set()


def _listed(events: Iterable[str]) -> str:
    shown = [repr(event[:40]) for event in events]
    return ", ".join(shown[:SHOWN_EVENTS]) + ", …" * (len(shown) > SHOWN_EVENTS)
