"""Why rows are dropped, and when so many are that the log has been misread."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from distrib.data.database import Database, literal
from distrib.data.dataset import SIDES
from distrib.data.logs.names import BLANKS
from distrib.data.logs.unclear import Unclear

FILTERS = ("where", "since", "until", "repeated_header")
# How MySQL, PostgreSQL and Hive write a missing value. It is nobody's id.
NULL_MARKER = "\\N"


@dataclass
class Account:
    rows_read: int = 0
    rows_wanted: int = 0  # those that no filter dropped
    rows_unrated: int = 0
    dropped: dict[str, int] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def reason_of(columns: Mapping[str, str], bounds: Mapping[str, int], missing: Sequence[str]) -> str:
    """SQL for why a staged row is dropped. The filters come first, so that unwanted rows are never faults."""

    def is_blank(text: str) -> str:
        return f"lower(coalesce({text}, '')) IN ({', '.join(map(literal, BLANKS))})"

    markers = ", ".join(map(literal, ["", NULL_MARKER, *missing]))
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
    if "event" in columns:
        tests["missing_event"] = f"coalesce(event, '') IN ({markers})"
    return f"CASE {' '.join(f'WHEN {test} THEN {literal(reason)}' for reason, test in tests.items())} END"


def take_account(
    database: Database,
    rows: str,
    files: Sequence[object],
    columns: Mapping[str, str],
    place_of: Callable[[int, list[str]], str],
    harmless: Sequence[str] = (),
) -> Account:
    """Counts `rows` by reason. Rows dropped for a `harmless` one are no sign of a misreading, however many."""
    account, wanted, faults = Account(), [0] * len(files), [0] * len(files)
    worst: dict[int, tuple[int, str, str]] = {}
    tally = f"SELECT file, reason, count(*), count(*) - count(rating) FROM {rows} GROUP BY ALL ORDER BY ALL"
    for file, reason, count, unrated in database.rows(tally):
        account.rows_read += count
        wanted[file] += 0 if reason in FILTERS else count
        if reason is None:
            account.rows_unrated += unrated
            continue
        is_first, example = reason not in account.dropped, ""
        account.dropped[reason] = account.dropped.get(reason, 0) + count
        if reason.startswith("unreadable") and (is_first or 2 * count > wanted[file]):
            role = reason.removeprefix("unreadable_")
            cell = "coalesce(written, whole::VARCHAR)" if role == "time" else f"{role}_text"
            cells = database.value(
                f"SELECT min([{cell}, user_id, item_id]) FROM {rows} WHERE file = {file} AND reason = '{reason}'"
            )
            example = f", such as {cells[0][:60]!r}"
            if is_first:
                problem = f"the {role} {cells[0][:60]!r} cannot be read"
                account.notes.append(f"{place_of(file, cells)}: {problem}; such rows are dropped")
        if reason not in (*FILTERS, *harmless):
            faults[file] += count
            worst[file] = max(worst.get(file, (0, "", "")), (count, reason, example))
    account.rows_wanted = sum(wanted)
    for file, (_, reason, example) in sorted(worst.items(), key=lambda entry: -entry[1][0]):
        state, role = reason.split("_")
        # One file of unreadable values is a fault in that file, however good the others are.
        if 2 * sum(faults) > sum(wanted) or (state == "unreadable" and 2 * faults[file] > wanted[file]):
            advice = {
                "time": ", give time_format=, or add columns.time=none",
                "rating": ", or add columns.rating=none",
                "user": f', or keep the rows that have one with where="{columns[role]} IS NOT NULL"',
            }
            raise Unclear(
                f"{files[file]}: {faults[file]:,} of {wanted[file]:,} rows cannot be used: the {role} in "
                f"{columns[role]!r} is {state}{example}",
                f"name another columns.{role}={advice.get(role, '')}",
            )
    return account
