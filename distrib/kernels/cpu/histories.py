"""Cuts the histories of some splits from a dataset's rows by user."""

import numpy as np

from distrib.kernels.cpu.cache_hints import will_read
from distrib.kernels.cpu.jit import kernel


@kernel
def standing_likes(
    items: np.ndarray,
    tags: np.ndarray,
    weights: np.ndarray,
    starts: np.ndarray,
    stops: np.ndarray,
    counts_by_tag: np.ndarray,
    pairs_recur: bool,
    to_learn: bool,
    by_item: np.ndarray,
    offsets: np.ndarray,
    places: np.ndarray,
    weight_places: np.ndarray,
) -> None:
    """Of each user's rows [start, stop), finds the likes whose tags count. A like's tag is odd.

    Where pairs recur, a pair's latest like or dislike stands, with its largest weight. Otherwise all likes since its
    last return do; that has a negative weight. `by_item` is scratch [items, 2] for both. `weights` and `weight_places`
    are empty in a log without weights.
    """
    count = offsets[0] = 0
    has_weights = len(weights) > 0
    for user in range(len(starts)):
        start, is_taken_back = starts[user], False
        if user + 2 < len(starts):
            will_read(items.ctypes.data, starts[user + 2] * items.itemsize, 32 * items.itemsize)
            will_read(tags.ctypes.data, starts[user + 2], 32)
        has_return = False
        for row in range(start, stops[user] if has_weights else 0):
            has_return |= weights[row] < 0 and counts_by_tag[tags[row]]
        for row in range(start, stops[user] if pairs_recur or has_return else 0):
            if counts_by_tag[tags[row]]:
                by_item[items[row], 0], by_item[items[row], 1] = row - start if pairs_recur else -1, -1
        for row in range(start, stops[user] if has_return and not pairs_recur else 0):
            if counts_by_tag[tags[row]] and weights[row] < 0:
                by_item[items[row], 0] = row - start
        for row in range(start, stops[user]):
            if counts_by_tag[tags[row]] and tags[row] & 1:
                item, places[count] = items[row], row
                is_taken_back = (pairs_recur or has_return) and by_item[item, 0] > row - start
                if has_weights:
                    weight_places[count] = row
                if has_weights and pairs_recur:
                    if by_item[item, 1] < 0 or weights[row] > weights[start + by_item[item, 1]]:
                        by_item[item, 1] = row - start
                    weight_places[count] = row if is_taken_back else start + by_item[item, 1]
                count += not is_taken_back
        # One who took back every like keeps the last. What was sent back must not be offered for that reason.
        keeps_last = is_taken_back and count == offsets[user] and (to_learn or not has_return)
        offsets[user + 1] = count = count + keeps_last
