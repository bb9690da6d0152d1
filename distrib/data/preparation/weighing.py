"""How a log's weights are learned. `scaled_weights` applies what is settled here."""

import numpy as np

from distrib.data.blocks import Block, run_starts
from distrib.data.dataset import scaled_weights
from distrib.data.preparation.spans import FEWEST_USERS, witnesses

# Events' weights are learned as given up to this ratio. Wider ones predicted even the heaviest event less well.
# Where every event is a hit, a ratio above the second predicted them less well than no weights.
_WIDEST_RATIO, _WIDEST_AMONG_HITS = 5, 1.5
# An amount says more of the pack and the purse than of liking, so amounts are raised to the power that leaves their
# logarithms this standard deviation. Multiplied by the weights of events that are the hits, they keep twice as much.
_SPREAD_OF_AMOUNTS = 0.15
_MOST_DEVIATIONS = 3


class Weights:
    """Gathered from liked rows that are sorted by user."""

    def __init__(self) -> None:
        self._largest = [np.empty(0, np.float32)]
        # By a weight's 16 highest bits, which tell it within a hundredth.
        self._sums, self._counts = np.zeros((2, 1 << 16))

    def add(self, rows: Block) -> None:
        if len(weights := rows["weight"]):
            self._largest.append(np.maximum.reduceat(weights, run_starts(rows["user"])))
            bins = weights.view(np.uint32) >> 16
            self._sums += np.bincount(bins, weights, len(self._sums))
            self._counts += np.bincount(bins, minlength=len(self._sums))

    def settled(self, has_amounts: bool, weighs_hits: bool) -> dict[str, float]:
        largest, counts = np.concatenate(self._largest), self._counts[self._counts > 0]
        values = self._sums[self._counts > 0] / counts
        settled = {"cap": float(np.finfo(np.float32).max), "scale": 1.0}
        if not len(largest):
            return settled
        if len(largest) >= FEWEST_USERS:
            cap = float(np.sort(largest)[-witnesses(len(largest))])
            settled["in_counts"] = False
            if has_amounts:
                settled |= _narrowed(np.log(values.clip(max=cap)), counts, _SPREAD_OF_AMOUNTS * (1 + weighs_hits))
                settled["cap"] = min(cap, settled["cap"])
            else:
                widest = _WIDEST_RATIO if weighs_hits else _WIDEST_AMONG_HITS
                settled |= {"cap": cap, "power": float(np.log(widest) / np.log(max(cap / values[0], widest)))}
        return settled | {"scale": 1 / float(np.average(scaled_weights(values, settled), weights=counts))}


def _narrowed(logs: np.ndarray, counts: np.ndarray, spread: float) -> dict[str, float]:
    mean = np.average(logs, weights=counts)
    power = spread / max(np.sqrt(np.average((logs - mean) ** 2, weights=counts)), spread)
    floor, cap = np.exp(mean + np.array([-1, 1]) * _MOST_DEVIATIONS * spread / power)
    return {"floor": float(floor), "cap": float(cap), "power": float(power)}
