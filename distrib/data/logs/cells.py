"""The values that cells of text stand for: numbers as people write them, and the types that a user's SQL sees."""

import json

from distrib.data.database import identifier, literal
from distrib.data.logs.names import BLANK_CELLS, NO, YES
from distrib.data.logs.relation import NUMERIC, Relation

_SPACES = " \u00a0\u202f"
CURRENCIES = "$¢£¥฿₠-₿＄￥"
_SIGNS = f"{CURRENCIES}%+{_SPACES}"
# Such as 1,200.50 or 1.200,50, $12, 12,- for a round sum, and (3) or 3- for a negative one.
_DIGITS = rf"[0-9]([0-9,.]|[{_SPACES}'][0-9]{{3}})*([eE][-+]?[0-9]+)?"
AMOUNT = rf"[{_SIGNS}]*[-−(]?[{_SIGNS}]*{_DIGITS}[-–)]?[{_SIGNS}]*"
WHOLE = "0|-?[1-9][0-9]{0,17}"
FRACTIONAL = "-?(0|[1-9][0-9]{0,14}|[1-9][0-9]{0,2}([,.\u00a0\u202f][0-9]{3}){1,2})([.,][0-9]+)?"
# Google's ids of visitors, which end in an epoch time, and times in nanoseconds. A double would round them.
TOO_PRECISE = "[0-9]+[.]1[0-9]{9}|[0-9]{7,}[.][0-9]{9,}"
# JSON objects with more keys than this stay text, as their keys are free text too.
MOST_KEYS = 256


def decimal_mark(relation: Relation, text: str, usual: str = ".") -> str:
    """A comma if some cell shows it to be one, or if every cell has one, as thousands would not."""
    comma, point = (rf"(^|[^0-9,.])0{mark}|{mark}([0-9]{{1,2}}|[0-9]{{4,}})($|[^0-9,.])" for mark in (",", "[.]"))
    # No price has three decimals in these currencies, so their points are between thousands.
    grouped = r"[.][0-9]{3}\PN?([₠-₿đ]|kr)|([₠-₿]|Rp|kr)\PN*[0-9]+[.][0-9]{3}"
    shown = (f"{comma}|[.][0-9]{{3}}[,.][0-9]|,[-–]$", point, grouped)
    tests = [f"bool_or(regexp_matches({text}, '{pattern}'))" for pattern in shown]
    tests[0] += f" OR bool_and(regexp_full_match(nullif(trim({text}), ''), '-?[0-9]+,[0-9]+'))"
    is_comma, is_point, is_grouped = relation.row(*tests)
    return "," if is_comma else "." if is_point else "," if is_grouped else usual


def number_from(text: str, mark: str) -> str:
    """SQL for the DOUBLE that `text` spells; NULL if none."""
    bare = f"regexp_replace(replace({text}, '−', '-'), '[{_SIGNS}'']|[,.][-–]$', '', 'g')"
    signed = f"regexp_replace({bare}, '^[(](.*)[)]$|^(.*)-$', '-\\1\\2')"
    if mark == ",":
        return f"TRY_CAST(replace(regexp_replace({signed}, '[.]([0-9]{{3}})\\b', '\\1', 'g'), ',', '.') AS DOUBLE)"
    return f"coalesce(TRY_CAST({text} AS DOUBLE), TRY_CAST(replace({signed}, ',', '') AS DOUBLE))"


def amounts(relation: Relation, name: str) -> str:
    """SQL for a column's numbers. An infinite one stays, to be refused."""
    if NUMERIC.match(relation.kinds[name]) or relation.kinds[name] == "BOOLEAN":
        return f"{identifier(name)}::DOUBLE"
    text = f"trim({identifier(name)}::VARCHAR)"
    return number_from(text, decimal_mark(relation, text))


def ratings(relation: Relation, name: str) -> str:
    """SQL for a column's ratings, in which yes is 1 and no is 0."""
    number = column = identifier(name)
    if not NUMERIC.match(relation.kinds[name]):
        text = f"lower(trim({column}::VARCHAR))"
        number = f"""coalesce(TRY_CAST({column}::VARCHAR AS DOUBLE), TRY_CAST(replace({text}, ',', '.') AS DOUBLE),
            CASE WHEN {text} IN {YES} THEN 1 WHEN {text} IN {NO} THEN 0 END)"""
    return f"CASE WHEN isfinite(TRY_CAST({number} AS FLOAT)) THEN TRY_CAST({number} AS FLOAT) + 0 END"


def typed_rows(relation: Relation) -> str:
    columns = ", ".join(f"{typed(relation, name)} AS {identifier(name)}" for name in relation.kinds)
    return f"SELECT {columns} FROM ({relation.query}) AS source"


def typed(relation: Relation, name: str, most_keys: int = MOST_KEYS) -> str:
    """SQL for a column of `source`. Text is a number only if all of it is, blanks aside; 007 is not."""
    column, kind = f"source.{identifier(name)}", relation.kinds[name]
    if kind == "JSON":
        shape = relation.row(f"json_group_structure({column})::VARCHAR")[0] or '"NULL"'
        shape = shape.replace('"NULL"', '"VARCHAR"').replace('"UBIGINT"', '"BIGINT"').replace('"HUGEINT"', '"VARCHAR"')
        records: list[list[str]] = []
        json.loads(shape, object_hook=lambda record: records.append([*record]))
        is_regular = all(keys and len({key.lower() for key in keys if key}) == len(keys) for keys in records)
        is_regular &= sum(map(len, records)) <= most_keys and shape != '"JSON"'
        return f"from_json({column}, {literal(shape)})" if is_regular else f"{column}::VARCHAR"
    if kind != "VARCHAR":
        return f"TRY(decode({column}))" if kind == "BLOB" else column
    filled = f"CASE WHEN lower({column}) NOT IN {BLANK_CELLS} THEN {column} END"
    tests = [f"avg(regexp_full_match({filled}, '{form}')::INTEGER)" for form in (WHOLE, FRACTIONAL, TOO_PRECISE)]
    whole, fractional, precise, any_cell = relation.row(*tests, f"max({column})")
    if whole == 1:
        return f"{filled}::BIGINT"
    if fractional == 1 and precise < 0.9:
        return number_from(filled, decimal_mark(relation, filled))
    return f"nullif({column}, '\\N')" if any_cell else "NULL"
