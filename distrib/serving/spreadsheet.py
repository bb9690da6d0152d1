"""Ids that a spreadsheet would run as formulas, quoted or not. A `'` before one keeps it text."""

import pyarrow as pa
import pyarrow.compute as pc

_ANY_SIGN = r"^([=+\-@\t\r])"
# A sign before a plain word, as in -7, @name or a base64 id, can call nothing, and programs need such ids as they are.
_CAN_RUN = r"^([=\t\r]|[+\-@][\pL\pN_.\-]*[^\pL\pN_.\-])"


def escaped(table: pa.Table, every_sign: bool) -> tuple[pa.Table, int]:
    """The table, and how many of its cells were changed."""
    pattern, changed = _ANY_SIGN if every_sign else _CAN_RUN, 0
    for place, field in enumerate(table.schema):
        if field.type in (pa.string(), pa.large_string()):
            changed += pc.sum(pc.match_substring_regex(table[place], pattern), min_count=0).as_py()
            table = table.set_column(place, field, pc.replace_substring_regex(table[place], pattern, r"'\1"))
    return table, changed
