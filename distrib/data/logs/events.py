"""A log's events: which column has them, which of them are liked, and what each row counts for."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from distrib.data.database import literal
from distrib.data.logs import names
from distrib.data.logs.relation import Relation
from distrib.data.logs.unclear import Unclear, typed_option
from distrib.data.prepare_options import LARGEST_VALUE, SplitOptions
from distrib.errors import UserError

MAX_EVENTS, SHOWN_EVENTS = 50, 10
# These match an event in `plain` spelling.
_ORDINARY = re.compile(r"view|click|cart|basket|purchase|buy|order|^like|play|watch|favou?rite")
# A return undoes one purchase, and a dislike all that came before it. A removal undoes nothing.
_RETURN = r"cancel|refund|return(s|ed)?($|request|item|order)"
_DISLIKE = r"dislike|thumbs?down|downvote|notinterested|^(do)?no?tlike|^hated?$|^negative|不喜欢"
_DISLIKE += r"|^un(like|fav|follow|sav|subscri|wish|star)"
_REMOVAL = r"remov|delet|entfern|elimin|supprim|удал|删除|移除|削除|^hide"
_REMOVAL += r"|^(item|product|post|song|track|video)?(hid(e|den)|block|skip|reject|dismiss|report(spam)?)(s|p?ed)?$"


@dataclass
class Events:
    options: SplitOptions
    rows: dict[str, int]
    unrated: list[str]  # those that come without a rating as a rule, as views do beside reviews

    def __str__(self) -> str:
        shown = [f"{event[:40]} {rows:,}" for event, rows in self.rows.items()]
        negative = f"; seen but not liked, unless weights= says so: {listed(self.negative)}" * bool(self.negative)
        return f"Events: {', '.join(shown[:SHOWN_EVENTS])}{', …' * (len(shown) > SHOWN_EVENTS)}{negative}"

    @property
    def negative(self) -> list[str]:
        """Those that are not liked, though no option says so."""
        decided = self.options.weights or self.options.hits or ()
        return [event for event in self.rows if event not in decided and is_negative(event)]

    def undoing(self, kind: str = f"{_RETURN}|{_DISLIKE}") -> list[str]:
        """The events of that kind, unless an option makes them liked."""
        unliked = [*self.negative, *(event for event, weight in (self.options.weights or {}).items() if not weight)]
        return [event for event in unliked if re.search(kind, names.plain(event))]

    def weight(self, amount: str) -> str:
        """SQL for a row's weight: its event's, times its own amount. It is below 0 for a return."""
        weights = self.options.weights or {}
        cases = " ".join(f"WHEN {literal(event)} THEN '{weight}'::DOUBLE" for event, weight in weights.items())
        # Whatever a return's event is called, what it takes back is a purchase, the heaviest event.
        weight = f"""CASE WHEN {amount} < 0 OR {is_among(self.undoing(_RETURN))}
                THEN -abs({amount}) * '{max(weights.values(), default=1)}'::DOUBLE
            WHEN {is_among(self.undoing(_DISLIKE))} THEN -{LARGEST_VALUE}
            ELSE {amount} * {f"CASE event {cases} ELSE 0 END" if weights else 1} END"""
        return f"greatest(least({weight}, {LARGEST_VALUE}), -{LARGEST_VALUE})::FLOAT"

    def check_first(self, name: str, column: str) -> None:
        """A misspelt event is caught in the first log; a later day may lack any, or have a new one."""
        options = self.options
        if options.weights and (unweighted := [event for event in self.rows if event not in options.weights]):
            weights = options.weights | {event: int(event not in self.negative) for event in unweighted}
            choice = typed_option("weights", "{" + ",".join(f"{key}:{each:g}" for key, each in weights.items()) + "}")
            problem = f"{column!r} has {'an event' if len(unweighted) == 1 else 'events'} with no weight"
            hint = "in place of yours; 0 keeps an event from being learned"
            raise Unclear(f"{name}: {problem}: {listed(unweighted)}", choice, hint=hint)
        for key, named in (("hits", options.hits), ("seen", options.seen)):
            unknown = set(named or ()) - {*self.rows, *(options.weights or ())}
            if named and (unknown or (key == "hits" and self.rows.keys().isdisjoint(named))):
                shown = listed(sorted(unknown or named))
                raise UserError(f"{key}= names {shown}, and the events of {name} are {listed(self.rows)}")


def check_options(options: SplitOptions) -> None:
    if options.hits is not None and not options.hits:
        raise UserError("hits= names no event, so nothing could be scored")
    if options.weights is not None and not any(options.weights.values()):
        raise UserError("weights= gives no event a weight above 0")
    if options.weights and options.hits and not any(options.weights.get(event, 1) for event in options.hits):
        raise UserError("hits= names only events of weight 0, which are never hits; give one a weight")


def is_negative(event: str) -> bool:
    return bool(re.search(f"{_RETURN}|{_DISLIKE}|{_REMOVAL}", names.plain(event)))


def named_by(options: SplitOptions) -> set[str] | None:
    """The events that the options name; None without such options."""
    given = [each for each in (options.weights, options.hits, options.seen) if each is not None]
    return set().union(*given) if given else None


def candidates(relation: Relation, free: list[str], options: SplitOptions, chosen: dict[str, str]) -> list[str]:
    """A column of events has the ones that the options name, or a dislike, or a usual name."""
    usual, ids = names.USUAL_NAMES["event"], [*names.USUAL_NAMES["user"], *names.USUAL_NAMES["item"]]
    cells = {name: relation.sampled(name) for name in free if not names.best_named([name], ids)}
    if (wanted := named_by(options)) is not None:
        holding = [name for name in cells if wanted.intersection(cells[name])]
        return names.best_named(holding or free, usual) or holding
    few = {name: own for name, own in cells.items() if len(set(own)) <= MAX_EVENTS}
    ordinary = [name for name in few if names.mostly(lambda cell: _ORDINARY.search(names.plain(cell)), few[name], 0.4)]
    sides = [chosen[side] for side in ("user", "item") if side in chosen]
    short = {name: [event for event in map(names.plain, set(few[name])) if len(event) < 30] for name in few}
    # The category "Hair removal" is no event: it is the same in all the rows of an item.
    acts = [name for name in few if sides[1:] and all(relation.varies_within(name, side) for side in sides)]
    telling = [name for name in ordinary if any(map(is_negative, short[name]))]
    telling += [name for name in acts if any(re.search(f"{_DISLIKE}|{_REMOVAL}", event) for event in short[name])]
    named = names.best_named(ordinary, usual) or names.best_named(list(few), usual[:1])
    # A removal may come after the sampled rows. But events would keep quantities from marking returns.
    has_quantities = any(names.plain(name).endswith(names.QUANTITIES) for name in free)
    likely = [name for name in acts if name in ordinary and not has_quantities]
    return (names.best_named(telling, usual) or named or telling or likely)[:1]


def is_among(events: Iterable[str] | None) -> str:
    if events is None:
        return "true"
    return f"coalesce(event IN ({shown}), false)" if (shown := ", ".join(map(literal, events))) else "false"


def listed(events: Iterable[str]) -> str:
    shown = [repr(event[:40]) for event in events]
    return ", ".join(shown[:SHOWN_EVENTS]) + ", …" * (len(shown) > SHOWN_EVENTS)
