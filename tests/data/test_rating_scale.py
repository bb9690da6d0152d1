"""No stray value and no single user moves the rating scale."""

import numpy as np
import pytest

from distrib.data.logs.ratings import rating_scale
from distrib.errors import UserError

# The values, their shares, and the threshold.
SCALES = {
    "stars": ([1, 2, 3, 4, 5], [5, 7, 18, 30, 40], 3),
    "half stars": (np.arange(1, 11) / 2, [1, 3, 2, 7, 5, 20, 13, 27, 9, 13], 3),
    "ten with a rare top": (range(11), [1, 1, 2, 3, 5, 10, 22, 28, 20, 6, 2], 6),
    "thumbs": ([-1, 1], [20, 80], 1),
    "clicks": ([0, 1], [96, 4], 1),
    "two-sided": ([-2, -1, 0, 1, 2], [8, 12, 35, 25, 20], 1),
}


def drawn(values, shares, seed=0, rows=6000, users=150):
    random = np.random.default_rng(seed)
    return random.integers(users, size=rows), random.choice(values, rows, p=np.divide(shares, sum(shares))).astype("f")


def scale_of(users, ratings, min_rating=None, everyday=True):
    pairs, counts = np.unique(np.stack([users, ratings]), axis=1, return_counts=True)
    return rating_scale(pairs[0].astype(int), pairs[1], counts, "rating", min_rating, everyday)


@pytest.mark.parametrize("name", SCALES)
def test_strays_leave_the_scale(name):
    values, shares, threshold = SCALES[name]
    top, random = max(values), np.random.default_rng(1)
    for seed in range(3):
        users, ratings = drawn(values, shares, seed)
        assert scale_of(users, ratings) == (threshold, top)
        strays = [([3], [stray]) for stray in (top + 1, 2 * top - 1, 1e30, -1, -99, threshold - 0.1)]
        strays += [(users[:60], np.full(60, code)) for code in (99, 999, -99)]
        odd = (np.full(9000, top + 1), random.integers(200, size=9000), random.uniform(-50, 50, 9000))
        strays += [(np.full(9000, 777), each) for each in odd]
        for more_users, more in strays:
            assert scale_of(np.append(users, more_users), np.append(ratings, more)) == (threshold, top), more[:3]


def test_a_few_percent_beyond_the_scale_leave_it():
    for code, share in [(6, 1), (9, 1), (10, 2), (99, 10)]:
        assert scale_of(*drawn([1, 2, 3, 4, 5, code], [20] * 5 + [share])) == (3, 5)


def test_a_continuous_scale_is_cut_in_the_middle():
    random = np.random.default_rng(0)
    for low, top, middle in [(0, 1, 0.5), (-10, 10, 0)]:
        scale = scale_of(random.integers(200, size=5000), random.uniform(low, top, 5000))
        assert scale == pytest.approx((middle, top), abs=0.02 * top)


@pytest.mark.parametrize(
    "values, shares, expected",
    [
        (range(1, 41), 1 / np.arange(1, 41) ** 1.5, "counts or ratings"),
        ([1, 2, 3], [60, 28, 12], "counts or ratings"),
        ([0, 5, 6, 7, 8, 9, 10], [60, 4, 4, 7, 10, 7, 8], "unrated or disliked"),
        ([-1, *range(1, 11)], [19, 1, 1, 1, 2, 4, 8, 18, 21, 15, 10], "unrated or disliked"),
    ],
)
def test_counts_and_codes_for_unrated_are_asked_about(values, shares, expected):
    rows = drawn(values, shares)
    with pytest.raises(UserError, match=f"{expected}.*columns.rating=none.*min_rating="):
        scale_of(*rows)
    assert scale_of(*rows, min_rating=2).min_rating == 2 and scale_of(*rows, everyday=False).min_rating is None
