"""Another system's lists, scored by the rules that a run is scored by.

An unknown item, a repeat and a rank that the file skips each hold their place as a miss, so nothing moves up past
them. An item that the split masks is taken out and the rest move up, because a run's lists get the same help.
"""

from collections.abc import Sequence

import numpy as np
import torch

from distrib.data.dataset import Dataset
from distrib.data.history import History
from distrib.errors import UserError
from distrib.evaluation.baselines import Baselines
from distrib.evaluation.external_file import Entries, name_of, read_entries
from distrib.evaluation.results import Results, compare, merged
from distrib.evaluation.truth import Truth
from distrib.kernels.cpu.external_lists import fill_lists
from distrib.parallel.world import World
from distrib.ranking.ranker import Lists, blocks


class ExternalLists:
    """They are taken to have learnt all that a run has before that split. One rank looks them up alone."""

    def __init__(self, entries: Entries, truth: Truth) -> None:
        self.entries, self.world = entries, World(torch.device("cpu"))
        self.history = History(truth.dataset, truth.learnt)
        self._longest = int(np.diff(entries.offsets).max()) + int(entries.places.max(initial=0))

    def top(self, users: np.ndarray, k: int, masked: Sequence[str]) -> Lists:
        items, _ = self._lists(users, k, masked)
        return Lists(items, np.zeros(items.shape), users >= self.history.num_users)

    def shortfalls(self, truth: Truth, users: np.ndarray, k: int) -> dict[str, int]:
        """What is amiss in the first k places of these users' lists."""
        counts = dict.fromkeys(("missing_users", "short_lists", "seen_items", "cold_items"), 0)
        for block in blocks(len(users), k):
            items, seen = self._lists(users[block], k, truth.masked)
            missing = self.entries.offsets[users[block]] == self.entries.offsets[users[block] + 1]
            counts["missing_users"] += int(missing.sum())
            counts["short_lists"] += int((~missing & ((items >= 0).sum(1) < k)).sum())
            counts["seen_items"] += seen
            counts["cold_items"] += int((items >= self.history.num_items).sum())
        return counts

    def _lists(self, users: np.ndarray, k: int, masked: Sequence[str]) -> tuple[np.ndarray, int]:
        dataset, entries = self.history.dataset, self.entries
        seen = [np.empty(0, np.int64)]
        for index in (dataset.indexes[split] for split in masked):
            rows, pairs = index.pairs_of(users)
            keys = (rows << 32) | index.items[pairs]
            seen.append(keys if index.seen is None else keys[index.seen[pairs]])
        lists = np.full((len(users), max(1, min(k, self._longest))), -1, np.int64)
        ordered = np.sort(np.concatenate(seen))
        skipped = fill_lists(entries.offsets, entries.items, entries.places, users, ordered, dataset.num_items, lists)
        return lists, int(skipped)


def served_users(location: str | Sequence[str], dataset: Dataset) -> np.ndarray:
    """By user code, whether the file has a list."""
    offsets = read_entries(location, dataset).offsets
    if not offsets[-1]:
        raise UserError(f"{name_of(location)} has no list for any user of the log; are its user ids the log's?")
    return np.diff(offsets) > 0


def score_lists(location: str, dataset: Dataset, ks: Sequence[int]) -> Results:
    results: Results = {}
    entries = read_entries(location, dataset)
    for truth in (Truth(dataset, split) for split in dataset.splits[1:]):
        lists = ExternalLists(entries, truth)
        rivals = Baselines.before(dataset, truth.split, lists.world).rankers(lists.history, lists.world)
        results = merged(results, compare("recommendations", lists, rivals, truth, ks, None))
        results[truth.split] |= lists.shortfalls(truth, truth.users(), max(ks))
    return results | {"recommendations": entries.counts}


def describe_file(counts: dict[str, int]) -> str:
    faults = {
        "unknown_users": "unknown users (ignored)",
        "unknown_items": "unknown items (misses)",
        "repeated_items": "repeated items (misses)",
    }
    return f"The file has {counts['rows']:,} rows; {_tally(counts, faults) or 'no unknown id and no repeat'}."


def describe_split(split: str, counts: dict[str, int], k: int, has_hits: bool) -> str:
    """Empty where nothing is amiss."""
    faults = {
        "missing_users": "missing users (scored 0)",
        "short_lists": f"lists with under {k} usable items",
        "seen_items": "seen items (taken out)",
        "cold_items": "items with no training row",
    }
    sentences = [f"On {split}, {tally}."] if (tally := _tally(counts, faults)) else []
    if counts["cold_items"]:
        sentences.append("If the system learned those items from held-out rows, its scores are too high.")
    if not has_hits:
        sentences.append(f"No list has a hit on {split}; were that split's items excluded from the lists?")
    return " ".join(sentences)


def _tally(counts: dict[str, int], faults: dict[str, str]) -> str:
    return "; ".join(f"{words}: {counts[key]:,}" for key, words in faults.items() if counts[key])
