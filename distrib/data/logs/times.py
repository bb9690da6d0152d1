"""Times in any usual spelling, as exact nanoseconds since 1970.

A row has its time in one of three columns: `instant` (nanoseconds already), `whole` (an integer in some unit)
or `written` (any other text). The unit and the day-month order are settled once, over the whole log.
"""

import re
from datetime import UTC, datetime, timedelta
from typing import Any

import duckdb

from distrib.data.database import Database, identifier, literal
from distrib.data.dataset import NANOSECONDS
from distrib.data.logs.relation import Relation
from distrib.data.logs.unclear import Unclear
from distrib.errors import UserError, first_line

UNITS = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}
ORDERS = ("day_first", "month_first")
NAMED_FORMATS = (*UNITS, "spreadsheet", *ORDERS)
# In place of a unit: the times are known to be dates of the calendar, and no counts.
DATED = "dated"
SPREADSHEET_DAY_OF_1970 = 25569
# Epoch seconds that read as a date from 1990 to 2100, and spreadsheet days that do.
LIKELY_SECONDS = (6.3e8, 4.1e9)
LIKELY_SPREADSHEET_DAYS = (32874, 73051)
# Dates written as one number: those that nothing else looks like, and those that a count could be, with their range.
COMPACT_DATES = {"%Y%m%d": 1, "%Y%m%d%H%M": 10**4, "%Y%m%d%H%M%S": 10**6}
DOUBTFUL_DATES = {"%m%d": (101, 1231), "%d%m": (101, 3112), "%Y%m": (199001, 210012), "%y%m%d": (101, 991231)}
DOUBTFUL_DATES |= {"%m%d%Y": (1011990, 12312100), "%d%m%Y": (1011990, 31122100), "%Y%m%d%H": (1990010100, 2100123123)}
MIN_ROWS_FOR_A_PATTERN = 20

DECIMAL = r"[-+]?[0-9]+([.,][0-9]*)?([eE][-+]?[0-9]+)?"
DAY_AND_MONTH = r"^([0-9]{1,2})[-/.]([0-9]{1,2})[-/.]([0-9]{2})"
FRACTION = r"(:[0-9]{2}:[0-9]{2})[.,]([0-9]+)"
# Hours from UTC. CST, IST and BST each stand for several zones, so they are not read.
ZONE_WORDS = {"Z": 0, "UTC": 0, "GMT": 0, "PST": -8, "PDT": -7, "MST": -7, "MDT": -6, "EST": -5, "EDT": -4}
ZONE_WORDS |= {"CET": 1, "CEST": 2, "JST": 9, "KST": 9}
OFFSET = r"(?:UTC|GMT)?([-+][0-9]{2}(?::?[0-9]{2})?)(?: UTC)?"
ZONE = rf"(:[0-9]{{2}}(?: ?[AaPp][Mm])?) ?(?:{OFFSET}|({'|'.join(ZONE_WORDS)}|\w+/[\w/-]+))$"
# As C, Java and Twitter write a time: Sun Sep 13 12:30:40 +0000 2020.
YEAR_LAST = r"^([A-Za-z]{3} [A-Za-z]{3} +[0-9]{1,2}) ([0-9:]{8}(?: \S+)?) ([0-9]{4})$"
ISO = r"[0-9]{4}[-/][0-9]{1,2}[-/][0-9]{1,2}([T ][0-9]{1,2}:[0-9]{2}(:[0-9]{2})?)?"
CLOCKS = ("", " %H:%M:%S", " %H:%M", " %I:%M:%S %p", " %I:%M %p")
# After `_tidy`, which leaves single spaces between the parts of a date. Two-digit years are tried first.
WORDED_DATES = ["%d %b %y", "%d %b %Y", "%b %d %Y", "%d %B %Y", "%B %d %Y", "%a %d %b %Y", "%A %B %d %Y"]
WORDED_DATES += ["%A %d %B %Y", "%a %b %d %Y"]


def time_columns(relation: Relation, name: str | None, time_format: str | None) -> dict[str, str]:
    """SQL for `instant`, `whole` and `written`."""
    column, kind = (identifier(name), relation.kinds[name]) if name else ("NULL", "BIGINT")
    if kind == "BLOB":
        column, kind = f"TRY(decode({column}))", "VARCHAR"
    instant = whole = written = "NULL"
    if kind.startswith(("TIMESTAMP", "DATE")):
        instant = f"TRY({_typed_instant(column, kind)})"
        written = f"CASE WHEN {instant} IS NULL THEN {column}::VARCHAR END"
    elif time_format and "%" in time_format:
        written = f"nullif(trim({column}::VARCHAR), '')"
    elif re.fullmatch(r"U?(TINYINT|SMALLINT|INTEGER)|BIGINT", kind):
        whole = column
    elif re.fullmatch(r"VARCHAR|DOUBLE|FLOAT|UBIGINT|U?HUGEINT|DECIMAL.*|ENUM.*|\"?NULL\"?", kind):
        # A float goes through its shortest text, so that 0.94 is the same instant as in a CSV file.
        text = f"trim({column}{'::DOUBLE' if kind == 'FLOAT' else ''}::VARCHAR)"
        whole = f"CASE WHEN regexp_full_match({text}, '-?[0-9]+') THEN TRY_CAST({text} AS BIGINT) END"
        written = f"CASE WHEN {whole} IS NULL THEN nullif({text}, '') END"
    else:
        raise Unclear(f"{relation.name}: {name!r} holds {kind}, not times", "columns.time=none", hint="or name another")
    return {"instant": f"({instant})::BIGINT", "whole": f"({whole})::BIGINT", "written": f"({written})::VARCHAR"}


def _typed_instant(column: str, kind: str) -> str:
    if kind == "TIMESTAMP_NS":
        seconds = f"make_timestamp(epoch_ns({column}) // {NANOSECONDS} * 1000000)"
        return f"epoch_us({seconds}::TIMESTAMPTZ) * 1000 + epoch_ns({column}) % {NANOSECONDS}"
    return f"epoch_ns({column})" if "ZONE" in kind or "TZ" in kind else f"epoch_us({column}::TIMESTAMPTZ) * 1000"


def check_time_format(database: Database, time_format: str | None) -> None:
    if time_format is None or time_format in NAMED_FORMATS:
        return
    if "%" not in time_format:
        raise UserError(f"time_format={time_format} is not one of {', '.join(NAMED_FORMATS)}, or a strptime pattern")
    try:
        database.run(f"SELECT try_strptime('', {literal(time_format)})")
    except duckdb.Error as error:
        raise UserError(f"time_format={time_format}: {first_line(error)}") from error


def with_times(
    database: Database, read: str, time_format: str | None, name: str, settled: dict[str, Any]
) -> tuple[str, bool]:
    """The rows with `time`, which is null where it cannot be read, and whether that query parses text.

    Records the unit and the day-month order in `settled`. A unit that is there stands unless the times deny it.
    """
    if time_format and "%" in time_format:
        parsed = _by_pattern("written", time_format)
        kind = database.value(f"SELECT typeof({parsed}) FROM (SELECT '' AS written)")
        return f"SELECT *, coalesce(instant, TRY({_typed_instant(parsed, kind)})) AS time FROM {read}", True
    numbers, texts = database.row(f"SELECT count(whole) FILTER (chosen), count(written) FROM {read}")
    rows, dates = f"(SELECT *, NULL::VARCHAR AS digits FROM {read})", 0
    if texts:
        rows = f"""(SELECT *, CASE
            WHEN regexp_full_match(written, '{DECIMAL}') THEN replace(written, ',', '.')
            WHEN regexp_full_match(written, '[0-9]{{1,3}}([,. ''\u00a0\u202f][0-9]{{3}}){{2,}}')
                THEN regexp_replace(written, '[^0-9]', '', 'g') END AS digits FROM {read})"""
        decimals, dates = database.row(f"SELECT count(digits), count(written) - count(digits) FROM {rows} WHERE chosen")
        numbers += decimals
    readings = ["instant"]
    if numbers:
        unit = time_format
        if unit not in (*UNITS, "spreadsheet"):
            unit = settled["time_unit"] = _find_unit(database, rows, name, settled.get("time_unit"))
        reading = _read_numbers(unit)
        # Among dates, a stray 0 or -1 stands for "unknown", not for 1970.
        likely = f"CASE WHEN {reading} > {LIKELY_SECONDS[0] * NANOSECONDS} THEN {reading} END"
        readings.append(likely if dates > numbers else reading)
    if dates:
        if order := time_format if time_format in ORDERS else _day_month_order(database, read, name):
            settled["time_format"] = order
        rows = _with_dates(rows, order)
        readings.append("dated")
    kept = ", ".join(map(identifier, database.connection.sql(f"FROM {read}").columns))
    is_parsed = bool(texts) or "%" in settled.get("time_unit", "")
    return f"SELECT {kept}, coalesce({', '.join(readings)}) AS time FROM {rows}", is_parsed


def _by_pattern(text: str, pattern: str) -> str:
    if re.fullmatch("(%[YymdHMS])+", pattern):
        # A number has lost its leading zeros.
        width = len(pattern) + 2 * pattern.count("Y")
        text = f"repeat('0', {width} - strlen({text})) || {text}"
    if not re.search("%[YycxG]", pattern):
        # Any leap year would do.
        text, pattern = f"'2000 ' || {text}", f"%Y {pattern}"
    return f"try_strptime({text}, {literal(pattern)})"


def _read_numbers(unit: str | None) -> str:
    if unit in UNITS:
        exact = f"(digits::DECIMAL(38, 9) * {UNITS[unit]}::BIGINT)::BIGINT"
        return f"coalesce(TRY(whole * {UNITS[unit]}), TRY({exact}))"
    if unit == "spreadsheet":
        seconds = f"round((coalesce(whole, digits::DOUBLE) - {SPREADSHEET_DAY_OF_1970}) * 86400)::BIGINT"
        return f"TRY(epoch_us(make_timestamp({seconds} * 1000000)::TIMESTAMPTZ) * 1000)"
    return f"TRY(epoch_us(strptime(whole::VARCHAR, '{unit}')::TIMESTAMPTZ) * 1000)"


def _find_unit(database: Database, rows: str, name: str, earlier: str | None) -> str:
    """The coarsest unit in which most of the numbers fit, or the pattern of dates written as 20240131."""
    ranges: dict[str, tuple[float, float]] = {"spreadsheet": LIKELY_SPREADSHEET_DAYS}
    ranges |= {pattern: (19000101 * scale, 21000101 * scale) for pattern, scale in COMPACT_DATES.items()}
    for unit, size in UNITS.items():
        ranges[f"fits {unit}"] = -(2**63) / size, 2**63 / size
        ranges[f"likely {unit}"] = LIKELY_SECONDS[0] * NANOSECONDS / size, LIKELY_SECONDS[1] * NANOSECONDS / size
    numbers = f"(SELECT whole, coalesce(whole::DOUBLE, TRY_CAST(digits AS DOUBLE)) AS number FROM {rows} WHERE chosen)"
    tallies = ["count(number)", "min(number) FILTER (number > 0)", "max(number)"]
    tallies += [f"count(*) FILTER (number BETWEEN {low} AND {high})" for low, high in ranges.values()]
    total, least, most, *found = database.row(f"SELECT {', '.join(tallies)} FROM {numbers}")
    counts = dict(zip(ranges, found, strict=True))

    def are_dates(pattern: str, share: float) -> bool:
        parsed = _by_pattern("whole::VARCHAR", pattern)
        return database.value(f"SELECT count({parsed}) FROM {numbers}") > share * total

    for pattern in COMPACT_DATES:
        if counts[pattern] > 0.9 * total and are_dates(pattern, 0.9):
            return pattern
    likely = [unit for unit in UNITS if counts[f"likely {unit}"]]
    if counts["spreadsheet"] == total:
        if earlier:
            return "spreadsheet" if earlier == DATED else earlier
        problem = f"{name}: a time such as {most:g} could be a spreadsheet's day or a count of seconds"
        raise Unclear(problem, "time_format=spreadsheet", "time_format=s")
    if earlier in UNITS and not likely:
        return earlier
    for pattern, (low, high) in DOUBTFUL_DATES.items() if least and total >= MIN_ROWS_FOR_A_PATTERN else ():
        if not earlier and low <= least < most <= high and are_dates(pattern, 0.98):
            problem = f"{name}: a time such as {least:.0f} could be a date or a count of seconds"
            raise Unclear(problem, f"time_format={pattern}", "time_format=s")
    if len(likely) > 1:
        problem = f"{name}: some times look like epoch {likely[0]} and some like epoch {likely[1]}"
        raise Unclear(problem, f"time_format={likely[1]}", hint="if they are; otherwise write them in one unit")
    # Placeholders, such as 0 or the year 9999, must not change the unit of the real times.
    fitting = next((unit for unit in UNITS if counts[f"fits {unit}"] > counts["fits ns"] / 2), "ns")
    common = [unit for unit in likely if counts[f"likely {unit}"] > total / 100]
    return min([fitting, *common], key=UNITS.__getitem__)


def _day_month_order(database: Database, read: str, name: str) -> str | None:
    parts = f"""SELECT written, TRY_CAST(regexp_extract(written, '{DAY_AND_MONTH}', 1) AS INTEGER) AS one,
        TRY_CAST(regexp_extract(written, '{DAY_AND_MONTH}', 2) AS INTEGER) AS two,
        nullif(regexp_extract(written, '{DAY_AND_MONTH}\\b', 3), '') AS three FROM {read} WHERE one IS NOT NULL"""
    day_first, month_first, either, could_be_year_first = database.row(
        f"""SELECT min(written) FILTER (one BETWEEN 13 AND 31 AND two <= 12),
            min(written) FILTER (two BETWEEN 13 AND 31 AND one <= 12),
            min(written) FILTER (one <> two AND one <= 12 AND two <= 12),
            count(DISTINCT three) > count(DISTINCT one) AND max(three) <= '31' FROM ({parts})"""
    )
    if day_first and could_be_year_first:
        hint = "or a pattern such as %y-%m-%d"
        raise Unclear(f"{name}: {day_first!r} may begin with the year", "time_format=day_first", hint=hint)
    choices = [f"time_format={order}" for order in ORDERS]
    if day_first and month_first:
        raise Unclear(f"{name}: {day_first!r} has the day first and {month_first!r} the month", *choices)
    if either and not (day_first or month_first):
        raise Unclear(f"{name}: the day-month order of dates such as {either!r} cannot be told", *choices)
    return "day_first" if day_first else "month_first" if month_first else None


def _with_dates(rows: str, order: str | None = None) -> str:
    """Adds `dated`. The fraction and the zone are taken off first: DuckDB's casts would round or ignore them."""

    def patterns(*dates: str) -> str:
        return str([date + clock for date in dates for clock in CLOCKS])

    day_month = "%d %m" if order == "day_first" else "%m %d"
    whole_seconds = f"regexp_replace(regexp_replace(written, '{YEAR_LAST}', '\\1 \\3 \\2'), '{FRACTION}', '\\1')"
    parts = f"""SELECT *, rpad(regexp_extract(written, '{FRACTION}', 2), 9, '0')::BIGINT AS fraction,
        regexp_extract({whole_seconds}, '{ZONE}', ['clock', 'hours', 'name']) AS zone,
        regexp_replace({whole_seconds}, '{ZONE}', '\\1') AS wall FROM {rows}"""
    local = f"""CASE WHEN regexp_full_match(wall, '{ISO}') THEN TRY_CAST(wall AS TIMESTAMP)
        WHEN regexp_matches(wall, '^[0-9]{{4}}') THEN try_strptime({_tidy("wall")}, {patterns("%Y %m %d")})
        WHEN regexp_matches(wall, '{DAY_AND_MONTH}')
            THEN try_strptime({_tidy("wall")}, {patterns(f"{day_month} %y", f"{day_month} %Y")})
        ELSE try_strptime({_tidy("wall")}, {patterns(*WORDED_DATES)}) END"""
    hours = " ".join(f"WHEN '{word}' THEN {hours}" for word, hours in ZONE_WORDS.items())
    zoned = f"""CASE WHEN zone.name IN {tuple(ZONE_WORDS)} THEN epoch_us(local - to_hours(CASE zone.name {hours} END))
        WHEN zone.hours <> '' THEN epoch_us((local::VARCHAR || zone.hours)::TIMESTAMPTZ)
        WHEN zone.name <> '' THEN epoch_us((local::VARCHAR || ' ' || zone.name)::TIMESTAMPTZ)
        ELSE epoch_us(local::TIMESTAMPTZ) END"""
    return f"(SELECT *, TRY(({zoned}) * 1000 + fraction) AS dated FROM (SELECT *, {local} AS local FROM ({parts})))"


def _tidy(text: str) -> str:
    return f"trim(regexp_replace({text}, '[-/., \u00a0\u202f年月日년월일]+', ' ', 'g'))"


def parse_date(database: Database, key: str, text: str) -> int:
    """The instant of an option such as `since`."""
    dated = f"SELECT dated FROM {_with_dates(f'(SELECT {literal(text)} AS written)')}"
    if re.match(r"[0-9]{4}-[0-9]{1,2}-[0-9]", text) and (time := database.value(dated)) is not None:
        return time
    raise UserError(f"{key}={text} is not a date from 1678 to 2261, such as 2024-01-31 or 2024-01-31T18:00:00+01:00")


def spell_time(time: int) -> str:
    return f"{datetime(1970, 1, 1, tzinfo=UTC) + timedelta(seconds=time // NANOSECONDS):%Y-%m-%d %H:%M}"
