"""Ids from outside a dataset: finding their codes."""

import re
from collections.abc import Iterable
from typing import TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

GivenIds: TypeAlias = Iterable[str | int] | np.ndarray | pa.Array | pa.ChunkedArray
TEXT = pa.large_string()
# What an editor, a CSV writer, pandas and our own guard against formulas put around an id, and what is left of it.
_WRAPPINGS = [(r"^\s+|\s+$", ""), (r'(?s)^"(.*)"$', r"\1"), (r"^(-?[0-9]+)\.0+$", r"\1"), (r"^'([=+\-@\t\r])", r"\1")]
_KNOWN_FOR_AN_ID = 4
_WRAPPED = r"""^[\s"']|\s$|\.0+$"""


def codes_of(known: pa.Array, ids: GivenIds, loosely: bool = False, any_case: bool = False) -> np.ndarray:
    """Each id's place in `known`, a dataset's `ids(side)`, or -1.

    An id that is not there as written is looked for without spaces, quotes or `.0` around it. As in a log, 7 is not
    "007", unless `loosely`: then leading zeros and case are overlooked too, where they tell no known ids apart.
    """
    if not isinstance(ids, pa.Array | pa.ChunkedArray):
        is_integers = isinstance(ids, np.ndarray) and ids.dtype.kind in "iu"
        ids = pa.array(ids) if is_integers else pa.array([str(id) for id in ids], TEXT)
    is_plain = pa.types.is_integer(known.type)
    if ids.type != known.type:
        known, ids = known.cast(TEXT), ids.cast(TEXT)
    codes = exact_codes(known, ids)
    if pa.types.is_integer(ids.type) or not len(missed := np.flatnonzero(codes < 0)):
        return codes
    others = ids.take(missed)
    if (bare := unwrapped(others)) is not others:
        codes[missed] = exact_codes(known, bare)
    if loosely and is_plain:
        codes[missed] = np.where(codes[missed] < 0, exact_codes(known, _unpadded(bare)), codes[missed])
    elif loosely:
        keys = unwrapped(known)
        unpadded = _unpadded(keys)
        if len(pc.unique(unpadded)) == len(known):
            codes[missed] = np.where(codes[missed] < 0, exact_codes(unpadded, _unpadded(bare)), codes[missed])
        folded = np.where(codes[missed] < 0, exact_codes(pc.utf8_lower(keys), pc.utf8_lower(bare)), -1)
        # One id in another case is another id. Most of them are another export.
        has_case = np.asarray(pc.not_equal(pc.utf8_lower(ids), pc.utf8_upper(ids)).fill_null(False))
        if any_case or np.count_nonzero(folded >= 0) > np.count_nonzero(has_case & (codes >= 0)):
            codes[missed] = np.maximum(codes[missed], folded)
    return codes


def exact_codes(known: pa.Array, ids: pa.Array | pa.ChunkedArray) -> np.ndarray:
    if len(known) < _KNOWN_FOR_AN_ID * len(ids):
        return _places(ids, known)
    # The few ids make the hash table, and not the many known ones.
    distinct = pc.unique(ids)
    places, codes = _places(known, distinct), np.full(len(distinct), -1)
    found = np.flatnonzero(places >= 0)[::-1]
    codes[places[found]] = found
    return codes[_places(ids, distinct)]


def _places(values: pa.Array | pa.ChunkedArray, among: pa.Array) -> np.ndarray:
    return np.array(pc.index_in(values, value_set=among).fill_null(-1), np.int64)


def unwrapped(ids: pa.Array) -> pa.Array:
    """Text ids without what a program put around them; the same array if there is nothing."""
    if pc.any(pc.match_substring_regex(ids, _WRAPPED)).as_py():
        for pattern, replacement in _WRAPPINGS:
            ids = pc.replace_substring_regex(ids, pattern, replacement)
    return ids


def unwrapped_id(id: str) -> str:
    """`unwrapped`, for one id and in microseconds."""
    for pattern, replacement in _WRAPPINGS:
        id = re.sub(pattern, replacement, id, flags=re.ASCII)
    return id


def respelled(known: pa.Array, ids: pa.Array, loosely: bool = True, any_case: bool = False) -> pa.Array:
    """Text ids as the dataset spells them. A new one stays as written, unless it is an integer among integers."""
    ids = ids.cast(TEXT)
    codes, new = codes_of(known, ids, loosely, any_case), ids
    if pa.types.is_integer(known.type):
        bare = _unpadded(unwrapped(ids)) if loosely else unwrapped(ids)
        new = pc.if_else(pc.match_substring_regex(bare, "^-?[0-9]+$"), bare, ids)
    return pc.coalesce(known.take(pa.array(codes, mask=codes < 0)).cast(TEXT), new)


def first_text_id(ids: pa.Array) -> str | None:
    """One of these texts that an int64 would not give back as written."""
    doubtful = ids.filter(pc.invert(pc.match_substring_regex(ids, "^(0|-?[1-9][0-9]{0,17})$")))
    is_long = np.asarray(pc.match_substring_regex(doubtful, "^-?[1-9][0-9]{18}$"))
    texts = (id.as_py() for id, long in zip(doubtful, is_long, strict=True) if not long or not _fits(id.as_py()))
    return next(texts, None)


def _fits(digits: str) -> bool:
    return -(2**63) <= int(digits) < 2**63


def _unpadded(ids: pa.Array) -> pa.Array:
    return pc.replace_substring_regex(ids, "^0+([0-9]+)$", r"\1")
