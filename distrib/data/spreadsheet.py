"""Ids that a spreadsheet would run as formulas, quoted or not. A `'` before one keeps it text."""

import pyarrow as pa
import pyarrow.compute as pc

_ANY_SIGN = r"^([=+\-@\t\r])"
# A sign before a plain word, as in -7 or @name, can call nothing, and programs need such ids as they are.
_CAN_RUN = r"^([=\t\r]|[+\-@][\pL\pN_.\-]*[^\pL\pN_.\-])"
# Nor can base64, which has no bracket, bar or space.
_BASE64 = r"^[+\-]([A-Za-z0-9+/_\-]{7,}|[A-Za-z0-9+/_\-]{5,}={1,2})$"


def escaped(table: pa.Table, every_sign: bool) -> tuple[pa.Table, int]:
    """The table, and how many of its cells were changed. `ids.codes_of` reads them back."""
    changed = 0
    for place, field in enumerate(table.schema):
        if field.type in (pa.string(), pa.large_string()):
            ids = table[place]
            marked = pc.match_substring_regex(ids, _ANY_SIGN if every_sign else _CAN_RUN)
            if not every_sign and pc.any(marked).as_py():
                marked = pc.and_not(marked, pc.match_substring_regex(ids, _BASE64))
            if count := pc.sum(marked, min_count=0).as_py():
                changed += count
                table = table.set_column(place, field, pc.if_else(marked, pc.utf8_replace_slice(ids, 0, 0, "'"), ids))
    return table, changed
