"""A few users' histories beside their lists, in the items' names where a catalogue has them."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from distrib.data.dataset import Dataset
from distrib.data.history import History
from distrib.evaluation.truth import Truth
from distrib.kernels import randomness

_USERS, _ITEMS = 3, 5
_LONGEST_NAME = 60


class Entry(NamedTuple):
    name: str
    place: int | None = None  # in a list, from 1
    is_hit: bool = False


class Example(NamedTuple):
    user: str
    columns: dict[str, list[Entry]]


def example_users(users: np.ndarray, learnt: History) -> np.ndarray:
    """Returning users, fixed by hash and never by how well they were served."""
    return randomness.sample(users[users < learnt.num_users], _USERS)


def item_names(dataset: Dataset, items: np.ndarray) -> list[str]:
    ids = dataset.ids("item").take(items).to_pylist()
    names = ids if dataset.catalog is None else dataset.catalog.names(items)
    return [_shortened(str(name or id)) for name, id in zip(names, ids, strict=True)]


def examples_of(truth: Truth, users: np.ndarray, lists: Mapping[str, Sequence[Sequence[int]]]) -> list[Example]:
    """Each list shows its first items, and its hits further down."""
    dataset, users = truth.dataset, users[:_USERS]
    past, pairs = History(dataset, truth.learnt).of_users(users).latest(_ITEMS), truth.pairs(users)
    examples = []
    for row, user in enumerate(dataset.ids("user").take(users).to_pylist()):
        latest = past.items[past.owners == row][::-1]
        columns = {"Had lately": list(map(Entry, item_names(dataset, latest)))}
        for name, rows in lists.items():
            items = np.asarray(rows[row], np.int64)
            hits = np.isin(items, pairs.items[pairs.liked & (pairs.rows == row)])
            shown = np.flatnonzero((items >= 0) & (hits | (np.arange(len(items)) < _ITEMS)))[: _ITEMS + 2]
            names = item_names(dataset, items[shown])
            columns[f"List of {name}"] = list(map(Entry, names, shown + 1, hits[shown]))
        examples.append(Example(_shortened(str(user)), columns))
    return examples


def _shortened(name: str) -> str:
    return name if len(name) <= _LONGEST_NAME else f"{name[: _LONGEST_NAME - 1]}…"
