"""Moves rows as records of 32-bit words, so that a scattered row costs one cache miss and not one for each column."""

import numpy as np

from distrib.kernels.cpu.cache_hints import ROWS_AHEAD, prefetch, will_read
from distrib.kernels.cpu.jit import kernel

# A log's row begins with these words. The weight is there only in a log that has them.
ITEM, TAG, WEIGHT = range(3)
# A tag is the row's split times `SPLIT`, plus either of these or neither.
LIKE, DISLIKE, SPLIT = 1, 2, 4


def words_of(records: np.ndarray) -> np.ndarray:
    return records.view(np.int32).reshape(len(records), records.itemsize // 4)


@kernel
def deal(keys: np.ndarray, words: np.ndarray, cursors: np.ndarray, dealt: np.ndarray) -> None:
    """Puts each record at its key's cursor, and moves that on."""
    for row in range(len(keys)):
        if row + 2 * ROWS_AHEAD < len(keys):
            prefetch(cursors.ctypes.data, keys[row + 2 * ROWS_AHEAD] * cursors.itemsize)  # type: ignore[call-arg]
            prefetch(dealt.ctypes.data, cursors[keys[row + ROWS_AHEAD]] * dealt.strides[0])  # type: ignore[call-arg]
        place = cursors[keys[row]]
        cursors[keys[row]] = place + 1
        for word in range(words.shape[1]):
            dealt[place, word] = words[row, word]


@kernel
def standing_likes(
    words: np.ndarray,
    starts: np.ndarray,
    stops: np.ndarray,
    counts_by_tag: np.ndarray,
    pairs_recur: bool,
    has_weights: bool,
    by_item: np.ndarray,
    offsets: np.ndarray,
    kept: np.ndarray,
) -> None:
    """Of each user's rows [start, stop), copies the likes whose tags count. `by_item` is scratch [items, 2].

    If pairs recur, a pair's latest like or dislike stands, with its largest weight. Weights order as their bits do.
    """
    count = offsets[0] = 0
    for user in range(len(starts)):
        if user + 2 < len(starts):
            will_read(words.ctypes.data, starts[user + 2] * words.strides[0], 32 * words.strides[0])
        for row in range(starts[user], stops[user] if pairs_recur else 0):
            if counts_by_tag[words[row, TAG]]:
                by_item[words[row, ITEM], 0], by_item[words[row, ITEM], 1] = row - starts[user], 0
        is_taken_back = False
        for row in range(starts[user], stops[user]):
            item, tag = words[row, ITEM], words[row, TAG]
            if counts_by_tag[tag] and tag & LIKE:
                for word in range(words.shape[1]):
                    kept[count, word] = words[row, word]
                is_taken_back = pairs_recur and by_item[item, 0] != row - starts[user]
                if pairs_recur and has_weights:
                    by_item[item, 1] = max(by_item[item, 1], words[row, WEIGHT])
                    kept[count, WEIGHT] = words[row, WEIGHT] if is_taken_back else by_item[item, 1]
                count += not is_taken_back
        # A warm user needs a history, so one who took back every like keeps the last.
        offsets[user + 1] = count = count + (is_taken_back and count == offsets[user])
