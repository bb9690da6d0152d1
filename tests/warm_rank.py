"""What every rank would spend seconds loading. Test ranks are forked from a process that has imported this."""

import contextlib
import gc

import numpy as np
import pandas  # noqa: F401
import pytest  # noqa: F401
import torch.utils.tensorboard  # noqa: F401

from distrib.commands import train
from distrib.kernels import randomness

with contextlib.suppress(ImportError):
    import scipy.stats  # noqa: F401

    import distrib.parallel.sharded  # noqa: F401

for given in ({}, {"method": "bpr"}):
    train.parse(given)
randomness.uniform(0, np.arange(1), 1)
gc.freeze()
