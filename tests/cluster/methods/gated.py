"""BPR that crawls after its first epoch while the file POPSHIFT_TEST_GATE exists, so that a test can catch it."""

import os
import time

from distrib.models.methods import bpr


class Gated(bpr.BPR):
    def loss(self, batch):
        if batch.epoch and os.path.exists(os.environ["POPSHIFT_TEST_GATE"]):
            time.sleep(0.2)
        return super().loss(batch)
