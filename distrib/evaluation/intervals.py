"""Means over users and their 95% intervals, from sums that add up across blocks and ranks."""

import math

import numpy as np


def moments(values: np.ndarray) -> np.ndarray:
    """The count, sum and sum of squares of the values that are not NaN."""
    present = values[~np.isnan(values)]
    return np.array([len(present), present.sum(), present @ present])


def student(count: float) -> float:
    """The standard errors that a 95% interval reaches on each side of a mean of that many values."""
    # Importing it is slow, and only scoring gets here.
    from scipy.special import stdtrit

    return float(stdtrit(count - 1, 0.975))


def mean_and_interval(sums: np.ndarray, top: float = math.inf) -> tuple[float, list[float] | None]:
    """Student's interval for values from 0 to `top`, cut at those ends. There is none for a single value."""
    count, total, squares = sums
    mean = float(total / count)
    if count < 2:
        return mean, None
    reach = student(count) * math.sqrt(max(squares - total * mean, 0) / (count - 1) / count)
    return mean, [max(mean - reach, 0.0), min(mean + reach, top)]
