"""Which of a header's columns is the time of the interaction, and not a date of its user or its item."""

import re

from distrib.data.logs.names import CODE_WORDS, COMPACT_DATE, DATE, is_time, mostly, says, words_of
from distrib.data.logs.relation import NESTED, Relation

TIME_WORDS = {"time", "date", "timestamp", "datetime", "day", "when", "at", "on", "ts", "dt", "utc", "epoch", "unix"}
# A column whose name ends so may order the rows, even if it holds no date that can be told, as a day's number does.
PERIOD = re.compile(r"^(?!.*\bof\b).*\b(timestamp|datetime|date|day|week|ts|at|when)$")
# The dates of a person or a product.
ATTRIBUTE = re.compile(
    r"birth|born|dob|sign ?up|signed up|regist|join|account|member|since|release|publi|launch|listed|listing|expir"
    r"|premiere|first|last|(user|customer|client|profile|item|product|article) (created|updated|creation)"
)
# The dates of a row's passage through a warehouse.
BOOKKEEPING = re.compile(r"updat|modif|ingest|load|insert|delet|export|sync|process|etl")
MIN_REPEATS = 10


def candidates(relation: Relation, named: list[str], free: list[str], chosen: dict[str, str]) -> list[str]:
    """The columns that could be the time, with `none` if there could be none. `named` have a usual name for it."""
    if len(named) > 1:
        return named
    ids = [chosen[side] for side in ("user", "item") if side in chosen]
    dated = [name for name in free if name not in named and holds_times(relation, name)]
    events = [name for name in dated if not says(ATTRIBUTE, name)]
    likely = [name for name in events if not says(BOOKKEEPING, name)]
    if named:
        is_doubtful = likely and _follows(relation, named[0], ids)
        return named + [name for name in likely if is_doubtful and not _follows(relation, name, ids)]
    likely = likely or events
    if not dated:
        dated = [name for name in free if says(PERIOD, name) and not says(ATTRIBUTE, name) and relation.sampled(name)]
    if len(likely) != 1:
        return likely or (dated and [*dated, "none"])
    is_clear = TIME_WORDS & set(words_of(likely[0])) or (
        mostly(DATE.fullmatch, relation.sampled(likely[0])) and not _follows(relation, likely[0], ids)
    )
    return likely if is_clear else [*likely, "none"]


def holds_times(relation: Relation, name: str) -> bool:
    kind, words = relation.kinds[name], words_of(name)
    if NESTED.match(kind) or CODE_WORDS.intersection(words[-1:]):
        return False
    return kind.startswith(("TIMESTAMP", "DATE")) or mostly(
        lambda cell: is_time(cell) or COMPACT_DATE.fullmatch(cell), relation.sampled(name)
    )


def _follows(relation: Relation, name: str, ids: list[str]) -> bool:
    """Whether the column varies, but never among the sampled rows of one user, or of one item."""
    repeated = [id for id in ids if len(relation.sample) - len(set(relation.sampled(id))) >= MIN_REPEATS]
    return len(set(relation.sampled(name))) > 1 and not all(relation.varies_within(name, id) for id in repeated)
