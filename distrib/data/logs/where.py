"""A file's columns as a user's SQL sees them."""

import json

from distrib.data.database import identifier, literal
from distrib.data.logs.names import BLANK_CELLS
from distrib.data.logs.numbers import decimal_mark, number_from
from distrib.data.logs.relation import Relation

WHOLE = "0|-?[1-9][0-9]{0,17}"
FRACTIONAL = "-?(0|[1-9][0-9]{0,14}|[1-9][0-9]{0,2}([,.\u00a0\u202f][0-9]{3}){1,2})([.,][0-9]+)?"
# Google's ids of visitors, which end in an epoch time, and times in nanoseconds. A double would round them.
TOO_PRECISE = "[0-9]+[.]1[0-9]{9}|[0-9]{7,}[.][0-9]{9,}"
# JSON objects with more keys than this stay text, as their keys are free text too.
MOST_KEYS = 256


def typed_rows(relation: Relation) -> str:
    columns = ", ".join(f"{typed(relation, name)} AS {identifier(name)}" for name in relation.kinds)
    return f"SELECT {columns} FROM ({relation.query}) AS source"


def typed(relation: Relation, name: str, most_keys: int = MOST_KEYS) -> str:
    """SQL for a column of `source`. Text is a number only if all of it is, blanks aside; 007 is not."""
    column, kind, rows = f"source.{identifier(name)}", relation.kinds[name], f"({relation.query}) AS source"
    if kind == "BLOB":
        return f"TRY(decode({column}))"
    if kind == "JSON":
        shape = relation.database.value(f"SELECT json_group_structure({column})::VARCHAR FROM {rows}") or '"NULL"'
        shape = shape.replace('"NULL"', '"VARCHAR"').replace('"UBIGINT"', '"BIGINT"').replace('"HUGEINT"', '"VARCHAR"')
        records: list[list[str]] = []
        json.loads(shape, object_hook=lambda record: records.append([*record]))
        is_regular = all(keys and len({key.lower() for key in keys if key}) == len(keys) for keys in records)
        is_regular &= sum(map(len, records)) <= most_keys and shape != '"JSON"'
        return f"from_json({column}, {literal(shape)})" if is_regular else f"{column}::VARCHAR"
    if kind != "VARCHAR":
        return column
    filled = f"CASE WHEN lower({column}) NOT IN {BLANK_CELLS} THEN {column} END"
    tests = [f"avg(regexp_full_match({filled}, '{form}')::INTEGER)" for form in (WHOLE, FRACTIONAL, TOO_PRECISE)]
    whole, fractional, precise, any_cell = relation.database.row(
        f"SELECT {', '.join(tests)}, max({column}) FROM {rows}"
    )
    if not any_cell:
        return "NULL"
    if whole == 1:
        return f"{filled}::BIGINT"
    if fractional == 1 and precise < 0.9:
        return number_from(filled, decimal_mark(relation.database, rows, filled))
    return f"nullif({column}, '\\N')"
