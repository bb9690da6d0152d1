"""Why rows are dropped, and when so many are that the log has been misread."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from distrib.data.database import Database, identifier, literal
from distrib.data.dataset import SIDES
from distrib.data.logs import events
from distrib.data.logs.names import BLANK_CELLS
from distrib.data.logs.unclear import Unclear, typed_option
from distrib.data.prepare_options import SplitOptions
from distrib.errors import UserError

FILTERS = ("where", "since", "until", "repeated_header")
# How MySQL, PostgreSQL and Hive write a missing value. It is nobody's id.
NULL_MARKER = "\\N"
# SQL for the cell that is to blame.
_ODD_CELLS = {"unreadable_time": "coalesce(written, whole::VARCHAR)", "unknown_event": "event"}
_ODD_CELLS |= {"unreadable_rating": "rating_text", "unreadable_weight": "weight_text"}


@dataclass
class Account:
    rows_read: int = 0
    rows_wanted: int = 0  # those that no filter dropped
    dropped: dict[str, int] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def reason_of(columns: Mapping[str, str], bounds: Mapping[str, int], options: SplitOptions, is_first: bool) -> str:
    """SQL for why a row is dropped. The filters come first, so that unwanted rows are never faults."""

    def is_blank(text: str) -> str:
        return f"lower(coalesce({text}, '')) IN {BLANK_CELLS}"

    markers = ", ".join(map(literal, ["", NULL_MARKER, *(options.missing or ())]))
    tests = {"where": "NOT chosen"}
    tests |= {key: f"time {'<' if key == 'since' else '>='} {bound}" for key, bound in bounds.items()}
    tests |= {f"missing_{side}": f"coalesce(trim({side}_id), '') IN ({markers})" for side in SIDES}
    # Files that were joined end to end repeat their header.
    tests["repeated_header"] = " AND ".join(f"{side}_id = {literal(columns[side])}" for side in SIDES)
    if "time" in columns:
        tests["missing_time"] = f"time IS NULL AND {is_blank('coalesce(written, whole::VARCHAR)')}"
        tests["unreadable_time"] = "time IS NULL"
    for role in ("rating", "weight"):
        if role in columns:
            tests[f"unreadable_{role}"] = f"{role}_text IS NOT NULL AND NOT {is_blank(f'{role}_text')}"
    if "event" in columns and events.named_by(options) is not None:
        tests["missing_event"] = f"coalesce(event, '') IN ({markers})"
        if options.weights and not is_first:
            tests["unknown_event"] = f"NOT {events.is_among(options.weights)}"
    return f"CASE {' '.join(f'WHEN {test} THEN {literal(reason)}' for reason, test in tests.items())} END"


def take_account(
    database: Database,
    rows: str,
    files: Sequence[object],
    columns: Mapping[str, str],
    place_of: Callable[[int, list[str]], str],
    harmless: Sequence[str],
    where: str | None,
) -> Account:
    """Counts `rows` by reason. Rows dropped for a `harmless` one are no sign of a misreading, however many."""
    account, wanted, faults = Account(), [0] * len(files), [0] * len(files)
    worst: dict[int, tuple[int, str, str]] = {}
    tally = f"SELECT file, reason, count(*) FROM {rows} GROUP BY ALL ORDER BY ALL"
    for file, reason, count in database.rows(tally):
        account.rows_read += count
        wanted[file] += 0 if reason in FILTERS else count
        if reason is None:
            continue
        is_first, example = reason not in account.dropped, ""
        account.dropped[reason] = account.dropped.get(reason, 0) + count
        if reason in _ODD_CELLS and (is_first or 2 * count > wanted[file]):
            cell, role = _ODD_CELLS[reason], reason.partition("_")[2]
            cells = database.value(
                f"SELECT min([{cell}, user_id, item_id]) FROM {rows} WHERE file = {file} AND reason = '{reason}'"
            )
            example = f", such as {cells[0][:60]!r}"
            if is_first:
                problem = "has no weight in weights=" if role == "event" else "cannot be read"
                account.notes.append(
                    f"{place_of(file, cells)}: the {role} {cells[0][:60]!r} {problem}; such rows are not learned"
                )
        if reason not in (*FILTERS, *harmless):
            faults[file] += count
            worst[file] = max(worst.get(file, (0, "", "")), (count, reason, example))
    account.rows_wanted = sum(wanted)
    for file, (_, reason, example) in sorted(worst.items(), key=lambda entry: -entry[1][0]):
        state, role = reason.split("_")
        # One file of unreadable values is a fault in that file, however good the others are.
        if 2 * sum(faults) > sum(wanted) or (state == "unreadable" and 2 * faults[file] > wanted[file]):
            problem = f"{files[file]}: {faults[file]:,} of {wanted[file]:,} rows cannot be used: the {role} in "
            problem += f"{columns[role]!r} is {state}{example}"
            if state == "unknown" or (role in SIDES and sum(faults) == sum(wanted)):
                raise UserError(problem + "; name it in the weights= of an update" * (state == "unknown"))
            choice = f"columns.{role}=none"
            if state == "missing" and role != "time":
                choice = typed_option(
                    "where", f"({where}) AND " * bool(where) + f"{identifier(columns[role])} IS NOT NULL"
                )
            raise Unclear(
                problem, choice, hint=f"or name another {role} column" + ", or its time_format=" * (role == "time")
            )
    return account
