"""How work over a whole log is divided among ranks, by layers that know nothing of ranks."""

import numpy as np


class Sharing:
    """A process that works alone. `parallel.node.Node` is the same for the ranks of one machine."""

    rank, size = 0, 1

    def span(self, costs: np.ndarray) -> slice:
        """This rank's range of some things, so that each rank's costs add up to about the same."""
        if self.size == 1 or not len(costs):
            return slice(0, len(costs))
        totals = np.cumsum(costs)
        edges = [0, *totals.searchsorted(totals[-1] * np.arange(1, self.size) / self.size).tolist(), len(costs)]
        return slice(edges[self.rank], edges[self.rank + 1])

    def joined(self, own: np.ndarray) -> np.ndarray:
        """Every rank's rows in turn. The result must not be written to. All ranks call it together."""
        return own

    def sum(self, own: np.ndarray) -> np.ndarray:
        """Over the ranks, which all call it together."""
        return own


ALONE = Sharing()
