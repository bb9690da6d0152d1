"""A log's events: which column has them, and which of them are liked."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from distrib.data.database import Database, literal
from distrib.data.logs import names
from distrib.data.logs.relation import Relation
from distrib.data.logs.unclear import Unclear, typed_option
from distrib.data.prepare_options import SplitOptions
from distrib.errors import UserError

MAX_EVENTS, SHOWN_EVENTS = 50, 10
# These match an event in `plain` spelling.
_ORDINARY = re.compile(r"view|click|cart|basket|purchase|buy|order|^like|play|watch|favou?rite")
# A return undoes one purchase, and a dislike all that came before it. The other negative events undo nothing.
RETURN = re.compile(r"cancel|refund|return(s|ed)?$")
DISLIKE = re.compile(r"dislike|thumbs?down|downvote|notinterested|^un(like|fav|follow|sav|subscri|wish|star)")
_NEGATIVE = re.compile(rf"{RETURN.pattern}|{DISLIKE.pattern}|remov|delet|^(hide|hidden|block|skip|reject)(s|p?ed)?$")


class Events(NamedTuple):
    rows: dict[str, int]
    negative: list[str]  # those that are not liked, though no option says so
    unrated: list[str]  # those that come without a rating as a rule, as views do beside reviews

    def __str__(self) -> str:
        shown = [f"{event[:40]} {rows:,}" for event, rows in self.rows.items()]
        negative = f"; seen but not liked, unless weights= says so: {listed(self.negative)}" * bool(self.negative)
        return f"Events: {', '.join(shown[:SHOWN_EVENTS])}{', …' * (len(shown) > SHOWN_EVENTS)}{negative}"


def is_negative(event: str) -> bool:
    return bool(_NEGATIVE.search(names.plain(event)))


def undoing(found: Events, options: SplitOptions, kind: re.Pattern[str]) -> list[str]:
    """The events of that kind, unless an option makes them liked."""
    unliked = [*found.negative, *(event for event, weight in (options.weights or {}).items() if not weight)]
    return [event for event in unliked if kind.search(names.plain(event))]


def named_by(options: SplitOptions) -> set[str] | None:
    """The events that the options name; None without such options."""
    given = [each for each in (options.weights, options.hits, options.seen) if each is not None]
    return set().union(*given) if given else None


def candidates(relation: Relation, free: list[str], options: SplitOptions) -> list[str]:
    """A column of events has the ones that the options name, or a dislike among ordinary ones, or a usual name."""
    usual, ids = names.USUAL_NAMES["event"], [*names.USUAL_NAMES["user"], *names.USUAL_NAMES["item"]]
    cells = {name: relation.sampled(name) for name in free if not names.best_named([name], ids)}
    if (wanted := named_by(options)) is not None:
        holding = [name for name in cells if wanted.intersection(cells[name])]
        return names.best_named(holding or free, usual) or holding
    few = {name: list(map(names.plain, own)) for name, own in cells.items() if len(set(own)) <= MAX_EVENTS}
    ordinary = [name for name in few if names.mostly(_ORDINARY.search, few[name], 0.4)]
    telling = [name for name in ordinary if any(len(event) < 30 and is_negative(event) for event in set(few[name]))]
    named = names.best_named(ordinary, usual) or names.best_named(list(few), usual[:1])
    return (names.best_named(telling, usual) or named or telling)[:1]


def survey(database: Database, rows: str, options: SplitOptions, rated_before: Iterable[str]) -> Events:
    found = database.rows(
        f"SELECT event, count(*), count(rating) FROM {rows} WHERE event <> '' GROUP BY 1 ORDER BY 2 DESC, 1"
    )
    decided = options.weights or options.hits or ()
    return Events(
        {event: count for event, count, _ in found},
        [event for event, _, _ in found if event not in decided and is_negative(event)],
        [event for event, count, rated in found if 2 * rated < count and event not in rated_before],
    )


def check_first(events: Events, name: str, column: str, options: SplitOptions) -> None:
    """A misspelt event is caught in the first log; a later day may lack any, or have a new one."""
    if options.weights and (unweighted := [event for event in events.rows if event not in options.weights]):
        weights = options.weights | {event: int(event not in events.negative) for event in unweighted}
        problem = f"{column!r} has {'an event' if len(unweighted) == 1 else 'events'} with no weight"
        hint = "in place of yours; 0 keeps an event from being learned"
        raise Unclear(f"{name}: {problem}: {listed(unweighted)}", weights_option(weights), hint=hint)
    for key, named in (("hits", options.hits), ("seen", options.seen)):
        unknown = set(named or ()) - {*events.rows, *(options.weights or ())}
        if named and (unknown or (key == "hits" and events.rows.keys().isdisjoint(named))):
            shown = listed(sorted(unknown or named))
            raise UserError(f"{key}= names {shown}, and the events of {name} are {listed(events.rows)}")


def weights_option(weights: dict[str, float]) -> str:
    return typed_option("weights", "{" + ",".join(f"{event}:{weight:g}" for event, weight in weights.items()) + "}")


def is_among(events: Iterable[str] | None) -> str:
    if events is None:
        return "true"
    return f"coalesce(event IN ({shown}), false)" if (shown := ", ".join(map(literal, events))) else "false"


def listed(events: Iterable[str]) -> str:
    shown = [repr(event[:40]) for event in events]
    return ", ".join(shown[:SHOWN_EVENTS]) + ", …" * (len(shown) > SHOWN_EVENTS)
