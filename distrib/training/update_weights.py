"""An update's starting point: the old model's weights in tables that have grown."""

import numpy as np

from distrib.models.table import Table
from distrib.runs.weights import StoredWeights
from distrib.training.learner import Learner


def carry_over(old_specs: list[Table], stored: StoredWeights, learner: Learner) -> None:
    """Old ids keep their rows and their Adagrad sums. New ids keep their initial values."""
    stored.check_shapes({spec.name: [spec.num_rows, spec.dim] for spec in old_specs})
    for old in old_specs:
        shard, sources = learner.tables.shards.get(old.name), source_rows(old, learner.tables.specs[old.name])
        if shard is None:
            continue
        for start, stop in shard.chunks():
            if len(rows := sources[start:stop]):
                accumulators = stored.array(old.name, "accumulators", rows)
                shard.fill(start, stored.array(old.name, "weights", rows), accumulators)
    stored.load_dense(learner.dense.state())


def source_rows(old: Table, new: Table) -> np.ndarray:
    """The old row of each of the new table's first rows. A category, such as a count, takes the nearest old one's."""
    if old.labels is None or new.labels is None:
        return np.arange(old.num_rows)
    return ((old.labels[:-1] + old.labels[1:]) / 2).searchsorted(new.labels)
