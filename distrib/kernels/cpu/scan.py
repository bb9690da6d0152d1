"""The CPU's form of the top k. 8-bit products bound each score, and only what could make a list is scored in full.

With û and v̂ the rounded vectors, u·v − û·v̂ = u·(v − v̂) + (u − û)·v̂, and Cauchy–Schwarz bounds both terms. Items are
scanned in tiles, the likeliest first, and a user skips one whose longest vector and largest bias cannot make the list.
Once no later tile can, only the user's pair terms are still looked at.
"""

from typing import Any

import numpy as np

from distrib.kernels.cpu import byte_products
from distrib.kernels.cpu.byte_products import ITEMS, MOST_ITEM_LEVEL, MOST_USER_LEVEL, OFFSET, USERS
from distrib.kernels.cpu.cache_hints import aligned, will_read
from distrib.kernels.cpu.jit import float_kernel, inline_kernel, kernel

Arrays = tuple[np.ndarray, ...]

TILE, _TILES_AHEAD = 256, 2
LINKS = ("identity", "softplus", "elu_plus_one")
_IDENTITY, _SOFTPLUS = 0, 1
# What is known of some vectors: the size of a level, the largest norm, and the largest norm of what rounding lost.
# A tile has also its items' highest bias, and their highest and lowest scale.
_STEP, _NORM, _ERROR, _BIAS, _MOST_SCALE, _LEAST_SCALE = range(6)
# A tile's figures are its own, and then those of it and all later tiles together.
_OWN, _ONWARD = 0, 1
# No inner product is as low. It hides an item that has a term.
_HIDDEN = -32768


def pack(
    vectors: np.ndarray, scale: np.ndarray, bias: np.ndarray, counts: np.ndarray, sharing: Any
) -> tuple[np.ndarray, Arrays]:
    """Each item's place in the scan, and the items as `scan` takes them. The order decides only its speed.

    The ranks of `sharing`, a `data.sharing.Sharing`, each pack some tiles.
    """
    likelihood = next((each for each in (bias, scale) if each.min() < each.max()), None)
    if likelihood is None:
        # Among vectors of about one length, the commoner come first.
        some = vectors[sharing.span(np.ones(len(vectors)))]
        squares = sharing.joined(np.einsum("ij,ij->i", some, some))
        likelihood = np.rint(4 * np.log2(squares + 1e-30)) + counts / (counts.max() + 1)
    order = np.argsort(-likelihood)
    places, scale, bias = np.empty(len(order), np.int32), scale[order], bias[order]
    places[order] = np.arange(len(order))
    starts = np.arange(0, len(order), TILE)
    tiles = np.empty((2, len(starts), 6))
    own, onward = tiles
    own[:, _BIAS], own[:, _MOST_SCALE] = np.maximum.reduceat(bias, starts), np.maximum.reduceat(scale, starts)
    own[:, _LEAST_SCALE] = np.minimum.reduceat(scale, starts)
    span = sharing.span(np.ones(len(starts)))
    shape = (span.stop - span.start, TILE // ITEMS, -(-vectors.shape[1] // 2), ITEMS, 2)
    levels = aligned(shape, np.uint8)
    _pack_items(vectors, order[span.start * TILE :], np.zeros((TILE, 2 * shape[2]), np.int8), levels, own[span])
    own[:], levels = sharing.joined(own[span]), sharing.joined(levels)
    # Shared or not, they are of one type for the compiler.
    levels.flags.writeable = False
    onward[::-1] = np.maximum.accumulate(own[::-1])
    onward[::-1, _LEAST_SCALE] = np.minimum.accumulate(own[::-1, _LEAST_SCALE])
    return places, (vectors, order, scale, bias, levels, tiles)


def scan(users: np.ndarray, packed: Arrays, link: int, place_of_item: np.ndarray, terms: Arrays, lists: Arrays) -> None:
    """Fills `lists`, the columns and scores [users, k]. `terms` is offsets [sources, users + 1], items and values."""
    count, (num_tiles, _, pairs, _, _), num_terms = len(users), packed[4].shape, len(terms[1])
    rough = np.empty((count, pairs, 4), np.int8), np.empty((count, 3)), np.empty(count, np.int16)
    _pack_users(users, np.arange(count), np.zeros((1, 2 * pairs), np.int8), *rough)
    by_tile = np.zeros(num_tiles + 2, np.int64), np.empty(num_terms, np.int32), np.empty(num_terms)
    _sort_by_tile(*terms, place_of_item, np.empty(num_terms, np.int32), np.empty(TILE, np.int64), *by_tile)
    of_users = np.arange(count), np.zeros(count + USERS, np.int64), np.empty(count, np.int16)
    _scan(users, link, *packed, *rough, *by_tile, *of_users, np.empty((USERS, TILE), np.int16), *lists)


@float_kernel
def _scan(users: np.ndarray, link: int, *arrays: np.ndarray) -> None:
    vectors, order, scale, bias, levels, tiles, user_levels, about, firsts, starts, keys, amounts = arrays[:12]
    alive, active, floors, products, columns, scores = arrays[12:]
    count, pairs, levels_at = len(users), levels.shape[2], np.int64(levels.ctypes.data)
    users_at, products_at = np.int64(user_levels.ctypes.data), np.int64(products.ctypes.data)
    vectors_at, num_alive = vectors.ctypes.data, count
    for row in range(count):
        for place in range(scores.shape[1]):
            columns[row, place], scores[row, place] = -1, -np.inf
    for tile in range(tiles.shape[1]):
        step, norm, error = tiles[_OWN, tile, _STEP], tiles[_OWN, tile, _NORM], tiles[_OWN, tile, _ERROR]
        onward_norm, ahead = tiles[_ONWARD, tile, _NORM], tile + _TILES_AHEAD
        if count == 1 and ahead < tiles.shape[1]:
            # Among many users, one has usually brought an item's vector into the cache for the next.
            for term in range(starts[ahead], starts[ahead + 1]):
                will_read(vectors_at, order[ahead * TILE + keys[term]] * vectors.strides[0], vectors.strides[0])
        held, turns, num_alive = 0, num_alive, 0
        for turn in range(turns):
            row = alive[turn]
            needed = _least_dot(scores[row, 0], tiles, _OWN, tile, link)
            if not about[row, _NORM] * norm < needed:
                floor = (needed - _slack(about, row, norm, error)) / (about[row, _STEP] * step) - 1
                active[held], floors[held] = row, min(floor, 32767.0) if floor > _HIDDEN + 1 else _HIDDEN + 1.0
                held += 1
            elif about[row, _NORM] * onward_norm < _least_dot(scores[row, 0], tiles, _ONWARD, tile, link):
                continue
            alive[num_alive] = row
            num_alive += 1
        term = starts[tile]
        for turn in range(held + 1):
            member, row = turn % USERS, active[turn] if turn < held else count
            # Only a term can give one of these items to a user who has skipped the tile.
            while term < starts[tile + 1] and keys[term] < row * TILE:
                other, place = keys[term] // TILE, tile * TILE + keys[term] % TILE
                bound = np.copysign(about[other, _NORM] * norm, scale[place])
                if scale[place] * _linked(bound, link) + bias[place] + amounts[term] >= scores[other, 0]:
                    _offer(users, other, vectors, order, scale, bias, link, place, amounts[term], columns, scores)
                term += 1
            if turn == held:
                break
            if not member:
                a, b, c, d, size = active[turn], active[turn + 1], active[turn + 2], active[turn + 3], 4 * pairs
                addresses = users_at + a * size, users_at + b * size, users_at + c * size, users_at + d * size
                own = firsts[a], firsts[b], firsts[c], firsts[d]
                for lane in range(0, TILE, ITEMS):
                    strip, out = levels_at + (tile * TILE + lane) * 2 * pairs, products_at + 2 * lane
                    if turn == held - 1:
                        byte_products.multiply(strip, addresses[:1], own[:1], pairs, out, 2 * TILE)  # type: ignore[call-arg]
                    else:
                        byte_products.multiply(strip, addresses, own, pairs, out, 2 * TILE)  # type: ignore[call-arg]
            unit, slack = about[row, _STEP] * step, _slack(about, row, norm, error)
            while term < starts[tile + 1] and keys[term] < (row + 1) * TILE:
                lane = keys[term] % TILE
                place, product, products[member, lane] = tile * TILE + lane, products[member, lane], _HIDDEN
                bound = product * unit + np.copysign(slack, scale[place])
                if scale[place] * _linked(bound, link) + bias[place] + amounts[term] >= scores[row, 0]:
                    _offer(users, row, vectors, order, scale, bias, link, place, amounts[term], columns, scores)
                term += 1
            for word in range(TILE // 64):
                bits: int = byte_products.at_least(products_at + 2 * (member * TILE + 64 * word), floors[turn])  # type: ignore[call-arg]
                while bits:
                    lane = 64 * word + byte_products.lowest_bit(bits)  # type: ignore[call-arg]
                    bits &= bits - 1
                    place = tile * TILE + lane
                    if place < len(order):
                        bound = products[member, lane] * unit + np.copysign(slack, scale[place])
                        if scale[place] * _linked(bound, link) + bias[place] >= scores[row, 0]:
                            _offer(users, row, vectors, order, scale, bias, link, place, 0.0, columns, scores)
    for row in range(count):
        for last in range(scores.shape[1] - 1, 0, -1):
            column, score = columns[row, last], scores[row, last]
            columns[row, last], scores[row, last] = columns[row, 0], scores[row, 0]
            _replace_root(columns, scores, row, last, column, score)


@inline_kernel
def _offer(
    users: np.ndarray,
    row: int,
    vectors: np.ndarray,
    order: np.ndarray,
    scale: np.ndarray,
    bias: np.ndarray,
    link: int,
    place: int,
    extra: float,
    columns: np.ndarray,
    scores: np.ndarray,
) -> None:
    """Scores the item in full, and lists it if it is better than the worst."""
    if extra > -np.inf:
        score = scale[place] * _linked(_exact_dot(users, row, vectors, order[place]), link) + bias[place] + extra
        if _is_worse(scores[row, 0], columns[row, 0], score, order[place]):
            _replace_root(columns, scores, row, scores.shape[1], order[place], score)


@inline_kernel
def _slack(about: np.ndarray, row: int, norm: float, error: float) -> float:
    return about[row, _NORM] * error + about[row, _ERROR] * (norm + error)


@inline_kernel
def _linked(dot: float, link: int) -> float:
    if link == _IDENTITY:
        return dot
    return max(dot, 0.0) + (np.log1p(np.exp(-abs(dot))) if link == _SOFTPLUS else np.exp(min(dot, 0.0)))


@inline_kernel
def _least_dot(score: float, tiles: np.ndarray, kind: int, tile: int, link: int) -> float:
    """Below this inner product no item of a tile has that score. NaN, like −inf, rules nothing out."""
    most_scale, least_scale = tiles[kind, tile, _MOST_SCALE], tiles[kind, tile, _LEAST_SCALE]
    linked = score - tiles[kind, tile, _BIAS] - 1e-12 * abs(score)
    if least_scale < 0 or (least_scale == 0 and linked <= 0):
        return -np.inf
    linked /= most_scale if linked > 0 else least_scale
    if link == _IDENTITY:
        return linked
    return linked + np.log(-np.expm1(-linked)) if link == _SOFTPLUS else linked - 1 if linked > 1 else np.log(linked)


@inline_kernel
def _exact_dot(users: np.ndarray, row: int, vectors: np.ndarray, column: int) -> float:
    total = 0.0
    for place in range(users.shape[1]):
        total += np.float64(users[row, place]) * np.float64(vectors[column, place])
    return total


@inline_kernel
def _is_worse(score: float, column: int, other_score: float, other_column: int) -> bool:
    return (score < other_score) | ((score == other_score) & (column > other_column))


@inline_kernel
def _replace_root(columns: np.ndarray, scores: np.ndarray, row: int, size: int, column: int, score: float) -> None:
    """A row is a heap, whose root is its worst."""
    node, child = 0, 1
    while child < size:
        other = min(child + 1, size - 1)
        child += _is_worse(scores[row, other], columns[row, other], scores[row, child], columns[row, child])
        if not _is_worse(scores[row, child], columns[row, child], score, column):
            break
        columns[row, node], scores[row, node] = columns[row, child], scores[row, child]
        node, child = child, 2 * child + 1
    columns[row, node], scores[row, node] = column, score


@kernel
def _sort_by_tile(
    offsets: np.ndarray,
    items: np.ndarray,
    values: np.ndarray,
    place_of_item: np.ndarray,
    places: np.ndarray,
    latest: np.ndarray,
    starts: np.ndarray,
    keys: np.ndarray,
    amounts: np.ndarray,
) -> None:
    """A counting sort, which keeps the users' order. A key is the user × `TILE` + the item's place in its tile.

    A pair's first term takes their sum, and the others become −inf.
    """
    for term in range(len(items)):
        places[term] = place_of_item[min(np.uint64(items[term]), np.uint64(len(place_of_item) - 1))]
    for term in range(len(items)):
        starts[places[term] // TILE + 2] += places[term] >= 0
    for tile in range(1, len(starts)):
        starts[tile] += starts[tile - 1]
    for row in range(offsets.shape[1] - 1):
        for source in range(len(offsets)):
            for term in range(np.uint64(offsets[source, row]), np.uint64(offsets[source, row + 1])):
                if places[term] >= 0:
                    cursor = np.uint64(places[term] // TILE + 1)
                    at = np.uint64(starts[cursor])
                    keys[at], amounts[at], starts[cursor] = row * TILE + places[term] % TILE, values[term], at + 1
    for lane in range(TILE):
        latest[lane] = -1
    for tile in range(len(starts) - 2):
        for term in range(starts[tile], starts[tile + 1]):
            first = latest[np.uint64(keys[term] % TILE)]
            if (first >= starts[tile]) & (keys[first] == keys[term]):
                amounts[first], amounts[term] = amounts[first] + amounts[term], -np.inf
            else:
                latest[np.uint64(keys[term] % TILE)] = term


@float_kernel
def _quantise(vectors: np.ndarray, rows: np.ndarray, most: int, levels: np.ndarray, about: np.ndarray) -> None:
    """Those rows, with one step. No norm passes 181 levels, so that an inner product fits in 16 bits."""
    dim, norm, largest, lost = vectors.shape[1], 0.0, np.int32(0), 0.0
    bits = vectors.view(np.int32)  # magnitudes order as their bits do, and an integer maximum vectorises
    for row in rows:
        norm = max(norm, _exact_dot(vectors, row, vectors, row))
        for place in range(dim):
            largest = max(largest, np.int32(bits[row, place] & 0x7FFFFFFF))
    step = max(np.sqrt(norm) / (181 - np.sqrt(dim) / 2), np.int32(largest).view(np.float32) / most, 1e-100)
    for number, row in enumerate(rows):
        squares = 0.0
        for place in range(dim):
            level = np.rint(vectors[row, place] / step)
            levels[number, place] = np.int8(level)
            squares += (vectors[row, place] - level * step) ** 2
        lost = max(lost, squares)
    # The small shares cover float64's own rounding.
    about[_STEP], about[_NORM], about[_ERROR] = step, np.sqrt(norm) * (1 + 1e-9), np.sqrt(lost) + 1e-9 * np.sqrt(norm)


@kernel
def _pack_items(
    vectors: np.ndarray, order: np.ndarray, signed: np.ndarray, levels: np.ndarray, tiles: np.ndarray
) -> None:
    for tile in range(len(tiles)):
        _quantise(vectors, order[tile * TILE : (tile + 1) * TILE], np.int64(MOST_ITEM_LEVEL), signed, tiles[tile])
        for lane in range(TILE):
            for place in range(signed.shape[1]):
                levels[tile, lane // ITEMS, place // 2, lane % ITEMS, place % 2] = signed[lane, place] + OFFSET


@kernel
def _pack_users(
    users: np.ndarray, rows: np.ndarray, signed: np.ndarray, levels: np.ndarray, about: np.ndarray, firsts: np.ndarray
) -> None:
    """A user's first sum takes the items' offset out again."""
    for row in rows:
        _quantise(users, rows[row : row + 1], np.int64(MOST_USER_LEVEL), signed, about[row])
        total = 0
        for pair in range(levels.shape[1]):
            for place in range(4):
                levels[row, pair, place] = signed[0, 2 * pair + place % 2]
            total += signed[0, 2 * pair] + signed[0, 2 * pair + 1]
        firsts[row] = -OFFSET * total
