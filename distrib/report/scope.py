"""Which splits and users a report scores."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from distrib.data.dataset import Dataset
from distrib.data.history import History
from distrib.errors import UserError
from distrib.evaluation.baselines import Baselines
from distrib.evaluation.truth import Truth
from distrib.evaluation.value import item_values
from distrib.report.candidates import Candidate
from distrib.report.examples import example_users

# Of validation, where the verdict does not rest on it, and of each setting of the dial.
_MOST_SIDE_USERS = 5_000
_MOST_STRETCHES, _FEWEST_USERS_A_STRETCH = 4, 25


class Stretch(NamedTuple):
    """The users whose first row in the main split is from `start` to `end`."""

    start: int
    end: int
    places: np.ndarray  # among the split's scored users


class Against(NamedTuple):
    """The candidate that the verdict is against."""

    name: str
    serves: np.ndarray | None  # by user code; None for a run or a baseline, which serves everyone


class Scope:
    def __init__(
        self,
        dataset: Dataset,
        split: str,
        k: int,
        max_users: int,
        candidates: Sequence[Candidate] = (),
        against: Against | None = None,
        value: str | None = None,
    ) -> None:
        held_out = dataset.splits[1:]
        if split not in (*held_out, "test"):
            raise UserError(f"split={split} is not one of {', '.join(dict.fromkeys([*held_out, 'test']))}")
        runs = [run for each in candidates for run in each.runs]
        self.stale = [run for run in runs if split != "valid" and any(map(run.is_stale, held_out))]
        if self.stale and any(each.file for each in candidates):
            raise UserError(
                f"{self.stale[0].path} was scored a whole period stale, as format 1's runs were, and cannot be ranked "
                "against lists for the test; train it again, or use split=valid"
            )
        split = "valid" if self.stale else split
        self.dataset, self.history, self.k = dataset, History(dataset, ["train"]), k
        self.against, self.value, values = against and against.name, value, item_values(dataset, value)
        truths = {name: Truth(dataset, name, values) for name in (["valid"] if split == "valid" else held_out)}
        self.unserved: dict[str, Truth] = {}
        if against and against.serves is not None:
            self.unserved = {name: truth.among(~against.serves) for name, truth in truths.items()}
            truths = {name: truth.among(against.serves) for name, truth in truths.items()}
        self.truths = {name: truth for name, truth in truths.items() if len(truth.users())}
        # The verdict rests on these; what needs a single split takes the first.
        self.deciding = [name for name in self.truths if split in (name, name.partition("_")[0])]
        if not self.deciding:
            users = f"user whom {self.against} serves" if self.unserved else "user"
            raise UserError(f"no {users} has a liked, unseen item in split={split}, so there is nothing to compare on")
        self.main = self.deciding[0]
        self.learnt = History(dataset, self.truths[self.main].learnt)
        few = min(max_users, _MOST_SIDE_USERS)
        self.limits = {name: few if name == "valid" != self.main else max_users for name in self.truths}
        self.users = {name: truth.users(self.limits[name]) for name, truth in self.truths.items()}
        # People choose a dial from its plot, so that uses no test row if it can.
        self.dial_split = "valid" if "valid" in self.truths else self.main
        self.dial_users = self.truths[self.dial_split].users(few)
        self.baselines: Baselines | None = None
        self.example_users = example_users(self.users[self.main], self.learnt)

    @cached_property
    def stretches(self) -> list[Stretch] | None:
        """The main split's periods, each with about as many users. None where the split is not by time."""
        if not self.dataset.has_periods:
            return None
        firsts = np.full(self.dataset.num_users, np.iinfo(np.int64).max)
        for rows in self.dataset.rows([self.main], ["user", "time"]):
            np.minimum.at(firsts, rows["user"], rows["time"])
        firsts = firsts[self.users[self.main]]
        count = np.clip(len(firsts) // _FEWEST_USERS_A_STRETCH, 1, _MOST_STRETCHES)
        starts = np.unique(np.sort(firsts)[np.arange(count) * len(firsts) // count])
        numbers = starts.searchsorted(firsts, "right") - 1
        groups = (np.flatnonzero(numbers == number) for number in range(len(starts)))
        return [Stretch(int(firsts[places].min()), int(firsts[places].max()), places) for places in groups]
