"""Lists by item, as `related` and `audience` write them."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from distrib.data.blocks import best_first, order_by

# The item, what is listed for it, and the score.
Pairs = tuple[np.ndarray, np.ndarray, np.ndarray]
NO_PAIRS: Pairs = np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0)


def best_of(parts: Sequence[Pairs], k: int) -> Pairs:
    """Each item's k best, in order. Of equals, the lowest code is first."""
    items, listed, scores = map(np.concatenate, zip(*parts, strict=True))
    order = order_by(listed)
    order = order[best_first(scores[order])]
    order = order[order_by(items[order])]
    order = order[ranks_of(items[order]) <= k]
    return items[order], listed[order], scores[order]


def ranks_of(items: np.ndarray) -> np.ndarray:
    return (np.arange(len(items)) - items.searchsorted(items) + 1).astype(np.int32)


def pairs_table(pairs: Pairs, item_ids: pa.Array, column: str, listed_ids: pa.Array) -> pa.Table:
    items, listed, scores = pairs
    ids = {"item_id": item_ids.take(items), column: listed_ids.take(listed)}
    return pa.table(ids | {"rank": ranks_of(items), "score": scores})
