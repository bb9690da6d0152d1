"""Product pages: what could replace an item, and what is bought with it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa

from distrib import console
from distrib.data.history import History
from distrib.errors import UserError
from distrib.models.scoring import PairTerms
from distrib.options import option
from distrib.ranking.ranker import Ranker, blocks
from distrib.serving.pairs import Pairs, pairs_table
from distrib.serving.served import Served

# An item has stopped selling if it has no row among this share of the log's latest.
_RECENT_SHARE, _TIMES_SAMPLED = 0.25, 100_000


@dataclass(kw_only=True)
class RelatedChoice:
    kind: str = option("What could replace the item, or what is bought with it.", choices=("similar", "together"))
    k: int = option("Related items for each item.", 20, minimum=1)
    items_where: str | None = option("An SQL condition on the catalogue that an offered item must meet.", None)


def related_tables(
    served: Served, choice: RelatedChoice, items: Sequence[str] | None, exclude_items: Sequence[str] | None
) -> Iterator[pa.Table]:
    """Block by block, the pages of this rank's share of `items`."""
    is_rankable, wanted = served.scorer.is_rankable[:-1], served.allowed(items, None, None)
    allowed, offered = served.allowed(None, exclude_items, choice.items_where), _still_selling(served.whole_log)
    offered &= is_rankable if allowed is None else is_rankable & allowed
    if not offered.any():
        raise UserError("every item that the filters leave has stopped selling")
    ranker = served.ranker(None, 0.0, offered, whole=True)
    pages = np.flatnonzero(is_rankable if wanted is None else is_rankable & wanted)
    pairs_of: Callable[[np.ndarray, int], Pairs]
    if choice.kind == "similar":
        pairs_of = partial(_similar, served.ranker(None, 0.0, wanted, whole=True), ranker)
    else:
        # SciPy's sparse matrices are slow to load.
        from distrib.serving.together import Together

        pairs_of = Together(ranker).pairs
    k = min(choice.k, len(ranker.items))
    sized = ((block.stop - block.start, pages[block]) for block in blocks(len(pages), max(4 * k, 200)))
    for some in console.counted("Relating", len(pages), "item", sized):
        yield pairs_table(pairs_of(some, k), served.item_ids, "related_id", served.item_ids)


def _similar(pages: Ranker, offers: Ranker, items: np.ndarray, k: int) -> Pairs:
    items, own = offers.world.share(items), pages.directions
    itself = PairTerms.masking(np.arange(len(items) + 1), items)
    found, cosines = offers.nearest(own.vectors[own.column_of_item[items]], k, itself)
    rows, places = np.nonzero(found >= 0)
    return items[rows], found[rows, places], cosines[rows, places]


def _still_selling(history: History) -> np.ndarray:
    """By item code. An item that has not sold lately counts only if the catalogue has listed it lately."""
    dataset, catalog = history.dataset, history.catalog
    if not dataset.has_times:
        return np.ones(dataset.num_items, bool)
    timed = [(index.times, index.item_offsets) for index in history.indexes if index.times is not None]
    sample = np.concatenate([times[:: history.num_rows // _TIMES_SAMPLED + 1] for times, _ in timed])
    since, selling = np.quantile(sample, 1 - _RECENT_SHARE, method="lower"), np.zeros(dataset.num_items, bool)
    for times, offsets in timed:
        sold = np.flatnonzero(np.diff(offsets))
        selling[sold] |= times[offsets[sold + 1] - 1] >= since
    return selling if catalog is None or catalog.listed is None else selling | (catalog.listed >= since)
