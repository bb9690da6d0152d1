"""The columns of `explain=true`."""

import numpy as np
import pyarrow as pa

from distrib.data.blocks import ranges_of
from distrib.data.user_histories import UserHistories
from distrib.evaluation.baselines import POPULAR
from distrib.ranking.ranker import Lists, Ranker


def explanations(
    ranker: Ranker, item_ids: pa.Array, users: np.ndarray, extra: UserHistories | None, lists: Lists
) -> dict[str, pa.Array]:
    """An entry for each listed item of `users`, who are this rank's own. A method that cannot say gives nulls."""
    scorer, (reasons, because) = ranker.scorer, np.full((2, *lists.items.shape), -1)
    names = [*scorer.blend.signal_of_term, POPULAR] if scorer.blend is not None else []
    if names:
        personal, extra = ranker.personal(users, extra)
        reasons[~personal], rows = len(names) - 1, np.flatnonzero(personal)
        lengths = scorer.history.user_counts.take(users[rows], mode="clip") + (
            0 if extra is None else extra.lengths[rows]
        )
        for some in (rows[part] for part in ranges_of(lengths * lists.items.shape[1] // 4 + 20)):
            own = None if extra is None else extra.take(some)
            reasons[some], because[some] = scorer.explain(users[some], own, lists.items[some])
    reasons, because = (
        pa.array(each, mask=each < 0) for each in (reasons[lists.items >= 0], because[lists.items >= 0])
    )
    return {"reason": pa.array(names, pa.string()).take(reasons), "because_of": item_ids.take(because)}
