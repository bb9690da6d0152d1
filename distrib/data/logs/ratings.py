"""The rating scale, and which ratings are liked.

Every user has one vote, shared among their rows, and the ends of the scale are those that many users reach. So no
stray value and no single user moves it.
"""

from typing import NamedTuple

import numpy as np

from distrib.data.logs.unclear import Unclear, typed_option

# The share of the votes at each end that cannot extend the scale by itself.
TAIL = 0.025
# With fewer users or rows, every rating is taken at its word.
MIN_USERS, MIN_ROWS = 10, 30
# A rating this many times the one below it is a code, such as 99 for "no answer".
CODE_RATIO = 5


class Scale(NamedTuple):
    min_rating: float | None  # None where every rating is liked
    top: float | None


class _Levels(NamedTuple):
    """The distinct ratings, ascending."""

    values: np.ndarray
    votes: np.ndarray  # of all levels together: 1
    users: np.ndarray

    def where(self, kept: np.ndarray) -> "_Levels":
        return _Levels(*(column[kept] for column in self))


def rating_scale(
    users: np.ndarray, ratings: np.ndarray, counts: np.ndarray, column: str, min_rating: float | None, everyday: bool
) -> Scale:
    """From the distinct pairs of a user and a rating, with their numbers of rows. `min_rating` is the option."""
    if not len(ratings):
        return Scale(min_rating, None)
    users = np.unique(users, return_inverse=True)[1]
    rows = np.bincount(users, counts)
    values, places = np.unique(np.asarray(ratings, np.float32), return_inverse=True)
    levels = _Levels(values, np.bincount(places, counts / rows[users]) / len(rows), np.bincount(places))
    ceiling = np.inf
    if len(rows) >= MIN_USERS:
        highest = np.full(len(rows), -np.inf)
        np.maximum.at(highest, users, values[places])
        ceiling = np.partition(highest, -2)[-2]
        # On a scale of steps, a rating that one user alone gave is none of them.
        if levels.votes[levels.users > 1].sum() > 0.8:
            levels = levels.where(levels.users > 1)
    above, below = levels.where((levels.values > 0) & (levels.values <= ceiling)), levels.where(levels.values < 0)
    top = _far_end(above) if len(above.values) else float(levels.values[-1])
    if min_rating is not None or not everyday or len(values) == 1:
        return Scale(min_rating, top)
    low = 0.0
    if len(below.values) and below.votes.sum() >= TAIL:
        low = -_far_end(_Levels(-below.values[::-1], below.votes[::-1], below.users[::-1]))
        # A scale runs about as far below zero as above, or lies below it; a lone -1 under ten stars is a code.
        low = low if top <= 0 or top / 2 <= -low <= 2 * top else 0.0
    liked = levels.values[levels.values > (low + top) / 2]
    threshold = _as_written(liked[0]) if len(liked) else None
    if threshold is not None and low == 0 and rows.sum() >= MIN_ROWS:
        _check_meaning(levels.where(levels.values <= top), column, threshold)
    return Scale(threshold, top)


def _as_written(value: np.float32) -> float:
    return float(str(value))


def _far_end(levels: _Levels) -> float:
    """The highest of these positive ratings that belongs to the scale."""
    values, votes = levels.values.astype(np.float64), levels.votes / levels.votes.sum()
    reached = votes.cumsum()
    for place in np.flatnonzero((values[1:] > CODE_RATIO * values[:-1]) & (reached[:-1] > 0.75))[:1]:
        values, votes, reached = values[: place + 1], votes[: place + 1], reached[: place + 1]
    place = int(np.searchsorted(reached, (1 - TAIL) * reached[-1]))
    step = 1.001 * max(np.diff(values[: place + 1]).max(initial=0), values[place] / 20)
    last_votes = votes[: place + 1][values[: place + 1] > values[place] - step / 1.002].sum()
    # A rare top rating follows the one below it, and is not much rarer.
    while (end := int(np.searchsorted(values, values[place] + step, "right")) - 1) > place:
        if (next_votes := reached[end] - reached[place]) < last_votes / 10:
            break
        place, last_votes = end, next_votes
    return float(values[place])


def _check_meaning(levels: _Levels, column: str, threshold: float) -> None:
    """Refuses values that are distributed as no ratings are."""
    rated, unrated = levels.where(levels.values > 0), levels.where(levels.values <= 0)
    if len(rated.values) < 2:
        return
    choices = "columns.rating=none", f"min_rating={threshold:g}"
    hint = "none likes every row, and min_rating= only those from there up"
    if len(unrated.values) and (share := unrated.votes.max()) > min(0.5, max(0.1, 2 * rated.votes[:2].max())):
        code = unrated.values[unrated.votes.argmax()]
        problem = f"{column!r} is {code:g} in about {share:.0%} of the rows, which could mean unrated or disliked"
        raise Unclear(problem, *choices, hint=hint)
    votes = rated.votes / rated.votes.sum()
    if votes[0] > 0.5 or votes[rated.values >= np.float32(threshold)].sum() < 0.25:
        problem = f"{column!r} is mostly at its low end, so it could hold counts or ratings"
        raise Unclear(problem, typed_option("columns.weight", column), *choices, hint=hint)
