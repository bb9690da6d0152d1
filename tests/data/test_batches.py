import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from distrib.data.batches import order_by
from distrib.data.user_histories import UserHistories

EXTREMES = st.sampled_from([-(2**63), -1, 0, 1, 2**40, 2**63 - 1])


@settings(max_examples=50)
@given(st.lists(st.tuples(st.integers(0, 2), EXTREMES, st.integers(-(2**63), 2**63 - 1) | EXTREMES), max_size=30))
def test_the_packed_sort_is_a_stable_sort(rows):
    keys = np.array(rows, np.int64).reshape(-1, 3).T
    assert order_by(keys[0].astype(np.int8), *keys[1:]).tolist() == sorted(range(len(rows)), key=rows.__getitem__)


def test_histories_are_taken_cut_and_continued():
    def lists(histories, column="items"):
        return [part.tolist() for part in np.split(getattr(histories, column), histories.offsets[1:-1])]

    old = UserHistories(np.array([0, 3, 3, 4]), np.array([5, 6, 7, 8], np.int32), np.array([1, 2, 3, 4]))
    assert lists(old.take(np.array([2, -1, 0, 3]))) == [[8], [], [5, 6, 7], []]
    assert lists(old.latest(2), "times") == [[2, 3], [], [4]]
    both = old.followed_by(UserHistories(np.array([0, 1, 2, 2]), np.array([1, 2]), None, np.full(2, 3, np.float32)))
    assert lists(both) == [[5, 6, 7, 1], [2], [8]]
    assert lists(both, "weights") == [[1, 1, 1, 3], [3], [1]] and both.times is None
