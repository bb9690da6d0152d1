"""Which columns are the user, item, time and rating: by option, by name, or by content."""

import re
from collections.abc import Callable, Sequence

from distrib.data.prepare_options import Columns
from distrib.errors import UserError

ROLES = ("user", "item", "time", "rating")
IGNORED = "none"
SHOWN_ROWS = 3

Rows = Sequence[Sequence[str | None]]

_USERS = ("user", "customer", "client", "member", "visitor", "reviewer", "account", "buyer", "shopper")
_ITEMS = ["item", "movie", "product", "article", "book", "song", "track", "video", "business", "anime", "game", "app"]
_ITEMS += ["artist", "recipe", "news", "content", "venue", "film"]
# For each role, its names from the surest to the least sure. Two columns in one rank cannot be told apart.
USUAL_NAMES = {
    "user": [
        {"uid", *(noun + suffix for noun in _USERS for suffix in ("id", "no", "number", "key", "idx"))},
        {*_USERS, "username"},
        {"sessionid", "session"},
    ],
    "item": [
        {"iid", "asin", "sku", "isbn", "stockcode"}
        | {noun + suffix for noun in _ITEMS for suffix in ("id", "no", "number", "key", "code", "idx")},
        {*_ITEMS, "parentasin"},
    ],
    "time": [
        {"timestamp", "ts", "datetime", "unixtime", "unixreviewtime", "eventtime", "eventtimestamp", "epoch"}
        | {"timestampms", "timems", "tsms"},
        {"time", "date", "createdat", "eventdate", "reviewtime", "invoicedate", "orderdate", "purchasedate", "tdat"}
        | {"ratedat", "transactiondate", "occurredat"},
        {"dt", "ds"},
    ],
    "rating": [{"rating", "ratings", "overall", "stars", "starrating", "bookrating", "userrating"}, {"score"}],
}
NUMBER = re.compile(r"[-+]?[0-9]+([.,][0-9]*)?([eE][-+]?[0-9]+)?")
DATE = re.compile(r"[0-9]{1,4}[-/. ]\w{1,9}[-/. ][0-9]{2,4}\b.*|[0-9-]{10}T.*|[A-Za-z]{3,9} [0-9]{1,2},? [0-9]{4}.*")
ASIN = re.compile(r"[0-9]{9}[0-9X]|B0[0-9A-Z]{8}")
AMAZON_REVIEWER = re.compile(r"A[0-9A-Z]{9,}")
TIME_LIKE_NAME = re.compile(r"(?i:(^|[ _-])(time|date|timestamp|datetime)\b|_(at|ts)$)|[a-z](Time|Date|At)$")


def plain(name: str) -> str:
    """`Customer ID`, `customerId` and `customer_id:token` are one name."""
    return re.sub(r"[\W_]", "", re.sub(r":(token|float)$|\(.*\)$", "", name.strip())).lower()


def best_named(names: Sequence[str], ranks: Sequence[set[str]]) -> list[str]:
    """The names in the first rank that has any."""
    return next(filter(None, ([name for name in names if plain(name) in rank] for rank in ranks)), [])


def given_names(wanted: Columns) -> list[str]:
    return [name for role in ROLES if (name := getattr(wanted, role)) and name != IGNORED and not name.isdecimal()]


def is_header(cells: Sequence[str], named: Sequence[str]) -> bool:
    known = {plain(name) for name in named}.union(*(rank for ranks in USUAL_NAMES.values() for rank in ranks))
    return sum(plain(cell) in known - {""} for cell in cells) >= 2


def stands_apart(first: Sequence[str], rest: Rows) -> bool:
    """Whether a first row is a header all the same: it has one usual name, or words above numbers or dates."""

    def is_value(cell: str) -> bool:
        return bool(NUMBER.fullmatch(cell.strip()) or DATE.fullmatch(cell.strip()))

    if any(map(is_value, first)):
        return False
    sides = set().union(*USUAL_NAMES["user"], *USUAL_NAMES["item"])
    if any(plain(cell) in sides and cell not in _cells(rest, place) for place, cell in enumerate(first)):
        return True
    return any(cell and _mostly(is_value, _cells(rest, place)) for place, cell in enumerate(first))


def choose_columns(
    file: str, names: list[str], has_header: bool, wanted: Columns, sample: Callable[[], Rows]
) -> dict[str, str]:
    """The column of each role that the file has. `sample` gives its first rows as text."""

    def refuse(problem: str, advice: str) -> UserError:
        rows = [names, *sample()[:SHOWN_ROWS]]
        shown = " / ".join(", ".join(repr(cell or "")[1:-1][:40] for cell in row[:12]) for row in rows)
        return UserError(f"{file}: {problem}; add {advice}. It begins: {shown}")

    chosen: dict[str, str] = {}
    for role in ROLES:
        if (name := getattr(wanted, role)) is None or (name == IGNORED and role in ("time", "rating")):
            continue
        matches = [name] if name in names else [other for other in names if plain(other) == plain(name)]
        if not matches and name.isdecimal() and 1 <= int(name) <= len(names):
            matches = [names[int(name) - 1]]
        if len(matches) != 1:
            raise refuse(f"there is no column {name!r}", f"columns.{role}= with a name or a number from 1")
        if matches[0] in chosen.values():
            raise UserError(f"columns.{role}={name} names a column that already has another role")
        chosen[role] = matches[0]
    open_roles = [role for role in ROLES if getattr(wanted, role) is None]
    by = _by_name if has_header else _by_content
    chosen |= by(names, [name for name in names if name not in chosen.values()], open_roles, sample, refuse)
    if missing := [role for role in ("user", "item") if role not in chosen]:
        raise refuse(f"found no {' or '.join(missing)} column", " ".join(f"columns.{role}=NAME" for role in missing))
    return {role: chosen[role] for role in ROLES if role in chosen}


def _by_name(
    names: list[str], free: list[str], roles: list[str], sample: Callable[[], Rows], refuse: Callable[..., UserError]
) -> dict[str, str]:
    chosen = {}
    for role in roles:
        matches = best_named(free, USUAL_NAMES[role])
        if role == "time" and not matches:
            likely = [name for name in free if TIME_LIKE_NAME.search(name)]
            matches = [name for name in likely if _mostly(is_time, _cells(sample(), names.index(name)))]
        if len(matches) > 1:
            choices = " or ".join(f"columns.{role}={name}" for name in matches)
            raise refuse(f"the {role} could be {' or '.join(map(repr, matches))}", choices)
        if matches:
            chosen[role] = matches[0]
    return chosen


def _by_content(
    names: list[str], free: list[str], roles: list[str], sample: Callable[[], Rows], refuse: Callable[..., UserError]
) -> dict[str, str]:
    """Without a header the user comes before the item, and a rating after both."""
    rows = sample()
    cells = {name: filled for name in free if (filled := _cells(rows, names.index(name)))}
    free, sides = list(cells), [role for role in roles if role in ("user", "item")]
    unclear = refuse(
        "it has no header, and its columns can be read in more than one way",
        "their numbers, such as columns.user=1 columns.item=2 columns.rating=3 columns.time=none",
    )
    chosen = {}
    if len(free) > len(sides):
        times = [name for name in free if _mostly(is_time, cells[name])]
        # Long numeric ids look like epoch times, so where dates or trailing columns compete, they win.
        times = [name for name in times if _mostly(DATE.fullmatch, cells[name])] or (
            [name for name in times if name not in free[: len(sides)]] or times
        )
        if "time" in roles and len(times) > 1:
            raise unclear
        if "time" in roles and times:
            chosen["time"] = times[0]
            free.remove(times[0])
    chosen |= dict(zip(sides, free, strict=False))
    extra = free[len(sides) :]
    if len(sides) == len(free[:2]) == 2 and _is_item_first(*(cells[name] for name in free[:2])):
        raise unclear
    if sides and extra and _counts_rows(cells[free[0]]):
        raise unclear
    if "rating" in roles and len(extra) == 1 and _mostly(_is_rating, cells[extra[0]]):
        chosen["rating"] = extra.pop()
    if extra and (sides or ("rating" in roles and any(_mostly(_is_rating, cells[name]) for name in extra))):
        raise unclear
    return chosen


def _cells(rows: Rows, place: int) -> list[str]:
    return [cell.strip() for row in rows if place < len(row) and (cell := row[place]) and cell.strip()]


def _mostly(test: Callable[[str], object], cells: list[str]) -> bool:
    return bool(cells) and sum(bool(test(cell)) for cell in cells) >= 0.9 * len(cells)


def _number(cell: str) -> float:
    return float(cell.replace(",", ".")) if NUMBER.fullmatch(cell) else float("nan")


def is_time(cell: str) -> bool:
    """A date, or an epoch time between 1990 and 2100."""
    return bool(DATE.fullmatch(cell)) or any(6.3e8 < _number(cell) / unit < 4.1e9 for unit in (1, 1e3, 1e6, 1e9))


def _is_rating(cell: str) -> bool:
    return -10 <= _number(cell) <= 10


def _is_item_first(first: list[str], second: list[str]) -> bool:
    """Some of Amazon's rating files begin with the item."""
    return _mostly(ASIN.fullmatch, first) and _mostly(AMAZON_REVIEWER.fullmatch, second)


def _counts_rows(cells: list[str]) -> bool:
    """Whether a column is 0, 1, 2, … or 1, 2, 3, …, as an index that was saved with the table is."""
    return len(cells) > 2 and any(cells == [str(start + row) for row in range(len(cells))] for start in (0, 1))
