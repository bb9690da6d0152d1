"""The `where=` condition."""

import duckdb

from distrib.data.database import Database, first_line, identifier
from distrib.errors import UserError

WHOLE = "0|-?[1-9][0-9]{0,17}"
FRACTIONAL = "-?(0|[1-9][0-9]{0,14})([.,][0-9]+)?"


def filter_condition(where: str | None) -> str | None:
    """`where` as DuckDB's parser prints it, so that it is one expression and no more."""
    if where is None:
        return None
    try:
        return str(duckdb.SQLExpression(where))
    except duckdb.Error as error:
        raise UserError(f"where={where} is not an SQL condition: {first_line(error)}") from error


def typed_columns(database: Database, query: str, kinds: dict[str, str], condition: str) -> str:
    """The columns of `source` that the condition mentions. Text is a number only if all of it is; 007 is not."""
    selected = ["1"]
    for name, kind in kinds.items():
        if identifier(name)[1:-1].lower() not in condition.lower():
            continue
        column = f"source.{identifier(name)}"
        if kind == "VARCHAR":
            tests = [f"bool_and(regexp_full_match(nullif({column}, ''), '{form}'))" for form in (WHOLE, FRACTIONAL)]
            is_whole, is_fractional = database.row(f"SELECT {', '.join(tests)} FROM ({query}) AS source")
            if is_whole is None:
                column = "NULL"
            elif is_whole or is_fractional:
                column = f"replace(nullif({column}, ''), ',', '.')::{'BIGINT' if is_whole else 'DOUBLE'}"
        selected.append(f"{column} AS {identifier(name)}")
    return ", ".join(selected)
