"""Every choice that is made on the validation split. Nothing here reads a test row."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from distrib.data.history import History
from distrib.errors import UserError
from distrib.evaluation.scoring import ListSource
from distrib.evaluation.shift import shifted_ndcg
from distrib.evaluation.truth import Truth
from distrib.models.method import Method
from distrib.options import option
from distrib.ranking.ranker import Ranker

MOST_USERS = 10_000
FEWEST_USERS = 200
_DIAL_STEP, _DIAL_LIMIT = 0.25, 4.0


@dataclass(kw_only=True)
class SelectOptions:
    shift: str = option(
        "On a validation split that is not cut by time, judge by the mean or the worst of several popularity shifts.",
        "none",
        choices=("none", "mean", "worst"),
    )
    flattening: list[float] = option(
        "Those shifts: each weights a held-out item by its training count to the power of minus this.",
        [0.0, 0.5, 1.0],
        minimum=-2,
        maximum=2,
    )
    users: int = option("The most validation users that an epoch is judged on.", MOST_USERS, minimum=FEWEST_USERS)
    calibrate: bool = option("Fit the few weights of robust's score on held-out rows, or else keep the defaults.", True)
    dial: bool = option("Choose the popularity dial on the validation split and build it into the run.", False)
    default_dial: float | None = option(
        "The built-in dial where it is not chosen. By default the method's, which is 0 for the built-in ones.",
        None,
        minimum=-_DIAL_LIMIT,
        maximum=_DIAL_LIMIT,
    )

    def __post_init__(self) -> None:
        if not self.flattening:
            raise UserError("select.flattening= is empty")

    def dial_for(self, method: Method) -> float:
        return method.default_dial if self.default_dial is None else self.default_dial


def flattening_for(history: History, split: str, options: SelectOptions) -> list[float]:
    """The shifts to judge by. A split that is cut by time shows a real one already."""
    span = history.dataset.time_spans.get(split)
    is_later = history.dataset.is_walked or (span and span[0] >= history.end_time)
    return [0.0] if options.shift == "none" or is_later else options.flattening


class Validated(NamedTuple):
    score: float
    dial: float


class Validation:
    """NDCG@20 on a fixed sample of validation users, reweighted to the shifts that the options ask for."""

    def __init__(self, history: History, options: SelectOptions) -> None:
        self._history, self._options = history, options
        self._truth = Truth(history.dataset, "valid")
        self.warm_users = self._truth.users(options.users, below=history.num_users)
        self._flattening = flattening_for(history, "valid", options)

    @property
    def is_informative(self) -> bool:
        """With few users the choice of an epoch is noise. A research split follows its paper regardless."""
        return len(self.warm_users) >= (FEWEST_USERS if self._history.dataset.is_everyday else 1)

    def judge(self, ranker: Ranker, dial: float) -> Validated:
        """Where the dial is to be chosen, climbs from `dial` while the score rises."""
        best = Validated(self._score(ranker.dialed(dial)), dial)
        for step in (_DIAL_STEP, -_DIAL_STEP) if self._options.dial else ():
            while abs(best.dial + step) <= _DIAL_LIMIT:
                score = self._score(ranker.dialed(best.dial + step))
                if score <= best.score:
                    break
                best = Validated(score, best.dial + step)
            if best.dial != dial:
                break
        return best

    def scores(self, ranker: ListSource, users: np.ndarray, flattening: list[float]) -> np.ndarray:
        return shifted_ndcg(ranker, self._truth, users, flattening)

    def _score(self, ranker: Ranker) -> float:
        scores = self.scores(ranker, self.warm_users, self._flattening)
        return float(scores.min() if self._options.shift == "worst" else scores.mean())
