"""Which column has which role: by option, by name, or by content. A doubt becomes one question about them all."""

import re
from collections.abc import Sequence

from distrib.data.database import identifier
from distrib.data.dataset import SIDES
from distrib.data.logs import events, names, time_column
from distrib.data.logs.cells import typed_rows
from distrib.data.logs.names import DATE, NUMBER, USUAL_NAMES, best_named, is_time, mostly, number_in, plain
from distrib.data.logs.relation import Cells, Relation, filled_cells
from distrib.data.logs.unclear import Unclear, typed_option
from distrib.data.prepare_options import Columns, SplitOptions
from distrib.errors import UserError

ROLES = ("user", "item", "time", "rating", "weight", "event")
IGNORED = "none"
SHOWN_COLUMNS = 3
# Fewer rows than this may all have one user or one item by chance.
MIN_ROWS_TO_VARY = 20
# Parts of a name that make a column the likelier answer to a question.
HINTS = {"user": re.compile("|".join([*names.USERS, "email|anonym|distinct|cookie|kunde|用户"]))}
HINTS["item"] = re.compile("|".join([*names.ITEMS, "sku|produ[ikt]|artikel|商品"]))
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
    reshaping = _reshaping(relation, chosen, options) if is_first and not options.select else None
    if not doubts and not reshaping:
        return {role: chosen[role] for role in ROLES if role in chosen}
    problem, shown = "", relation
    if not relation.has_header and "user" in doubts:
        problem = "it has no header, and its columns can be read in more than one way"
    if reshaping:
        problem = f"{reshaping[0]!r} holds lists or records, and no single item"
    if reshaping and reshaping[0] not in relation.flat:
        shown = relation.over(f"WITH log AS ({typed_rows(relation)}) {reshaping[1]}")
        doubts = _guess(shown, options)[1]
    for role in (role for role, found in doubts.items() if not found):
        problem = f"found no {role} column for columns.{role}= among {relation.listed}"
        raise UserError(f"{relation.name}: {problem}" + "; select= can take its records apart" * bool(reshaping))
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
        match = relation.named(f"columns.{role}", name)
        # Stars may well be both the rating and the weight.
        if match in chosen.values() and not (role == "weight" and match == chosen.get("rating")):
            raise UserError(f"columns.{role}={name} names a column that already has another role")
        chosen[role] = match
    roles = [role for role in ROLES[:4] if not getattr(options.columns, role)]
    # With a header, the ids are known first and help to tell the events. Without one, the events are set aside first.
    doubts = _by_name(relation, chosen, roles, bool(options.where or options.missing)) if relation.has_header else {}
    free = [name for name in relation.flat if name not in chosen.values()]
    found = [] if options.columns.event else events.candidates(relation, free, options, chosen)
    chosen |= {"event": found[0]} if found else {}
    counts = [name for name in free if plain(name).endswith(names.QUANTITIES)]
    if counts and not options.columns.weight and not chosen.get("event"):
        chosen |= {"weight": counts[0]} if mostly(NUMBER.fullmatch, relation.sampled(counts[0])) else {}
    doubts = doubts if relation.has_header else _by_content(relation, chosen, roles)
    is_asked = len(found) != 1 and not options.columns.event and events.named_by(options) is not None
    return chosen, doubts | ({"event": found} if is_asked else {})


def _by_name(relation: Relation, chosen: dict[str, str], roles: list[str], is_filtered: bool) -> Doubts:
    doubts: Doubts = {}
    for role in roles:
        free = [name for name in relation.kinds if name not in chosen.values()]
        found = best_named(free, USUAL_NAMES[role])
        if role == "time":
            found = time_column.candidates(relation, found, free, chosen)
        if role == "rating" and not found:
            labels = [name for name in free if best_named([name], names.LABELS)]
            found = best_named([name for name in labels if mostly(_is_yes_or_no, relation.sampled(name))], names.LABELS)
        if role in SIDES and (not found or not (is_filtered or _holds_ids(relation, found[0], role))):
            # Snowplow's app_id is the shop, and its user_id mostly empty. But a file may hold the rows of one item.
            likely = _likely(relation, role, free)
            if not found or (likely and HINTS[role].search(plain(likely[0]))):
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
        is_other = is_other or plain(name).endswith(names.QUANTITIES)
        is_usable = not is_other and not time_column.holds_times(relation, name) and _holds_ids(relation, name, side)
        is_code = is_hinted and plain(name).endswith(tuple(names.CODE_WORDS))
        return is_usable, is_hinted, is_code, len(set(cells)) < len(cells)

    ranks = {name: likeness(name) for name in free if name in relation.flat and relation.sampled(name)}
    found = sorted(ranks, key=ranks.__getitem__, reverse=True)
    return [name for name in found if ranks[name][:2] == (True, ranks[found[0]][1])][:SHOWN_COLUMNS]


def _holds_ids(relation: Relation, name: str, side: str) -> bool:
    """Whether a column is mostly filled, and with more than one value."""
    cells, rows, cell = relation.sampled(name), len(relation.sample), f"nullif({identifier(name)}::VARCHAR, '')"
    if rows < MIN_ROWS_TO_VARY:
        return True
    # Magento's item_id numbers the lines of all orders.
    if side == "item" and len(set(cells)) == rows and all(map(str.isdecimal, cells)):
        return sorted(cells, key=float) != cells or float(cells[-1]) - float(cells[0]) > 3 * rows
    is_shown = len(set(cells)) > 1 and 2 * len(cells) >= rows
    return is_shown or bool(relation.row(f"min({cell}) < max({cell}) AND 2 * count({cell}) >= count(*)")[0])


def unnesting(name: str, table: str) -> str:
    """A query with a row for each part of a column's lists, and a column for each field of its records."""
    return f"SELECT * EXCLUDE ({identifier(name)}), unnest({identifier(name)}, recursive := true) AS item FROM {table}"


def _reshaping(relation: Relation, chosen: dict[str, str], options: SplitOptions) -> tuple[str, str] | None:
    """A column whose cells are lists of items, and the query that gives each of them a row."""
    item = chosen.get("item", "")
    nested = [name for name in relation.kinds if name not in relation.flat]
    if chosen.get("user") in nested:
        # MongoDB writes each id as a record of one field.
        return chosen["user"], "SELECT unnest(log, recursive := true, keep_parent_names := true) FROM log"
    # Amplitude's `app` has the name of an item, and one value.
    is_named = (best_named([item], USUAL_NAMES["item"]) or HINTS["item"].search(plain(item))) and item in relation.flat
    is_lacking = not is_named or (len(set(relation.sampled(item))) == 1 and len(relation.sample) >= MIN_ROWS_TO_VARY)
    for name in nested:
        words = "".join([name, *relation.sampled(name)[:1]]).lower()
        if name == item or (is_lacking and not options.columns.item and re.search("item|product|sku|event", words)):
            return name, unnesting(name, "log")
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
