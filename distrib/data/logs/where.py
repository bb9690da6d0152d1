"""Conditions that users write in SQL."""

from collections.abc import Iterable

from distrib.data.database import identifier, literal
from distrib.data.logs.names import BLANKS
from distrib.data.logs.numbers import decimal_mark, number_from
from distrib.data.logs.relation import Relation

WHOLE = "0|-?[1-9][0-9]{0,17}"
FRACTIONAL = "-?(0|[1-9][0-9]{0,14}|[1-9][0-9]{0,2}([,.\u00a0\u202f][0-9]{3}){1,2})([.,][0-9]+)?"


def mentioned(names: Iterable[str], condition: str) -> list[str]:
    return [name for name in names if identifier(name)[1:-1].lower() in condition.lower()]


def typed_columns(relation: Relation, condition: str) -> str:
    """The columns that the condition mentions."""
    names = mentioned(relation.kinds, condition)
    return ", ".join(["1", *(f"{typed(relation, name)} AS {identifier(name)}" for name in names)])


def typed(relation: Relation, name: str) -> str:
    """SQL for a column of `source`. Text is a number only if all of it is, blanks aside; 007 is not."""
    column = f"source.{identifier(name)}"
    if relation.kinds[name] == "BLOB":
        return f"TRY(decode({column}))"
    if relation.kinds[name] != "VARCHAR":
        return column
    filled = f"CASE WHEN lower({column}) NOT IN ({', '.join(map(literal, BLANKS))}) THEN {column} END"
    tests = [f"bool_and(regexp_full_match({filled}, '{form}'))" for form in (WHOLE, FRACTIONAL)]
    is_whole, is_fractional = relation.database.row(f"SELECT {', '.join(tests)} FROM ({relation.query}) AS source")
    if is_whole is None and not relation.database.value(f"SELECT max({column}) FROM ({relation.query}) AS source"):
        return "NULL"
    if is_whole:
        return f"{filled}::BIGINT"
    if is_fractional:
        return number_from(filled, decimal_mark(relation.database, f"({relation.query}) AS source", filled))
    return f"nullif({column}, '\\N')"
