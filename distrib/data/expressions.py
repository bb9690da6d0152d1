"""SQL that users write about one row, as in `where=` and `items_where=`."""

import json
import re
from collections.abc import Iterator
from typing import Any

import duckdb

from distrib.errors import UserError, first_line

# These wait, look beyond the row, or make a value of any size. DuckDB's memory limit does not count such a value.
_REFUSED = re.compile(
    r"range|generate_\w+|unnest|unlist|\w+_to_table|((list|array)_)?(reduce|resize|select)|printf|format|bar|bitstring"
    r"|bin|to_binary|equi_width_bins|sleep_ms|pg_\w+|current_setting|getenv|getvariable|write_log|json_\w*serialize_\w+"
)
# From this place on, a function's arguments say how many times larger its result can be.
_MULTIPLIERS = {"replace": 2, "regexp_replace": 2, "repeat": 1, "lpad": 1, "rpad": 1, "array_to_string": 1}
_MULTIPLIERS |= dict.fromkeys(("aggregate", "list_aggr", "list_aggregate", "array_aggr", "array_aggregate"), 2)
# In characters: what a cell is taken to hold, and the most that an expression may make of a row.
_CELL_SIZE, _MAX_SIZE = 128, 1 << 18
_LIST_LENGTH = 8


def row_expression(sql: str, key: str) -> str:
    """The option `key` as DuckDB prints it: one expression that reads its row alone, in little time and memory."""
    try:
        expression = str(duckdb.SQLExpression(sql))
        with duckdb.connect(config={"threads": 1}) as connection:
            [(tree,)] = connection.execute("SELECT json_serialize_sql(?)", [f"SELECT {expression}"]).fetchall()
        _size(json.loads(tree)["statements"][0]["node"]["select_list"][0])
    except (duckdb.Error, KeyError, RecursionError) as error:
        raise UserError(f"{key}={sql[:200]!r} is not an SQL condition or value: {first_line(error)}") from error
    except ValueError as error:
        raise UserError(f"{key}= takes a simple expression on one row's columns, and {sql[:200]!r} {error}") from error
    return expression


def _size(node: dict[str, Any]) -> float:
    """About the longest value that a node of DuckDB's syntax tree can give."""
    kind, name, parts = node["class"], node.get("function_name", "").lower(), list(_parts(node))
    if kind in ("SUBQUERY", "WINDOW", "STAR", "PARAMETER"):
        raise ValueError(f"has a {kind.lower()}")
    if _REFUSED.fullmatch(name):
        raise ValueError(f"calls {name}")
    if kind in ("COLUMN_REF", "CONSTANT"):
        return _CELL_SIZE if kind == "COLUMN_REF" else len(node["literal"].get("text", ""))
    size = _size(parts[0]) + _LIST_LENGTH * _size(parts[1]) if kind == "LAMBDA" else sum(map(_size, parts))
    if kind in ("COMPARISON", "CONJUNCTION") or node["type"].startswith("COMPARE"):
        return 1
    if name in _MULTIPLIERS:
        # In `title.replace(…)` the first argument is parsed as a schema.
        size *= max(map(_amount, parts[_MULTIPLIERS[name] - bool(node["schema"]) :]), default=1)
    elif kind == "CAST" or (name and not node["is_operator"]):
        size *= 2
    if size > _MAX_SIZE:
        raise ValueError("could make values of any size")
    return size


def _amount(node: dict[str, Any]) -> float:
    if node["class"] != "CONSTANT":
        return _MAX_SIZE
    text = node["literal"].get("text", "")
    return len(text) + 1 if node["literal"]["kind"] == "STRING" else float(text or 1)


def _parts(node: Any) -> Iterator[dict[str, Any]]:
    for value in node.values() if isinstance(node, dict) else node if isinstance(node, list) else ():
        yield from [value] if isinstance(value, dict) and "class" in value else _parts(value)
