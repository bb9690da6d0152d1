"""Ids that a spreadsheet would run as formulas, quoted or not. Escaping changes them, so it is done on request."""

import pyarrow as pa
import pyarrow.compute as pc

_FORMULA = r"^([=+\-@\t\r])"


def count_formulas(table: pa.Table) -> int:
    matches = (pc.match_substring_regex(table[name], _FORMULA) for name in _text_columns(table))
    return sum(pc.sum(each, min_count=0).as_py() for each in matches)


def escaped(table: pa.Table) -> pa.Table:
    for name in _text_columns(table):
        column = pc.replace_substring_regex(table[name], _FORMULA, r"'\1")
        table = table.set_column(table.schema.get_field_index(name), name, column)
    return table


def _text_columns(table: pa.Table) -> list[str]:
    return [field.name for field in table.schema if field.type in (pa.string(), pa.large_string())]
