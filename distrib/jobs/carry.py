"""A later stage's starting point: the earlier model's weights, in tables that have grown."""

from collections.abc import Mapping, Sequence

import numpy as np

from distrib.data.dataset import Side
from distrib.models.table import Table, shapes_of
from distrib.runs.run import Trained
from distrib.training.learner import Learner


def carry_over(
    earlier: Trained, old_specs: Sequence[Table], old_codes: Mapping[Side, np.ndarray] | None, learner: Learner
) -> None:
    """Old ids keep their rows and their Adagrad sums. New ids keep their initial values, as frozen tables do."""
    stored = earlier.read(earlier.checkpoint, learner.world)
    stored.check_shapes(shapes_of(old_specs))
    for old in old_specs:
        if old.frozen or (shard := learner.tables.shards.get(old.name)) is None:
            continue
        sources = _source_rows(old, learner.tables.specs[old.name], old_codes)
        for start, stop in shard.chunks():
            if len(rows := sources[start:stop]):
                accumulators = stored.array(old.name, "accumulators", rows)
                shard.fill(start, stored.array(old.name, "weights", rows), accumulators)
    stored.load_dense(learner.dense.state())


def same_rows(old_specs: Sequence[Table], new_specs: Sequence[Table]) -> bool:
    """Whether one model's weights are the other's as they stand."""
    return len(old_specs) == len(new_specs) and all(
        (old.name, old.num_rows) == (new.name, new.num_rows) and np.array_equal(old.labels, new.labels)  # type: ignore[arg-type]
        for old, new in zip(old_specs, new_specs, strict=True)
    )


def _source_rows(old: Table, new: Table, old_codes: Mapping[Side, np.ndarray] | None) -> np.ndarray:
    """The old row of each of the new table's first rows. A category, such as a count, takes the nearest old one's."""
    if old.labels is not None and new.labels is not None:
        return ((old.labels[:-1] + old.labels[1:]) / 2).searchsorted(new.labels)
    return old_codes[old.side] if old_codes and old.side else np.arange(min(old.num_rows, new.num_rows))
