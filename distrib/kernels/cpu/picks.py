"""Picks lists that obey caps and are diverse, from scored items."""

import numpy as np

from distrib.kernels.cpu import team
from distrib.kernels.cpu.jit import float_kernel, inline_kernel

# A score is an outlier if its gap to the rest of the pool is this many times their span.
_OUTLYING = 4.0


def picked(
    offsets: np.ndarray,
    columns: np.ndarray,
    scores: np.ndarray,
    k: int,
    depth: int,
    caps: tuple[np.ndarray, np.ndarray],
    directions: np.ndarray,
    diversity: float,
) -> tuple[np.ndarray, np.ndarray]:
    """Columns and scores [users, k], padded with −1 and −inf. It uses `scores` up.

    User u has the `scores` [offsets[u], offsets[u + 1]). `columns` name them, or name one row that all users share.
    `caps` are each column's groups, padded with −1, and each group's limit.
    """
    count, (groups, limits) = len(offsets) - 1, caps
    shifts = offsets * (len(columns) < len(scores))
    lists = np.full((count, k), -1), np.full((count, k), -np.inf)

    def work(start: int, stop: int) -> None:
        pool = np.empty((2, depth), np.int64), np.empty((3, depth))
        _pick(
            start, stop, offsets, shifts, columns, scores, groups, limits.copy(), directions, diversity, *pool, *lists
        )

    team.run(work, team.ranges(count, len(scores) * k))
    return lists


@float_kernel
def _pick(start: int, stop: int, *given: np.ndarray) -> None:
    """Each next place goes to the highest (1 − d) · score − d · likeness in a pool of the best that the caps allow.

    The score is in units of the pool's span, and the likeness is the highest cosine with an item above. Where the caps
    close all of a pool, the list goes on from the next one.
    """
    offsets, shifts, columns, scores, groups, room, directions, diversity, integers, floats, listed, listed_scores = (
        given
    )
    pool, compared, pool_scores, gains, likeness = integers[0], integers[1], floats[0], floats[1], floats[2]
    for user in range(start, stop):
        place, size, weight, k = 0, len(pool), float(diversity), listed.shape[1]
        while place < k and size == len(pool):
            size = _best_open(
                offsets[user], offsets[user + 1], shifts[user], columns, scores, groups, room, pool, floats
            )
            span = max(_span(pool_scores, size), 1e-30)
            for at in range(size):
                scores[pool[at]], pool[at], compared[at], likeness[at] = -np.inf, columns[pool[at] - shifts[user]], 0, 0
                gains[at] = (1 - weight) * (pool_scores[at] - pool_scores[size - 1]) / span
            first = 0
            while place < k:
                best, most = -1, -np.inf
                while first < size and gains[first] == -np.inf:
                    first += 1
                for at in range(first, size):
                    if gains[at] - weight * likeness[at] <= most:
                        continue
                    if not _is_open(groups, room, pool[at]):
                        gains[at] = -np.inf
                        continue
                    # A likeness only grows, so it is brought up to date only for an item that could still win.
                    for above in range(compared[at], place if weight else 0):
                        likeness[at] = max(likeness[at], _cosine(directions, pool[at], listed[user, above]))
                    compared[at] = place
                    if gains[at] - weight * likeness[at] > most:
                        best, most = at, gains[at] - weight * likeness[at]
                    if not weight:
                        break
                if best < 0:
                    break
                listed[user, place], listed_scores[user, place], gains[best] = pool[best], pool_scores[best], -np.inf
                for slot in range(groups.shape[1]):
                    room[groups[pool[best], slot]] -= 1
                place += 1
        for above in range(place):
            for slot in range(groups.shape[1]):
                room[groups[listed[user, above], slot]] += 1


@inline_kernel
def _best_open(
    start: int,
    stop: int,
    shift: int,
    columns: np.ndarray,
    scores: np.ndarray,
    groups: np.ndarray,
    room: np.ndarray,
    pool: np.ndarray,
    floats: np.ndarray,
) -> int:
    """Fills the pool with the places of the best scores that the caps allow, in order, and says how many they are."""
    size, floor = 0, -np.inf
    for entry in range(np.uint64(start), np.uint64(stop)):
        if scores[entry] > floor:
            if not _is_open(groups, room, columns[entry - np.uint64(shift)]):
                scores[entry] = -np.inf
                continue
            size = min(size + 1, len(pool))
            at = size - 1
            while at and floats[0, at - 1] < scores[entry]:
                pool[at], floats[0, at] = pool[at - 1], floats[0, at - 1]
                at -= 1
            pool[at], floats[0, at] = entry, scores[entry]
            floor = floats[0, size - 1] if size == len(pool) else floor
    return size


@inline_kernel
def _span(scores: np.ndarray, size: int) -> float:
    """Of the first `size` descending scores, less outliers. It grows from their second quarter, by the nearer score."""
    high, low = max(size - 1, 0) // 4, size // 2
    while high > 0 or low < size - 1:
        above = scores[high - 1] - scores[high] if high > 0 else np.inf
        below = scores[low] - scores[low + 1] if low < size - 1 else np.inf
        if min(above, below) > _OUTLYING * (scores[high] - scores[low]) > 0:
            break
        high, low = (high - 1, low) if above < below else (high, low + 1)
    return scores[high] - scores[low]


@inline_kernel
def _is_open(groups: np.ndarray, room: np.ndarray, column: int) -> bool:
    is_open = True
    for slot in range(groups.shape[1]):
        is_open &= room[groups[column, slot]] > 0
    return is_open


@inline_kernel
def _cosine(directions: np.ndarray, one: int, other: int) -> np.float32:
    total = np.float32(0)
    for place in range(directions.shape[1]):
        total += directions[one, place] * directions[other, place]
    return total
