"""What columns are usually called, and what their cells look like."""

import re
from collections.abc import Callable, Sequence

from distrib.data.database import literal

USERS = ("user", "customer", "client", "member", "visitor", "reviewer", "account", "buyer", "shopper")
ITEMS = ["item", "movie", "product", "article", "book", "song", "track", "video", "business", "anime", "game", "app"]
ITEMS += ["artist", "recipe", "news", "content", "venue", "film"]
QUANTITIES = ("quantity", "qty")
SESSIONS = {"sessionid", "session"}
CODE_WORDS = {"id", "no", "number", "key", "code", "isbn", "ean", "upc", "gtin", "sku", "phone", "hash", "ip", "uid"}
CODE_WORDS |= {"session", "invoice", "order", "basket", "transaction", "barcode"}
UNNAMED = re.compile(r"column\d+")
# For each role, its names from the surest to the least sure. Two columns in one rank cannot be told apart.
USUAL_NAMES = {
    "user": [
        {"uid", *(noun + suffix for noun in USERS for suffix in ("id", "no", "number", "key", "idx"))},
        {*USERS, "username"},
        SESSIONS,
    ],
    "item": [
        {"iid", "asin", "sku", "isbn", "stockcode"}
        | {noun + suffix for noun in ITEMS for suffix in ("id", "no", "number", "key", "code", "idx")},
        {*ITEMS, "parentasin"},
    ],
    "time": [
        {"timestamp", "ts", "datetime", "unixtime", "unixreviewtime", "eventtime", "eventtimestamp", "epoch"}
        | {"timestampms", "timems", "tsms"},
        {"time", "date", "createdat", "eventdate", "reviewtime", "invoicedate", "orderdate", "purchasedate", "tdat"}
        | {"ratedat", "transactiondate", "occurredat"},
        {"dt", "ds"},
    ],
    "rating": [{"rating", "ratings", "overall", "stars", "starrating", "bookrating", "userrating"}, {"score"}],
    "event": [
        {"event", "eventtype", "eventname", "action", "actiontype", "interactiontype", "feedbacktype"}
        | {noun + suffix for noun in ("behavior", "behaviour") for suffix in ("", "type")},
        {"type", "interaction", "activity"},
    ],
}
# Columns of yes and no that say whether a row is a positive at all.
LABELS = [
    {"label", "target", "positive", "ispositive", "relevant", "isrelevant"},
    {"click", "clicked", "isclick", "isclicked", "clk"},
    {"liked", "like", "islike", "isliked", "recommended", "isrecommended", "votedup", "thumbsup"},
]
YES, NO = ("1", "1.0", "true", "t", "yes", "y"), ("0", "0.0", "-1", "-1.0", "false", "f", "no", "n")
# In lower case, how a time, a rating or a weight is left out.
BLANKS = ("", "na", "n/a", "nan", "null", "none", "nat", "<na>", "#n/a", "-", "?", "\\n")
BLANK_CELLS = f"({', '.join(map(literal, BLANKS))})"  # as SQL

NUMBER = re.compile(r"[-+]?[0-9]+([.,][0-9]*)?([eE][-+]?[0-9]+)?")
DATE = re.compile(
    r"((Mon|Tue|Wed|Thu|Fri|Sat|Sun)[a-z]*,? )?"
    r"([0-9]{1,4}[-/. ]\w{1,9}[-/. ][0-9]{2,4}\b|[0-9]{4}[-/][0-9]{1,2}[-/][0-9]{1,2}(\b|T)"
    r"|[A-Za-z]{3,9} +[0-9]{1,2},? ([0-9]{4}|[0-9]{2}:)|[0-9]{4}[年년] ?[0-9]{1,2}[月월]).*"
)
COMPACT_DATE = re.compile(r"(199|20[0-9])[0-9](0[1-9]|1[0-2])(0[1-9]|[12][0-9]|3[01])([0-9]{4}|[0-9]{6})?")


def plain(name: str) -> str:
    """`Customer ID`, `customerId` and `customer_id:token` are one name."""
    return re.sub(r"[\W_]", "", re.sub(r":(token|float)(_seq)?$|\(.*\)$", "", name.strip())).lower()


def words_of(name: str) -> list[str]:
    """`utcTimestamp` and `UTC timestamp` are both utc, timestamp."""
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)]


def says(pattern: re.Pattern[str], name: str) -> bool:
    """Whether a name's words, with a space between them, have the pattern."""
    return bool(pattern.search(" ".join(words_of(name))))


def best_named(names: Sequence[str], ranks: Sequence[set[str]]) -> list[str]:
    """The names in the first rank that has any."""
    return next(filter(None, ([name for name in names if plain(name) in rank] for rank in ranks)), [])


def mostly(test: Callable[[str], object], cells: Sequence[str], share: float = 0.9) -> bool:
    """Whether nearly all of the cells that hold something pass the test."""
    cells = [cell for cell in cells if cell.lower() not in BLANKS]
    allowed = int((1 - share) * len(cells) + 1e-9)
    failures = (place for place, _ in enumerate(cell for cell in cells if not test(cell)))
    return bool(cells) and allowed not in failures


def number_in(cell: str) -> float:
    return float(cell.replace(",", ".")) if NUMBER.fullmatch(cell) else float("nan")


def is_time(cell: str) -> bool:
    """A date, or an epoch time between 1990 and 2100."""
    number = number_in(cell)
    return any(6.3e8 < number / unit < 4.1e9 for unit in (1, 1e3, 1e6, 1e9)) or bool(DATE.fullmatch(cell))
