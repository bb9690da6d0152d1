"""What the ranks of a machine share: its cores, and one copy of each large array."""

import os
import sys
from functools import partial
from unittest import mock

import numpy as np
import pyarrow as pa
import pytest
import torch
from cluster_support import Ranks

from distrib.data.dataset import Dataset
from distrib.data.history import History
from distrib.parallel.node import MOST_BYTES
from distrib.parallel.world import join

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="ranks share memory only on Linux")


def _share_arrays(path, local_size, are_apart, rank):
    os.environ["LOCAL_WORLD_SIZE"] = str(local_size)
    if are_apart and rank == 3:
        readlink = os.readlink

        def refusing(path):
            if "/fd/" in str(path):
                raise PermissionError
            return readlink(path)

        mock.patch("os.readlink", refusing).start()
    with join("cpu") as world:
        assert world.node.size == (1 if are_apart else local_size)
        parts = [np.arange(3 * count, dtype=np.float16).reshape(count, 3) + count for count in (2, 0, 5, 1)]
        np.testing.assert_array_equal(world.joined(parts[rank]), np.concatenate(parts))
        assert world.joined(parts[1]).shape == (0, 3)

        long = [bytes([each]) * (each * MOST_BYTES // 2) for each in range(4)]
        assert world.gather(long[rank]) == long
        assert world.sum_tensor(torch.tensor([1.0, rank])).tolist() == [4, 6]
        assert world.max(np.array([rank, -rank])).tolist() == [3, 0]

        marks = world.node.zeros((world.size,), np.int64)
        marks[rank] = 1
        world.gather(None)
        assert marks.sum() == world.node.size

        alone, together = (History(Dataset(path), ["train", "valid"]) for _ in range(2))
        with together.divided(world.node):
            np.testing.assert_array_equal(together.decayed_counts(1e5), alone.decayed_counts(1e5))
            np.testing.assert_equal(vars(together.by_user()), vars(alone.of_users(np.arange(alone.num_users))))
    sys.exit(0)


@pytest.mark.parametrize(("local_size", "are_apart"), [(4, False), (2, False), (4, True)])
def test_ranks_join_their_parts_however_they_lie_on_machines(dataset, local_size, are_apart):
    ranks = Ranks(4, [], before=partial(_share_arrays, dataset.path, local_size, are_apart))
    assert ranks.wait() == [0] * 4, ranks.output


def _count_threads(variable, expected, rank):
    def threads():
        return torch.get_num_threads(), pa.cpu_count()

    os.environ["OMP_NUM_THREADS"] = str(variable)
    torch.set_num_threads(variable)
    with mock.patch("os.sched_getaffinity", return_value=range(8)), join("cpu") as world:
        assert world.on_first(threads, patient=True) == (2 * expected, 2 * expected)
        assert threads() == (expected, expected)
    sys.exit(0)


@pytest.mark.parametrize(("variable", "expected"), [(1, 4), (3, 3)])
def test_a_rank_takes_its_share_of_the_cores_and_the_first_borrows_the_others(variable, expected):
    ranks = Ranks(2, [], before=partial(_count_threads, variable, expected))
    assert ranks.wait() == [0, 0], ranks.output
