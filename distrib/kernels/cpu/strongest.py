"""The numba form of strongest.py, for any ranges of entries."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from distrib.kernels.cpu import byte_products
from distrib.kernels.cpu.ahead import SlowKernel
from distrib.kernels.cpu.cache_hints import prefetch, will_read
from distrib.kernels.cpu.entries import UNPACKED, value_at
from distrib.kernels.cpu.jit import inline_kernel, kernel, piece
from distrib.kernels.cpu.vector_math import eight_places
from distrib.resources import Spares

# Of a float32's 23, those that a level has.
FRACTION_BITS = 6
_DROPPED_BITS = 23 - FRACTION_BITS
_NUM_LEVELS = 1 << (31 - _DROPPED_BITS)
# Finding an entry's sum again costs as much as passing over this many ids.
_IDS_AN_ENTRY = 3
_LANES_FOR_A_PLACE, _WORD, _SCRATCH_STEP = 4, 64, 1 << 16
# A part's first bytes are asked for this far ahead, and its others one part ahead.
_PARTS_AHEAD, _FIRST_BYTES = 4, 128


class Ranges(NamedTuple):
    """Part p is the entries [starts[p], stops[p])."""

    ids: np.ndarray  # int32
    values: np.ndarray  # float32, not negative
    starts: np.ndarray
    stops: np.ndarray
    mask: int = UNPACKED  # or else `ids` hold the values too; see entries.py


def sums(
    offsets: np.ndarray,
    weights: np.ndarray,
    left_out: np.ndarray,
    layers: Sequence[Ranges],
    num_ids: int,
    limit: int,
    out: tuple[np.ndarray, np.ndarray] | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Ids and values [sums, limit], on one thread. Sum s has the parts [offsets[s], offsets[s + 1]) of each layer.

    Each part has a weight that is not negative, and an id that its sum must not hold, or −1.
    """
    shape = len(offsets) - 1, limit
    out = out or (np.empty(shape, np.int32), np.empty(shape, np.float32))
    parts = tuple(map(read_only, (offsets, weights, left_out)))
    both = [(*map(read_only, own[:4]), own.mask) for own in layers]
    lanes = -(-_LANES_FOR_A_PLACE * limit // _WORD) * _WORD
    with _scratch((num_ids + lanes) // _SCRATCH_STEP + 1).lent() as scratch:
        _sum(parts, (both[0], both[-1]), len(both), num_ids, lanes, *scratch, *out)
    return out


def read_only(array: np.ndarray) -> np.ndarray:
    """Mapped or not, the kernel is then compiled once."""
    array = np.ascontiguousarray(array).view()
    array.flags.writeable = False
    return array


@lru_cache(maxsize=2)
def _scratch(steps: int) -> Spares[tuple[np.ndarray, ...]]:
    """It takes 20 bytes an id for each thread, so tables and stages of about one size share it."""
    shape = 2, steps * _SCRATCH_STEP
    return Spares(lambda: (np.zeros(shape, np.float32), np.empty(shape, np.int32), np.empty(shape, np.int16)))


@kernel
def _sum(parts: tuple, layers: tuple, num_layers: int, num_ids: int, lanes: int, *arrays: np.ndarray) -> None:
    """`sums` is zero between rows, and its place `num_ids` takes whatever is no id."""
    (offsets, weights, left_out), (floats, integers, shorts, best_ids, best_values) = parts, arrays
    sums, met, met_ids, chosen, limit = floats[0], floats[1], integers[0], integers[1], best_ids.shape[1]
    for row in range(len(best_ids)):
        count = 0
        for layer in range(num_layers):
            _, _, starts, stops, _ = layers[layer]
            for part in range(offsets[row], offsets[row + 1]):
                if weights[part]:
                    _add_part(part, layers[layer], weights[part], num_ids, sums)
                    count += stops[part] - starts[part]
        for part in range(offsets[row], offsets[row + 1]):
            sums[min(np.uint64(left_out[part]), np.uint64(num_ids))] = 0
        sums[num_ids] = 0
        is_sparse = count * _IDS_AN_ENTRY < num_ids
        if is_sparse:
            _meet_again(offsets[row], offsets[row + 1], weights, layers, num_layers, num_ids, sums, met_ids, met)
        found, count = (met, count) if is_sparse else (sums, num_ids)
        kept = _choose(found, count, limit, lanes, shorts[0], shorts[1], chosen)
        for number in range(kept):
            best_ids[row, number] = met_ids[chosen[number]] if is_sparse else chosen[number]
            best_values[row, number] = found[chosen[number]]
        for number in range(kept, limit):
            best_ids[row, number], best_values[row, number] = -1, 0
        for place in range(np.uint64(0 if is_sparse else num_ids)):
            sums[place] = 0


@piece
def _add_part(part: int, layer: tuple, weight: float, num_ids: int, sums: np.ndarray) -> None:
    ids, values, starts, stops, mask = layer
    entry, stop, ids_at = np.uint64(starts[part]), np.uint64(stops[part]), ids.ctypes.data
    values_at = values.ctypes.data if mask == UNPACKED else ids_at
    ahead = 4 * starts[min(part + _PARTS_AHEAD, len(starts) - 1)]
    will_read(ids_at, ahead, _FIRST_BYTES)
    will_read(values_at, ahead, _FIRST_BYTES)
    ahead = 4 * starts[min(part + 1, len(starts) - 1)] + _FIRST_BYTES
    while entry + np.uint64(8) <= stop:
        prefetch(ids_at, ahead)  # type: ignore[call-arg]
        prefetch(values_at, ahead)  # type: ignore[call-arg]
        ahead += 32
        for target in eight_places(ids, entry, mask, num_ids):  # type: ignore[call-arg,var-annotated]
            sums[target] += weight * value_at(ids, values, mask, entry)
            entry += np.uint64(1)
    while entry < stop:
        sums[min(np.uint64(ids[entry] & mask), np.uint64(num_ids))] += weight * value_at(ids, values, mask, entry)
        entry += np.uint64(1)


@piece
def _meet_again(
    first: int,
    last: int,
    weights: np.ndarray,
    layers: tuple,
    num_layers: int,
    num_ids: int,
    sums: np.ndarray,
    met_ids: np.ndarray,
    met: np.ndarray,
) -> None:
    """Lists those parts' entries. The first of an id takes its sum, and leaves 0."""
    count = place = np.uint64(0)
    for layer in range(num_layers):
        ids, _, starts, stops, mask = layers[layer]
        for part in range(first, last):
            for entry in range(np.uint64(starts[part]), np.uint64(stops[part] if weights[part] else 0)):
                met_ids[count] = ids[entry] & mask
                count += np.uint64(1)
    for entry in range(count, count + np.uint64(8)):
        met_ids[entry] = num_ids
    while place < count:
        for target in eight_places(met_ids, place, UNPACKED, num_ids):  # type: ignore[call-arg,var-annotated]
            met[place], sums[target] = sums[target], 0
            place += np.uint64(1)


@piece
def _choose(
    values: np.ndarray, count: int, limit: int, lanes: int, levels: np.ndarray, tops: np.ndarray, chosen: np.ndarray
) -> int:
    """Puts the places of the largest of `count` values in `chosen`, and says how many they are."""
    end, bits = -(-count // lanes) * lanes, values.view(np.int32)
    for place in range(np.uint64(count), np.uint64(end)):
        values[place] = 0
    # The values are dealt into lanes. More than `limit` lanes reach the floor, so only the few above it can stay.
    for lane in range(np.uint64(lanes)):
        tops[lane] = 0
    for first in range(0, end, lanes):
        for lane in range(np.uint64(lanes)):
            level = np.int16(bits[np.uint64(first) + lane] >> _DROPPED_BITS)
            levels[np.uint64(first) + lane], tops[lane] = level, max(tops[lane], level)
    floor, above = _level_past(tops, lanes, limit), 0
    for first in range(0, count, _WORD):
        marks: int = byte_products.at_least(levels.ctypes.data + 2 * first, floor + 1)  # type: ignore[call-arg]
        while marks:
            chosen[above] = first + byte_products.lowest_bit(marks)  # type: ignore[call-arg]
            marks, above = marks & (marks - 1), above + 1
    for number in range(above):
        tops[number] = levels[chosen[number]]
    floor, kept = _level_past(tops, above, limit), 0
    for number in range(above):
        if tops[number] > floor:
            chosen[kept] = chosen[number]
            kept += 1
    return kept


@inline_kernel
def _level_past(levels: np.ndarray, count: int, limit: int) -> int:
    """The highest level that more than `limit` of the first `count` reach, or 0."""
    found, step = 0, _NUM_LEVELS // 2 if count > limit else 0
    while step:
        reaching, tried = np.int32(0), np.int16(found + step)
        for place in range(np.uint64(count)):
            reaching = np.int32(reaching + (levels[place] >= tried))
        found, step = found + (step if reaching > limit else 0), step // 2
    return found


def _example() -> None:
    one = np.ones(1, np.float32)
    sums(np.arange(2), one, np.array([-1]), [Ranges(np.zeros(1, np.int32), one, np.array([0]), np.array([1]))], 1, 1)


SLOW = SlowKernel(_sum, _example)
