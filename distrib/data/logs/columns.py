"""Which column has which role: by option, by name, or by content. A doubt becomes one question about them all."""

import re
from collections.abc import Sequence

from distrib.data.database import identifier
from distrib.data.dataset import SIDES
from distrib.data.logs import events, names, time_column
from distrib.data.logs.names import DATE, NUMBER, USUAL_NAMES, best_named, is_time, mostly, number_in, plain
from distrib.data.logs.relation import NESTED, Cells, Relation, filled_cells
from distrib.data.logs.unclear import Unclear, typed_option
from distrib.data.logs.where import typed_rows
from distrib.data.prepare_options import Columns, SplitOptions
from distrib.errors import UserError

ROLES = ("user", "item", "time", "rating", "weight", "event")
IGNORED = "none"
SHOWN_COLUMNS = 3
# Fewer rows than this may all have one user or one item by chance.
MIN_ROWS_TO_VARY = 20
HINTS = {"user": re.compile("|".join([*names.USERS, "email"])), "item": re.compile("|".join([*names.ITEMS, "sku"]))}
LISTED_ID = "[A-Za-z0-9_./:#+=-]+"
ASIN = re.compile(r"[0-9]{9}[0-9X]|B0[0-9A-Z]{8}")
AMAZON_REVIEWER = re.compile(r"A[0-9A-Z]{9,}")

# For each role in doubt, its columns from the likeliest.
Doubts = dict[str, list[str]]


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


def choose_columns(relation: Relation, options: SplitOptions, is_first: bool = False) -> dict[str, str]:
    """The column of each role that the file has."""
    chosen, doubts = _guess(relation, options)
    reshaping = _reshaping(relation, chosen, doubts) if is_first and not options.select else None
    if not doubts and not reshaping:
        return {role: chosen[role] for role in ROLES if role in chosen}
    problem, shown = "", relation
    if not relation.has_header and "user" in doubts:
        problem = "it has no header, and its columns can be read in more than one way"
    if reshaping:
        problem = f"{reshaping[0]!r} holds lists or records, and no single item"
    if reshaping and NESTED.match(relation.kinds[reshaping[0]]):
        shown = Relation(relation.database, relation.name, f"WITH log AS ({typed_rows(relation)}) {reshaping[1]}")
        doubts = _guess(shown, options)[1]
    for role in (role for role, found in doubts.items() if not found):
        raise UserError(f"{relation.name}: found no {role} column for columns.{role}= among {relation.listed}")
    problem = problem or ", and ".join(
        f"the {role} could be " + " or ".join("absent" if name == IGNORED else repr(name[:40]) for name in found)
        for role, found in doubts.items()
    )
    # The choices differ in the first role, and settle all the others.
    settled = [f"columns.{role}={shown.spelt(found[0])}" for role, found in doubts.items()]
    settled += [typed_option("select", reshaping[1])] if reshaping else []
    choices = [" ".join(settled)]
    for role, found in list(doubts.items())[:1] if len(settled) == 1 else ():
        choices = [f"columns.{role}={shown.spelt(name)}" for name in found]
        if role == "rating" and not shown.has_header and mostly(NUMBER.fullmatch, shown.sampled(found[-1])):
            choices.insert(1, f"columns.weight={shown.spelt(found[-1])}")
    begins = ", ".join(repr(cell or "")[1:-1][:40] for row in relation.sample[:1] for cell in row[:12])
    raise Unclear(f"{relation.name}: {problem}", *choices, hint=f"its first row is {begins}")


def _guess(relation: Relation, options: SplitOptions) -> tuple[dict[str, str], Doubts]:
    chosen: dict[str, str] = {}
    for role in ROLES:
        if (name := getattr(options.columns, role)) is None or (name == IGNORED and role not in SIDES):
            continue
        if (match := relation.find(name)) is None:
            raise UserError(f"{relation.name}: there is no column {name!r} for columns.{role}= among {relation.listed}")
        # Stars may well be both the rating and the weight.
        if match in chosen.values() and not (role == "weight" and match == chosen.get("rating")):
            raise UserError(f"columns.{role}={name} names a column that already has another role")
        chosen[role] = match
    doubts: Doubts = {}
    free = [name for name, kind in relation.kinds.items() if name not in chosen.values() and not NESTED.match(kind)]
    if not options.columns.event:
        found = events.candidates(relation, free, options)
        chosen |= {"event": found[0]} if found else {}
        doubts |= {"event": found} if len(found) != 1 and events.named_by(options) is not None else {}
    if not options.columns.weight and "event" not in chosen:
        counts = [name for name in free if plain(name).endswith(("quantity", "qty"))]
        chosen |= {"weight": counts[0]} if counts and mostly(NUMBER.fullmatch, relation.sampled(counts[0])) else {}
    roles = [role for role in ROLES[:4] if not getattr(options.columns, role)]
    is_filtered = bool(options.where or options.missing)
    guessed = (
        _by_name(relation, chosen, roles, is_filtered) if relation.has_header else _by_content(relation, chosen, roles)
    )
    return chosen, guessed | doubts


def _by_name(relation: Relation, chosen: dict[str, str], roles: list[str], is_filtered: bool) -> Doubts:
    doubts: Doubts = {}
    for role in roles:
        free = [name for name in relation.kinds if name not in chosen.values()]
        found = best_named(free, USUAL_NAMES[role])
        if role == "time":
            found = time_column.candidates(relation, found, free, chosen)
        if role == "rating" and not found:
            labels = [name for name in free if names.is_label(name) and mostly(_is_yes_or_no, relation.sampled(name))]
            found = best_named(labels, names.LABELS)
        if role in SIDES and (not found or not (is_filtered or _holds_ids(relation, found[0]))):
            # Snowplow's app_id is the shop, and its user_id mostly empty. But a file may hold the rows of one item.
            likely = _likely(relation, role, free)
            if not found or any(HINTS[role].search(plain(name)) and _holds_ids(relation, name) for name in likely):
                found = doubts[role] = likely
        if len(found) > 1:
            doubts[role] = found
        chosen |= {role: found[0]} if found else {}
    return doubts


def _likely(relation: Relation, side: str, free: list[str]) -> list[str]:
    """The columns that could hold a side's ids, by their names and their cells."""

    def likeness(name: str) -> tuple[bool, ...]:
        cells, is_hinted = relation.sampled(name), bool(HINTS[side].search(plain(name)))
        is_other = not is_hinted and any(best_named([name], ranks) for ranks in USUAL_NAMES.values())
        is_usable = not is_other and not time_column.holds_times(relation, name) and _holds_ids(relation, name)
        is_code = is_hinted and plain(name).endswith(tuple(names.CODE_WORDS))
        return is_usable, is_hinted, is_code, len(set(cells)) < len(cells)

    ranks = {name: likeness(name) for name in free if not NESTED.match(relation.kinds[name]) and relation.sampled(name)}
    found = sorted(ranks, key=ranks.__getitem__, reverse=True)
    return [name for name in found if ranks[name][:2] == (True, ranks[found[0]][1])][:SHOWN_COLUMNS]


def _holds_ids(relation: Relation, name: str) -> bool:
    """Whether a column is mostly filled, and with more than one value."""
    cells, rows = relation.sampled(name), len(relation.sample)
    if rows < MIN_ROWS_TO_VARY or (len(set(cells)) > 1 and 2 * len(cells) >= rows):
        return True
    column = f"SELECT nullif({identifier(name)}::VARCHAR, '') AS cell FROM ({relation.query})"
    return bool(
        relation.database.value(f"SELECT min(cell) < max(cell) AND 2 * count(cell) >= count(*) FROM ({column})")
    )


def _reshaping(relation: Relation, chosen: dict[str, str], doubts: Doubts) -> tuple[str, str] | None:
    """A column whose cells are lists of items, and the query that gives each of them a row."""
    item = chosen.get("item", "")
    is_lacking = "item" in doubts and not HINTS["item"].search(plain(item))
    for name in (name for name, kind in relation.kinds.items() if NESTED.match(kind)):
        words = "".join([name, *relation.sampled(name)[:1]]).lower()
        if name == item or (is_lacking and re.search("item|product|sku|event", words)):
            column = identifier(name)
            return name, f"SELECT * EXCLUDE ({column}), unnest({column}, recursive := true) AS item FROM log"
    rows = [re.findall(LISTED_ID, cell) for cell in (relation.sampled(item) if item else ()) if cell.isascii()]
    firsts, later = {row[0] for row in rows if row}, {part for row in rows for part in row[1:]}
    # Unlike the words of a title or the parts of a key, listed ids have digits and come in any place.
    if len(firsts & later) > max(3, len(firsts) / 3) and all(re.search("[0-9]", part) for part in firsts | later):
        parts = f"unnest(regexp_extract_all({identifier(item)}, $${LISTED_ID}$$))"
        return item, f"SELECT * REPLACE ({parts} AS {identifier(item)}) FROM log"
    return None


def _by_content(relation: Relation, chosen: dict[str, str], roles: list[str]) -> Doubts:
    """Without a header the user comes before the item, and a rating after both."""
    cells = {name: own for name in relation.kinds if name not in chosen.values() and (own := relation.sampled(name))}
    free, sides = list(cells), [role for role in roles if role in SIDES]
    times = [name for name in free if mostly(is_time, cells[name])] if len(free) > len(sides) else []
    # Long numeric ids look like epoch times, so where dates or trailing columns compete, they win.
    times = [name for name in times if mostly(DATE.fullmatch, cells[name])] or (
        [name for name in times if name not in free[: len(sides)]] or times
    )
    free = [name for name in free if name not in times[:1]]
    is_doubtful = "time" in roles and len(times) > 1
    if sides and len(free) > len(sides) and _counts_rows(cells[free[0]]):
        free, is_doubtful = free[1:], True
    if len(sides) == len(free[:2]) == 2 and _is_item_first(*(cells[name] for name in free[:2])):
        free[:2], is_doubtful = free[1::-1], True
    extra = free[len(sides) :]
    rated = [name for name in extra if mostly(_is_rating, cells[name], 0.97)]
    found: Doubts = {side: free[place : place + 1] for place, side in enumerate(sides)}
    found |= {"time": times[:1], "rating": rated if len(extra) == 1 else []}
    chosen |= {role: found[role][0] for role in roles if found[role]}
    if len(extra) > 1 or "rating" in chosen.keys() - roles:
        is_doubtful |= bool(extra and (sides or ("rating" in roles and rated)))
    if is_doubtful or len(free) < len(sides):
        return {role: found[role] or [IGNORED] * (role not in SIDES) for role in roles}
    return {"rating": [IGNORED, *extra]} if sides and extra and "rating" in roles and not rated else {}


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
