"""Means over users and their 95% intervals, from sums that add up across blocks and ranks."""

import numpy as np
from scipy.special import stdtrit


def moments(values: np.ndarray) -> np.ndarray:
    """The count, sum and sum of squares of the values that are not NaN."""
    present = values[~np.isnan(values)]
    return np.array([len(present), present.sum(), np.square(present).sum()])


def mean_and_interval(sums: np.ndarray) -> tuple[float, list[float] | None]:
    """Student's interval; there is none for a single value."""
    count, total, squares = sums
    mean = float(total / count)
    if count < 2:
        return mean, None
    reach = float(stdtrit(count - 1, 0.975) * np.sqrt(max(squares - total * mean, 0) / (count - 1) / count))
    return mean, [mean - reach, mean + reach]
