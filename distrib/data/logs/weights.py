"""What a row counts for: its event's weight, times its own amount."""

import math

from distrib.data.database import Database, identifier, literal
from distrib.data.logs import events
from distrib.data.logs.numbers import decimal_mark, number_from
from distrib.data.logs.relation import NUMERIC, Relation
from distrib.data.prepare_options import LARGEST_VALUE, SplitOptions
from distrib.errors import UserError


def check_options(options: SplitOptions) -> None:
    if options.hits is not None and not options.hits:
        raise UserError("hits= names no event, so nothing could be scored")
    if options.weights is None:
        return
    if not any(options.weights.values()):
        raise UserError("weights= gives no event a weight above 0")
    if options.hits and not any(options.weights.get(event, 1) for event in options.hits):
        raise UserError("hits= names only events of weight 0, which are never hits; give one a weight")


def amount_of(relation: Relation, name: str | None) -> tuple[str, str]:
    """SQL for a column's numbers, and for its text where that is none. An infinite one stays, to be refused."""
    if name is None:
        return "NULL::DOUBLE", "NULL::VARCHAR"
    number, text = f"{identifier(name)}::DOUBLE", f"trim({identifier(name)}::VARCHAR)"
    if not NUMERIC.match(relation.kinds[name]) and relation.kinds[name] != "BOOLEAN":
        number = number_from(text, decimal_mark(relation.database, f"({relation.query})", text))
    return f"nullif({number}, 'NaN'::DOUBLE)", f"CASE WHEN {number} IS NULL THEN {text} END"


def weight_of(options: SplitOptions, has_amounts: bool, found: events.Events) -> str:
    """SQL for a row's weight: its event's, times its own amount. It is 0 for a blank, and below for a return."""
    weight = amount = "coalesce(amount, 0)" if has_amounts else "1"
    if options.weights:
        cases = " ".join(f"WHEN {literal(event)} THEN '{weight}'::DOUBLE" for event, weight in options.weights.items())
        weight += f" * CASE event {cases} ELSE 0 END"
    returns, dislikes = (events.undoing(found, options, kind) for kind in (events.RETURN, events.DISLIKE))
    # Whatever a return's event is called, what it takes back is a purchase, the heaviest event.
    returned = f"-abs({amount}) * '{max((options.weights or {'': 1}).values())}'::DOUBLE"
    cases = f"WHEN {amount} < 0 THEN {returned}"
    cases += f" WHEN {events.is_among(returns)} THEN {returned}" * bool(returns)
    cases += f" WHEN {events.is_among(dislikes)} THEN -{LARGEST_VALUE}" * bool(dislikes)
    return f"greatest(least(CASE {cases} ELSE {weight} END, {LARGEST_VALUE}), -{LARGEST_VALUE})::FLOAT"


def check_amounts(database: Database, rows: str, name: str, column: str) -> None:
    lowest, highest = database.row(f"SELECT min(amount), max(amount) FROM {rows}")
    for amount in (highest or 0, lowest or 0):
        if abs(amount) > LARGEST_VALUE:
            what = "infinite" if math.isinf(amount) else "too large"
            raise UserError(f"{name}: the weight {amount:g} in {column!r} is {what}; fix or remove such rows")
