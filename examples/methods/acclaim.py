"""A signal for the default method: the log-odds that a user who had an item liked it."""

import numpy as np

from distrib.models.signals.signal import ItemSignal, Term


class Acclaim(ItemSignal):
    name = "acclaim"
    terms = (Term("acclaim"),)

    def of_items(self) -> np.ndarray:
        history = self.history
        counts = np.ones((history.dataset.num_items, 2))
        for index in history.indexes:
            np.add.at(counts, (index.items, index.liked.astype(int)), 1)
        return np.log(counts[:, 1:] / counts[:, :1], dtype=np.float32)  # [items, terms]
