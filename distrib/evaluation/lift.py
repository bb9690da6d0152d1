"""How far a model is above the best baseline, as a fraction of that baseline's NDCG, on the same users."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from distrib.evaluation.intervals import student

# With fewer, the users' spread says too little for an interval.
_FEWEST_USERS = 10

# By baseline b, for the model m: the number of users, Σm, Σb, Σm², Σb² and Σmb. They add up across periods.
PairedSums = dict[str, list[float]]


def paired_sums(model: np.ndarray, baselines: Mapping[str, np.ndarray]) -> PairedSums:
    """From each user's NDCG."""
    return {
        name: [
            float(total)
            for total in (len(model), model.sum(), other.sum(), model @ model, other @ other, model @ other)
        ]
        for name, other in baselines.items()
    }


def pooled(periods: Sequence[PairedSums]) -> PairedSums:
    shared = [name for name in periods[-1] if all(name in period for period in periods)]
    return {name: np.sum([period[name] for period in periods], axis=0).tolist() for name in shared}


def lift_of(sums: PairedSums) -> dict[str, Any]:
    """`baseline`, `value` (0.05 is 5% above it) and `interval`. A baseline without a hit leaves both None."""
    best = max(sums, key=lambda name: sums[name][2])
    _, model, baseline, *_ = sums[best]
    return {"baseline": best, "value": model / baseline - 1 if baseline else None, "interval": _fieller(*sums[best])}


def _fieller(count: float, m: float, b: float, mm: float, bb: float, mb: float) -> list[float] | None:
    """The lifts x for which a paired t-test at 95% cannot tell m from (1 + x) · b. None where they have no bound."""
    if count < _FEWEST_USERS:
        return None
    scale = student(count) ** 2 / (count - 1)
    square, cross, constant = (
        left * right - scale * (count * products - left * right)
        for left, right, products in ((b, b, bb), (m, b, mb), (m, m, mm))
    )
    if square <= 0:
        return None
    reach = math.sqrt(max(cross**2 - square * constant, 0))
    return [max((cross - reach) / square - 1, -1.0), (cross + reach) / square - 1]
