"""Which column has which role: by option, by name, or by content."""

import re
from collections.abc import Sequence

from distrib.data.logs import names, time_column
from distrib.data.logs.names import DATE, NUMBER, USUAL_NAMES, best_named, is_time, mostly, number_in, plain
from distrib.data.logs.relation import Cells, Relation, filled_cells
from distrib.data.logs.unclear import Unclear
from distrib.data.prepare_options import Columns, SplitOptions
from distrib.errors import UserError

ROLES = ("user", "item", "time", "rating", "weight", "event")
IGNORED = "none"
SHOWN_ROWS = 3
ASIN = re.compile(r"[0-9]{9}[0-9X]|B0[0-9A-Z]{8}")
AMAZON_REVIEWER = re.compile(r"A[0-9A-Z]{9,}")


def given_names(wanted: Columns) -> list[str]:
    return [name for role in ROLES if (name := getattr(wanted, role)) and name != IGNORED and not name.isdecimal()]


def is_header(cells: Sequence[str], named: Sequence[str]) -> bool:
    usual = (rank for role in ("user", "item", "time", "rating") for rank in USUAL_NAMES[role])
    known = {plain(name) for name in named}.union(*usual) - {""}
    return sum(plain(cell) in known for cell in cells) >= 2


def stands_apart(first: Sequence[str], rest: Cells) -> bool:
    """Whether a first row is a header all the same: it has one usual name, or words above numbers or dates."""

    def is_value(cell: str) -> bool:
        return bool(NUMBER.fullmatch(cell.strip()) or DATE.fullmatch(cell.strip()))

    if any(map(is_value, first)):
        return False
    sides = {"id"}.union(*USUAL_NAMES["user"], *USUAL_NAMES["item"])
    if any(plain(cell) in sides and cell not in filled_cells(rest, place) for place, cell in enumerate(first)):
        return True
    words = [place for place, cell in enumerate(first) if cell.strip().lower() not in names.BLANKS]
    return any(mostly(is_value, filled_cells(rest, place)) for place in words)


def find_named(relation: Relation, name: str) -> str | None:
    """The one column that has this name in any spelling, or this number."""
    own = list(relation.kinds)
    matches = [name] if name in own else [other for other in own if plain(other) == plain(name)]
    if not matches and name.isdecimal() and 1 <= int(name) <= len(own):
        matches = [own[int(name) - 1]]
    return matches[0] if len(matches) == 1 else None


def choose_columns(relation: Relation, options: SplitOptions) -> dict[str, str]:
    """The column of each role that the file has."""
    chosen: dict[str, str] = {}
    for role in ROLES:
        if (name := getattr(options.columns, role)) is None or (name == IGNORED and role not in ("user", "item")):
            continue
        if (match := find_named(relation, name)) is None:
            raise _unclear(relation, f"there is no column {name!r}", f"columns.{role}= with a name or a number from 1")
        # Stars may well be both the rating and the weight.
        if match in chosen.values() and not (role == "weight" and match == chosen.get("rating")):
            raise UserError(f"columns.{role}={name} names a column that already has another role")
        chosen[role] = match
    has_events = any(value is not None for value in (options.weights, options.hits, options.seen))
    needed = ["user", "item", *["event"] * has_events]
    open_roles = [role for role in ROLES if role in (*needed, "time", "rating") and not getattr(options.columns, role)]
    if open_roles:
        by = _by_name if relation.has_header else _by_content
        chosen = by(relation, chosen, open_roles)
    if missing := [role for role in needed if role not in chosen]:
        advice = " ".join(f"columns.{role}=NAME" for role in missing)
        raise _unclear(relation, f"found no {' or '.join(missing)} column", advice)
    return {role: chosen[role] for role in ROLES if role in chosen}


def _unclear(relation: Relation, problem: str, advice: str) -> Unclear:
    rows = [list(relation.kinds), *relation.sample[:SHOWN_ROWS]]
    shown = " / ".join(", ".join(repr(cell or "")[1:-1][:40] for cell in row[:12]) for row in rows)
    return Unclear(f"{relation.name}: {problem}", f"add {advice}. It begins: {shown}")


def _by_name(relation: Relation, chosen: dict[str, str], roles: list[str]) -> dict[str, str]:
    for role in roles:
        free = [name for name in relation.kinds if name not in chosen.values()]
        matches = best_named(free, USUAL_NAMES[role])
        if role == "time":
            matches = time_column.candidates(relation, matches, free, chosen)
        if role == "rating" and not matches:
            labels = [name for name in free if names.is_label(name) and mostly(_is_yes_or_no, relation.sampled(name))]
            matches = best_named(labels, names.LABELS)
        if len(matches) > 1:
            shown = " or ".join("absent" if name == IGNORED else repr(name) for name in matches)
            choices = " or ".join(f"columns.{role}={name}" for name in matches)
            raise _unclear(relation, f"the {role} could be {shown}", choices)
        if matches:
            chosen[role] = matches[0]
    return chosen


def _by_content(relation: Relation, chosen: dict[str, str], roles: list[str]) -> dict[str, str]:
    """Without a header the user comes before the item, and a rating after both."""
    cells = {
        name: filled for name in relation.kinds if name not in chosen.values() and (filled := relation.sampled(name))
    }
    free, sides = list(cells), [role for role in roles if role in ("user", "item")]
    unclear = _unclear(
        relation,
        "it has no header, and its columns can be read in more than one way",
        "their numbers, such as columns.user=1 columns.item=2 columns.rating=3 columns.time=none",
    )
    if len(free) > len(sides):
        times = [name for name in free if mostly(is_time, cells[name])]
        # Long numeric ids look like epoch times, so where dates or trailing columns compete, they win.
        times = [name for name in times if mostly(DATE.fullmatch, cells[name])] or (
            [name for name in times if name not in free[: len(sides)]] or times
        )
        if "time" in roles and len(times) > 1:
            raise unclear
        if "time" in roles and times:
            chosen["time"] = times[0]
        if times:
            free.remove(times[0])
    chosen |= dict(zip(sides, free, strict=False))
    extra = free[len(sides) :]
    if len(sides) == len(free[:2]) == 2 and _is_item_first(*(cells[name] for name in free[:2])):
        raise unclear
    if sides and extra and _counts_rows(cells[free[0]]):
        raise unclear
    if len(extra) == 1 and "rating" not in roles and "rating" not in chosen:
        return chosen
    if len(extra) == 1 and "rating" in roles:
        if mostly(_is_rating, cells[extra[0]], 0.97):
            return chosen | {"rating": extra[0]}
        if sides:
            number = list(relation.kinds).index(extra[0]) + 1
            problem = f"it has no header, and column {number} could be a rating or something else, such as a count"
            raise _unclear(
                relation, problem, f"columns.rating={number}, columns.weight={number} or columns.rating=none"
            )
    if extra and (sides or ("rating" in roles and any(mostly(_is_rating, cells[name]) for name in extra))):
        raise unclear
    return chosen


def _is_yes_or_no(cell: str) -> bool:
    return cell.lower() in names.YES + names.NO


def _is_rating(cell: str) -> bool:
    return -10 <= number_in(cell) <= 10


def _is_item_first(first: list[str], second: list[str]) -> bool:
    """Some of Amazon's rating files begin with the item."""
    return mostly(ASIN.fullmatch, first) and mostly(AMAZON_REVIEWER.fullmatch, second)


def _counts_rows(cells: list[str]) -> bool:
    """Whether a column is 0, 1, 2, … or 1, 2, 3, …, as an index that was saved with the table is."""
    return len(cells) > 2 and any(cells == [str(start + row) for row in range(len(cells))] for start in (0, 1))
