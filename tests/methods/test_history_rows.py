"""The rows that a signal scores are the same when a device makes them."""

import dataclasses

import numpy as np
import pytest
import torch

from distrib.data.blocks import offsets_of
from distrib.data.user_histories import UserHistories
from distrib.kernels import forms
from distrib.models.signals.history_rows import HistoryRows


@pytest.mark.parametrize("is_timed", [True, False])
def test_tensors_give_numpys_rows(is_timed):
    # Empty histories at both ends, a basket, and one time on both sides of a user's edge.
    offsets, seconds = offsets_of(np.array([0, 4, 0, 2, 1, 0])), np.array([1, 3, 3, 5, 5, 9, 2])
    times, weights = (seconds * 10**9, seconds.astype(np.float32)) if is_timed else (None, None)
    histories = UserHistories(offsets, np.arange(7, dtype=np.int32), times, weights)
    expected = HistoryRows.of(histories, 6 * 10**9, torch.device("cpu"))
    with forms.chosen("tensor"):
        found = HistoryRows.of(histories, 6 * 10**9, torch.device("cpu"))
    assert found.ties.tolist() == ([1, 2, 2, 1, 1, 1, 1] if is_timed else [1] * 7)
    assert found.is_long == expected.is_long
    for field in dataclasses.fields(HistoryRows)[:-2]:
        torch.testing.assert_close(getattr(found, field.name), getattr(expected, field.name), msg=field.name)
