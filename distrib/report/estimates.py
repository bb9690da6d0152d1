"""Means over users that remember each user's part, so that two of them can be compared in pairs."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from scipy.special import stdtr, stdtrit

from distrib.evaluation.metrics import UNBOUNDED
from distrib.evaluation.periods import spread_of

ALPHA = 0.05


class Mean(NamedTuple):
    value: float
    reach: float | None  # half the width of its interval; there is none for a single user
    bounds: tuple[float, float] = (-math.inf, math.inf)  # the metric's range

    @property
    def ends(self) -> tuple[float, float]:
        reach = self.reach or 0
        return max(self.value - reach, self.bounds[0]), min(self.value + reach, self.bounds[1])


class Comparison(NamedTuple):
    """The p-value and the interval are both corrected for the number of comparisons (Bonferroni)."""

    difference: Mean
    p: float

    @property
    def is_clear(self) -> bool:
        return self.p < ALPHA


@dataclass(frozen=True)
class Estimate:
    users: np.ndarray  # ascending
    parts: np.ndarray  # they add up to the mean
    errors: np.ndarray  # each user's first-order effect on the mean; they add up to 0
    spread: float | None = None  # the mean's standard deviation over seeds
    seed_variance: float = 0.0  # what the luck of the seeds adds to the mean's variance

    @classmethod
    def of(cls, users: np.ndarray, values: np.ndarray, weights: np.ndarray | None = None) -> "Estimate":
        """Σ values / Σ weights. Without weights its interval is Student's, and its test the paired t-test."""
        weights = np.ones(len(users)) if weights is None else weights
        parts = values / weights.sum()
        return cls(users, parts, parts - parts.sum() * weights / weights.sum())

    @classmethod
    def average(cls, estimates: Sequence["Estimate"]) -> "Estimate":
        """The mean of several splits' means. A user who is in more than one is still one observation."""
        users, places = np.unique(np.concatenate([each.users for each in estimates]), return_inverse=True)
        parts = np.bincount(places, np.concatenate([each.parts for each in estimates]))
        errors = np.bincount(places, np.concatenate([each.errors for each in estimates]))
        # The same seeds stand behind every split, so their luck does not average out.
        spreads = [each.spread for each in estimates if each.spread is not None]
        luck = float(np.mean([each.seed_variance for each in estimates]))
        spread = float(np.mean(spreads)) if spreads else None
        return cls(users, parts / len(estimates), errors / len(estimates), spread, luck)

    @classmethod
    def over_seeds(cls, seeds: Sequence["Estimate"]) -> "Estimate":
        return cls.average(seeds).with_seeds(spread_of([each.value for each in seeds]), len(seeds))

    def with_seeds(self, spread: float | None, count: int) -> "Estimate":
        return replace(self, spread=spread, seed_variance=(spread or 0) ** 2 / count)

    @property
    def values(self) -> np.ndarray:
        """One for each user, with the same mean."""
        return self.parts * len(self.parts)

    @property
    def value(self) -> float:
        return float(self.parts.sum())

    def mean(self, alpha: float = ALPHA, bounds: tuple[float, float] = (0, 1)) -> Mean:
        if len(self.users) < 2:
            return Mean(self.value, None, bounds)
        return Mean(self.value, float(stdtrit(len(self.users) - 1, 1 - alpha / 2)) * self._standard_error, bounds)

    def against(self, other: "Estimate", comparisons: int) -> Comparison:
        assert np.array_equal(self.users, other.users)
        luck = self.seed_variance + other.seed_variance
        gap = Estimate(self.users, self.parts - other.parts, self.errors - other.errors, seed_variance=luck)
        # When few users differ the t-test flatters them: no exact test of d differences can go below 2^(1 − d).
        p = 2.0 ** (1 - int(np.count_nonzero(gap.parts)))
        if len(self.users) > 1 and gap._standard_error:
            p = max(p, 2 * float(stdtr(len(self.users) - 1, -abs(gap.value) / gap._standard_error)))
        return Comparison(gap.mean(ALPHA / comparisons, (-1, 1)), min(1.0, p * comparisons))

    @property
    def _standard_error(self) -> float:
        count = len(self.users)
        return math.sqrt(np.square(self.errors).sum() * count / (count - 1) + self.seed_variance)


def mean_in(scores: Mapping[str, Any], key: str) -> Mean | None:
    """From a split's object in metrics.json."""
    if scores.get(key) is None:
        return None
    value, interval = scores[key], scores.get("intervals", {}).get(key)
    reach = interval and max(interval[1] - value, value - interval[0])
    return Mean(value, reach, (0, math.inf if key.startswith(UNBOUNDED) else 1))


class Standings:
    """Candidates from best to worst, each tested against the best.

    The best is picked after seeing the figures, so every pair counts as a comparison, in each of `contests` contests.
    """

    def __init__(self, estimates: dict[str, Estimate], contests: int = 1) -> None:
        self.estimates = estimates
        self.order = sorted(estimates, key=lambda name: -round(estimates[name].value, 12))
        self.leader, *others = self.order
        self.comparisons = max(1, math.comb(len(estimates), 2) * contests)
        self.gaps = {name: estimates[name].against(estimates[self.leader], self.comparisons) for name in others}

    def among(self, names: Sequence[str]) -> "Standings":
        return Standings({name: self.estimates[name] for name in names})

    @property
    def contenders(self) -> list[str]:
        """The leader, and those that the data cannot tell from it."""
        return [self.leader, *(name for name, gap in self.gaps.items() if not gap.is_clear)]
