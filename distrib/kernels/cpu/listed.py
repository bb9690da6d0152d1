"""Parts of the score at a few listed items of each user, and what each row of the user's history adds to them.

A kernel works on the users [start, stop). User u's listed items are [bounds[u], bounds[u + 1]) of `listed`, or the
row `listed[u]`, and −1 pads. Their rows or terms are [offsets[u], offsets[u + 1]).
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from distrib.kernels.cpu import team
from distrib.kernels.cpu.cache_hints import will_read
from distrib.kernels.cpu.entries import value_at
from distrib.kernels.cpu.jit import float_kernel, inline_kernel

_AHEAD = 4
# Removing a row that gave nearly all of a sum would otherwise get a credit without bound.
_LEAST_REST = 0.05


def run(kernel: Callable[..., None], num_users: int, *given: Any, scratch: Callable[[], tuple] = tuple) -> None:
    """Each thread has `scratch` of its own, which follows the other arguments."""
    team.run(lambda *users: kernel(*users, *given, *scratch()), team.ranges(num_users, num_users << 12))


@float_kernel
def dots(start: int, stop: int, bounds: np.ndarray, listed: np.ndarray, *given: Any) -> None:
    """Of each user's vector with the listed rows of `vectors`, from their column `first` on. `found` sets the type."""
    users, vectors, first, found = given
    for user in range(start, stop):
        own = users[user]
        for at in range(bounds[user], bounds[user + 1]):
            ahead = max(listed[min(at + _AHEAD, len(listed) - 1)], 0) * vectors.strides[0] + 4 * first
            will_read(vectors.ctypes.data, ahead, 4 * len(own))
            total, row = found.dtype.type(0), vectors[listed[at], first:]
            for column in range(len(own)):
                total += found.dtype.type(own[column]) * row[column]
            found[at] = total


@float_kernel
def add_terms(start: int, stop: int, bounds: np.ndarray, listed: np.ndarray, *given: Any) -> None:
    """Adds each term's value to `found` at its item, if that is listed. `places` is −1 for every item and for −1."""
    offsets, items, values, found, places = given
    for user in range(start, stop):
        for at in range(bounds[user], bounds[user + 1]):
            places[listed[at]] = at
        places[-1] = -1
        for term in range(offsets[user], offsets[user + 1]):
            place = places[items[term]]
            if place >= 0:
                found[place] += values[term]
        for at in range(bounds[user], bounds[user + 1]):
            places[listed[at]] = -1


@float_kernel
def credit_cosines(start: int, stop: int, offsets: np.ndarray, shares: np.ndarray, *given: Any) -> None:
    """For a score of Σ weight · unit(Σ share · `table`[row]) · the listed vector from each of the columns `firsts`."""
    table, rows, listed, vectors, firsts, weights, credits, total, slopes = given
    for user in range(start, stop):
        count, squares = 0, np.float32(1e-30)
        for column in range(len(total)):
            total[column] = 0
        for row in range(offsets[user], offsets[user + 1]):
            count, own = count + (shares[row] > 0), table[rows[row]]
            for column in range(len(total)):
                total[column] += shares[row] * own[column]
        for column in range(len(total)):
            squares += total[column] * total[column]
        for place in range(listed.shape[1]):
            slope, along = slopes[place], np.float32(0)
            for column in range(len(total)):
                slope[column] = 0
            for space in range(len(firsts)):
                weight, own = weights[user, space] / np.sqrt(squares), vectors[listed[user, place], firsts[space] :]
                for column in range(len(total)):
                    slope[column] += weight * own[column]
            for column in range(len(total)):
                along += slope[column] * total[column]
            # A user's only item has no others to be compared with.
            along = along / squares if count > 1 else np.float32(0)
            for column in range(len(total)):
                slope[column] -= along * total[column]
        for row in range(offsets[user], offsets[user + 1]):
            own, share = table[rows[row]], shares[row]
            # Four at a time is twice as fast. `slopes` and `credits` are padded for it.
            for place in range(0, len(slopes) if share else 0, 4):
                a = b = c = d = np.float32(0)
                for column in range(len(total)):
                    a, b = a + own[column] * slopes[place, column], b + own[column] * slopes[place + 1, column]
                    c, d = c + own[column] * slopes[place + 2, column], d + own[column] * slopes[place + 3, column]
                for lane, dot in enumerate((a, b, c, d)):
                    credits[row, place + lane] += share * dot


@float_kernel
def credit_shares(start: int, stop: int, offsets: np.ndarray, shares: np.ndarray, *given: Any) -> None:
    """For a score with these `slopes` by the log of each listed item's share of Σ share · a sparse table's row.

    `places` has k for every item and for −1. `parts` is [the longest history + 1, k + 1].
    """
    layers, num_layers, listed, slopes, credits, places, met, parts = given
    k, sums = listed.shape[1], parts[-1]
    for user in range(start, stop):
        first, count = offsets[user], 0
        for place in range(k):
            places[listed[user, place]] = place
        for place in range(k + 1):
            sums[place] = 1e-30
        for row in range(first, offsets[user + 1]):
            if shares[row]:
                count, own = count + 1, parts[row - first]
                for place in range(k + 1):
                    own[place] = 0
                for layer in range(num_layers):
                    _add_row(layers[layer], row, shares[row], places, met, own)
                for place in range(k + 1):
                    sums[place] += own[place]
        for row in range(first, offsets[user + 1]):
            if shares[row]:
                own = parts[row - first]
                taken = own[k] / sums[k] if count > 1 else np.float32(0)
                scale = np.float32(1 / max(1 - taken, _LEAST_REST))
                for place in range(k):
                    credits[row, place] += (own[place] / sums[place] - taken) * scale * slopes[user, place]
        for place in range(k):
            places[listed[user, place]] = k


@inline_kernel
def _add_row(layer: tuple, row: int, share: float, places: np.ndarray, met: np.ndarray, own: np.ndarray) -> None:
    """Its entries at the listed items, and then the sum of them all."""
    ids, values, starts, stops, mask = layer
    total, ahead = np.float32(0), starts[min(row + 1, len(starts) - 1)]
    will_read(ids.ctypes.data, 4 * ahead, 256)
    for place in range(len(met)):
        met[place] = -1
    # Each entry is noted, listed or not, as a branch would often be mispredicted.
    for entry in range(np.uint64(starts[row]), np.uint64(stops[row])):
        met[places[np.uint64(ids[entry] & mask)]] = entry
    for entry in range(np.uint64(starts[row]), np.uint64(stops[row])):
        total += value_at(ids, values, mask, entry)
    for place in range(len(met) - 1):
        own[place] += share * value_at(ids, values, mask, met[place]) if met[place] >= 0 else np.float32(0)
    own[len(met) - 1] += share * total


@float_kernel
def most_credited(start: int, stop: int, offsets: np.ndarray, items: np.ndarray, *given: Any) -> None:
    """Sets `because` to the item of the row whose credit passes `most`. The listed item itself has `of_itself` more."""
    credits, listed, of_itself, most, because = given
    for user in range(start, stop):
        for row in range(offsets[user], offsets[user + 1]):
            for place in range(listed.shape[1]):
                credit = credits[row, place] + (of_itself[user, place] if items[row] == listed[user, place] else 0)
                if credit > most[user, place]:
                    most[user, place], because[user, place] = credit, items[row]
