"""What a held-out split says that each user went on to like, and what a model may know when it is scored there."""

import copy
from functools import cached_property
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from distrib.data.dataset import Dataset
from distrib.data.history import History
from distrib.data.sharing import ALONE, Sharing
from distrib.kernels import randomness
from distrib.parallel.world import World

_USERS_AT_ONCE = 100_000

_surveys: WeakKeyDictionary[Dataset, dict[str, "_Survey"]] = WeakKeyDictionary()


class Pairs(NamedTuple):
    """Held-out pairs of some users, sorted by (row, item)."""

    rows: np.ndarray  # the user's place among those asked for
    items: np.ndarray
    liked: np.ndarray  # to list it is a hit
    repeated: np.ndarray  # the user had the item before the split
    ratings: np.ndarray | None

    def where(self, kept: np.ndarray) -> "Pairs":
        return Pairs(*(None if column is None else column[kept] for column in self))  # type: ignore[arg-type]


def learnt_before(dataset: Dataset, split: str) -> tuple[str, ...]:
    """The splits that every model and baseline learns from before it is scored on `split`."""
    return tuple(dataset.known_before(split)) if dataset.is_walked else ("train",)


class Truth:
    def __init__(self, dataset: Dataset, split: str, values: np.ndarray | None = None) -> None:
        self.dataset, self.split = dataset, split
        self.values = values  # what a hit on each item is worth
        self.learnt = learnt_before(dataset, split)
        self.masked = () if dataset.repeats else tuple(dataset.known_before(split))
        self._index = dataset.indexes[split]

    def pairs(self, users: np.ndarray) -> Pairs:
        """Without those that the user already had, unless the dataset keeps repeats."""
        index = self._index
        rows, places = index.pairs_of(users)
        if not self.dataset.repeats:
            kept = ~self._survey.repeated[places]
            rows, places = rows[kept], places[kept]
        ratings = None if index.ratings is None else index.ratings[places]
        return Pairs(
            rows, index.items[places].astype(np.int64), index.hits[places], self._survey.repeated[places], ratings
        )

    def users(self, limit: int | None = None, below: int | None = None) -> np.ndarray:
        """Those with something to find and a code under `below`; past `limit`, a sample fixed by hash."""
        users = self._survey.users
        users = users if below is None else users[: users.searchsorted(below)]
        return users if limit is None else randomness.sample(users, limit)

    def among(self, is_kept: np.ndarray) -> "Truth":
        """Of some users alone, who are marked by their codes."""
        part, users = copy.copy(self), self.users()
        part._survey = self._survey._replace(users=users[is_kept[users]])
        return part

    @property
    def dropped_repeats(self) -> int:
        return 0 if self.dataset.repeats else int(np.count_nonzero(self._survey.repeated & self._index.hits))

    def survey(self, world: World) -> None:
        """Divides the pass over the split that a rank would otherwise make alone. All ranks call it together."""
        known = _surveys.setdefault(self.dataset, {})
        if not all(world.gather(self.split in known)):
            known[self.split] = self._surveyed(world.node)

    @cached_property
    def _survey(self) -> "_Survey":
        known = _surveys.setdefault(self.dataset, {})
        return known.get(self.split) or known.setdefault(self.split, self._surveyed(ALONE))

    def _surveyed(self, sharing: Sharing) -> "_Survey":
        index, before = self._index, History(self.dataset, self.dataset.known_before(self.split))
        own = sharing.span(lengths := np.diff(index.user_offsets))
        present, found, repeated = own.start + np.flatnonzero(lengths[own]), [], []
        for users in np.array_split(present, len(present) // _USERS_AT_ONCE + 1):
            rows, places = index.pairs_of(users)
            items = index.items[places].astype(np.int64)
            repeated.append(before.seen_own(users[rows], items[:, None], flagged=True)[:, 0])
            wanted = index.hits[places] & (self.dataset.repeats | ~repeated[-1])
            found.append(users[np.bincount(rows[wanted], minlength=len(users)) > 0])
        return _Survey(*(sharing.joined(np.concatenate(parts)) for parts in (found, repeated)))


class _Survey(NamedTuple):
    users: np.ndarray  # those with something to find
    repeated: np.ndarray  # for each pair of the split
