import errno
import resource
import time

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from distrib.data.blocks import best_first, mapped, order_by
from distrib.data.user_histories import UserHistories
from distrib.resources import on_cores

EXTREMES = st.sampled_from([-(2**63), -1, 0, 1, 2**40, 2**63 - 1])


@settings(max_examples=50)
@given(st.lists(st.tuples(st.integers(0, 2), EXTREMES, st.integers(-(2**63), 2**63 - 1) | EXTREMES), max_size=30))
def test_the_packed_sort_is_a_stable_sort(rows):
    keys = np.array(rows, np.int64).reshape(-1, 3).T
    assert order_by(keys[0].astype(np.int8), *keys[1:]).tolist() == sorted(range(len(rows)), key=rows.__getitem__)


@settings(max_examples=50)
@given(st.lists(st.sampled_from([-np.inf, -0.0, 0.0, 1e-300, 1.5]) | st.floats(allow_nan=False), max_size=40))
def test_the_best_come_first_and_equals_keep_their_order(scores):
    assert best_first(np.array(scores)).tolist() == sorted(range(len(scores)), key=lambda place: -scores[place])


@pytest.mark.parametrize("most_rows", [None, 9])
@pytest.mark.parametrize("sizes", [[], [0], [3, 0, 4]])
def test_columns_are_joined_in_memory_or_in_files(sizes, most_rows):
    found = mapped(({"a": np.arange(size), "b": np.arange(size)} for size in sizes), {"a": "int32"}, most_rows)["a"]
    assert found.tolist() == [value for size in sizes for value in range(size)]
    assert found.dtype == np.int32 and not found.flags.writeable


def test_a_temporary_file_that_is_cut_short_is_an_error():
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, before[1]))
    try:
        with pytest.raises(OSError) as raised:
            mapped(({"a": np.arange(size)} for size in (6000, 6000, 505)), {"a": "int64"})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert raised.value.errno == errno.EFBIG


@pytest.mark.usefixtures("several_cores")
def test_work_on_several_cores_comes_in_order_and_not_far_ahead():
    started = []

    def work(value):
        started.append(value)
        time.sleep(0.01 * (value % 3 == 0))
        return 6 // (value - 20)

    results = on_cores(work, range(40), most=4)
    for value in range(20):
        assert next(results) == 6 // (value - 20) and len(started) <= value + 4
    with pytest.raises(ZeroDivisionError):
        next(results)


def test_histories_are_taken_cut_and_continued():
    def lists(histories, column="items"):
        return [part.tolist() for part in np.split(getattr(histories, column), histories.offsets[1:-1])]

    old = UserHistories(np.array([0, 3, 3, 4]), np.array([5, 6, 7, 8], np.int32), np.array([1, 2, 3, 4]))
    assert lists(old.take(np.array([2, -1, 0, 3]))) == [[8], [], [5, 6, 7], []]
    assert lists(old.latest(2), "times") == [[2, 3], [], [4]]
    both = old.followed_by(UserHistories(np.array([0, 1, 2, 2]), np.array([1, 2]), None, np.full(2, 3, np.float32)))
    assert lists(both) == [[5, 6, 7, 1], [2], [8]]
    assert lists(both, "weights") == [[1, 1, 1, 3], [3], [1]] and both.times is None
