"""Rows that cannot be used: why each is dropped, and when so many are that the log has been misread."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence

from distrib.data.database import Database, identifier, literal
from distrib.data.dataset import SIDES
from distrib.data.limits import MAX_ID_BYTES
from distrib.data.logs import events
from distrib.data.logs.names import BLANK_CELLS
from distrib.data.logs.unclear import Unclear, typed_option
from distrib.data.prepare_options import SplitOptions
from distrib.errors import UserError

FILTERS = ("where", "since", "until", "repeated_header")
# How MySQL, PostgreSQL and Hive write a missing value. It is nobody's id.
NULL_MARKER = "\\N"
_WORDS = ("na", "n/a", "#n/a", "<na>", "nan", "null", "(null)", "none", "nil", "undefined", "unknown", "(not set)")
# How other programs write that there is no id. Each could be an id as well.
PLACEHOLDERS = sorted({"NaN", "-1", "-", "?"}.union(*({word, word.upper(), word.title()} for word in _WORDS)))
MIN_PLACEHOLDER_ROWS = 10
# SQL for the cell that is to blame.
_ODD_CELLS = {"unreadable_time": "coalesce(written, whole::VARCHAR)", "unknown_event": "event"}
_ODD_CELLS |= {"unreadable_rating": "rating_text", "unreadable_weight": "weight_text"}


def reason_of(columns: Mapping[str, str], bounds: Mapping[str, int], options: SplitOptions, is_first: bool) -> str:
    """SQL for why a row is dropped. The filters come first, so that unwanted rows are never faults."""
    markers = ", ".join(map(literal, ["", NULL_MARKER, *(options.missing or ())]))
    tests = {"where": "NOT chosen"}
    tests |= {key: f"time {'<' if key == 'since' else '>='} {bound}" for key, bound in bounds.items()}
    tests |= {f"missing_{side}": f"coalesce(trim({side}_id), '') IN ({markers})" for side in SIDES}
    # Files that were joined end to end repeat their header.
    tests["repeated_header"] = " AND ".join(f"{side}_id = {literal(columns[side])}" for side in SIDES)
    if "time" in columns:
        tests["missing_time"] = f"time IS NULL AND lower(coalesce(written, whole::VARCHAR, '')) IN {BLANK_CELLS}"
        tests["unreadable_time"] = "time IS NULL"
    for role in (role for role in ("rating", "weight") if role in columns):
        tests[f"unreadable_{role}"] = f"lower({role}_text) NOT IN {BLANK_CELLS}"
    if "event" in columns and events.named_by(options) is not None:
        tests["missing_event"] = f"coalesce(event, '') IN ({markers})"
        if options.weights and not is_first:
            tests["unknown_event"] = f"NOT {events.is_among(options.weights)}"
    return f"CASE {' '.join(f'WHEN {test} THEN {literal(reason)}' for reason, test in tests.items())} END"


class Account:
    """The rows of each file, counted by their reason. That of a kept row is None."""

    def __init__(self, database: Database, rows: str) -> None:
        self._database, self._rows = database, rows
        self._tally = database.rows(f"SELECT file, reason, count(*) FROM {rows} GROUP BY ALL ORDER BY ALL")
        self.dropped: Counter[str] = Counter()
        for _, reason, count in self._tally:
            self.dropped.update({reason: count} if reason else {})
        self.read = sum(count for _, _, count in self._tally)

    def notes(self, place_of: Callable[[int, list[str]], str]) -> Iterator[str]:
        """An example of each kind of odd cell."""
        for reason in filter(_ODD_CELLS.get, self.dropped):
            file = next(file for file, own, _ in self._tally if own == reason)
            cells, role = self._example(file, reason), reason.partition("_")[2]
            problem = "has no weight in weights=" if role == "event" else "cannot be read"
            yield f"{place_of(file, cells)}: the {role} {cells[0][:60]!r} {problem}; such rows are not learned"

    def check(self, files: Sequence[object], columns: dict[str, str], harmless: list[str], where: str | None) -> None:
        """Rows dropped for a `harmless` reason are no sign of a misreading, however many."""
        wanted, faults, worst = [0] * len(files), [0] * len(files), dict[int, str]()
        for file, reason, count in sorted(self._tally, key=lambda entry: -entry[2]):
            wanted[file] += count * (reason not in FILTERS)
            if reason not in (None, *FILTERS, *harmless):
                faults[file] += count
                worst.setdefault(file, reason)
        for file, reason in worst.items():
            state, role = reason.split("_")
            # One file of unreadable values is a fault in that file, however good the others are.
            if 2 * sum(faults) <= sum(wanted) and (state != "unreadable" or 2 * faults[file] <= wanted[file]):
                continue
            problem = f"{files[file]}: {faults[file]:,} of {wanted[file]:,} rows cannot be used: the {role} in "
            problem += f"{columns[role]!r} is {state}"
            problem += f", such as {self._example(file, reason)[0][:60]!r}" if reason in _ODD_CELLS else ""
            if state == "unknown" or (role in SIDES and sum(faults) == sum(wanted)):
                raise UserError(problem + "; name it in the weights= of an update" * (state == "unknown"))
            filled = f"({where}) AND " * bool(where) + f"{identifier(columns[role])} IS NOT NULL"
            choice = typed_option("where", filled) if state == "missing" and role != "time" else f"columns.{role}=none"
            hint = f"or name another {role} column" + ", or its time_format=" * (role == "time")
            raise Unclear(problem, choice, hint=hint)

    def _example(self, file: int, reason: str) -> list[str]:
        cells = f"[{_ODD_CELLS[reason]}, user_id, item_id]"
        return self._database.value(
            f"SELECT min({cells}) FROM {self._rows} WHERE file = {file} AND reason = '{reason}'"
        )


def check_ids(database: Database, rows: str, side: str, files: Sequence[object]) -> list[str]:
    """Refuses ids that cannot be stored, and returns the placeholders among the others."""
    is_broken = f"strlen(id) > {MAX_ID_BYTES} OR contains(id, chr(0))"
    broken, placeholders = database.row(
        f"""SELECT min((file, id)) FILTER ({is_broken}), list(DISTINCT id ORDER BY id) FILTER (NOT ({is_broken}))
        FROM (SELECT {side}_id AS id, file FROM {rows}) WHERE {is_broken} OR list_contains({PLACEHOLDERS}, id)"""
    )
    for file, id in [broken] if broken else ():
        fault = "has a NUL character" if "\0" in id else f"is longer than the limit of {MAX_ID_BYTES:,} bytes"
        raise UserError(f"{files[file]}: the {side} id that begins {id[:20]!r} {fault}")
    return placeholders or []


def check_placeholders(database: Database, side: str, placeholders: list[str], name: str) -> None:
    """Asks about a placeholder that has far more rows in `log` than an id usually has."""
    is_one = f"id IN {placeholders}"
    suspects, total, usual, most = database.row(
        f"""SELECT list((id, size) ORDER BY id) FILTER ({is_one}), sum(size), avg(size) FILTER (NOT {is_one}),
            max(size) FILTER (NOT {is_one})
        FROM (SELECT {side}_id AS id, count(*) AS size FROM log GROUP BY ALL)"""
    )
    least = max(MIN_PLACEHOLDER_ROWS, 2 * (usual or 0), min((total or 0) / 100, most or 0))
    if common := {id: size for id, size in suspects or [] if size >= least}:
        problem = f"{name}: the {side} {' or '.join(map(repr, common))} has {sum(common.values()):,} of {total:,} rows"
        problem += f", and could be one {side} or stand for a missing one"
        hint = "the first drops those rows, and the second keeps them"
        raise Unclear(problem, f"'missing=[{','.join(common)}]'", "'missing=[]'", hint=hint)


def oddities(database: Database) -> Iterator[str]:
    """Ids that are kept, though they are more often an accident of exporting than meant."""
    for side in SIDES:
        padded, rounded = database.row(
            f"""SELECT min(id) FILTER (id <> trim(id) OR regexp_full_match(id, '[0-9]+[.]0')),
                min(id) FILTER (regexp_full_match(id, '[0-9][.,][0-9]+E[+][0-9]+'))
            FROM {side}_ids WHERE number IS NULL"""
        )
        if padded:
            tidy = padded.strip().removesuffix(".0")
            yield f"ids stay as written, so the {side} {padded!r} is not the same as {tidy!r}"
        if rounded:
            yield f"the {side} {rounded!r} looks like a long number that a spreadsheet has rounded"
