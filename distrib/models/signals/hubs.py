"""How near an item is to everything. Such a hub gets `near` from most histories, so its share says less.

`near.hub` is the sum of the item's entries in the table, and `near.listed` the number of rows whose item lists it. Both
are logarithms, less what the item's count foretells.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from distrib.data.blocks import ranges_of
from distrib.data.history import History
from distrib.data.sharing import Sharing
from distrib.kernels.strongest import SparseRows
from distrib.models.signals.signal import ItemSignal, Term
from distrib.models.signals.tallies import Addends, TalliedSignal, Tally
from distrib.resources import on_cores

_SOURCE_POWER = 0.3
_FLOOR = 0.1  # as a share of the mean


class Hubs(TalliedSignal, ItemSignal):
    name = "near.hubs"
    terms = Term("near.hub", -0.3, -0.3, -0.7), Term("near.listed", 0.1, 0.1, 0.2)

    @classmethod
    def helps(cls, history: History) -> bool:
        """Where what is held out comes later, the weights of one period did not help in the next.

        It is asked once for a run, as an update gives any log with times a period.
        """
        return not (history.dataset.has_periods or history.dataset.is_per_user)

    def tally(
        self, history: History, tables: Mapping[str, SparseRows], earlier: Sequence[Tally], ranks: Sharing
    ) -> np.ndarray:
        table, counts = tables["near"], history.item_weights
        lengths = np.diff(table.offsets)
        own = ranks.span(lengths)

        def entries(some: slice) -> Addends:
            some = slice(own.start + some.start, own.start + some.stop)
            (ids, values), sources = table.between(some.start, some.stop), counts[some]
            return ids, [values * (sources**_SOURCE_POWER).repeat(lengths[some]), sources.repeat(lengths[some])]

        sums = self.summed(on_cores(entries, ranges_of(lengths[own])), len(counts), ranks)
        if earlier:
            # A later layer mostly lists an item where the base does.
            hub, listed = earlier[0].sums.T
            sums[: len(hub)] = np.stack([hub + sums[: len(hub), 0], np.maximum(listed, sums[: len(hub), 1])], 1)
        return sums

    def of_items(self) -> np.ndarray:
        counts = self.history.item_counts
        logs, popularity = np.log(self.tallied + _FLOOR * self.tallied.mean(0) + 1e-30), np.log(counts)
        logs, popularity = (each - np.average(each, 0, counts) for each in (logs, popularity))
        slopes = (popularity * counts) @ logs / ((popularity * counts) @ popularity + 1e-9)
        return np.vstack([logs - popularity[:, None] * slopes, [0, 0]], dtype=np.float32, casting="unsafe")
