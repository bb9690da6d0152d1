import numpy as np
import pyarrow.parquet as pq
import pytest
from log_files import SECOND, START, columns_of, csv_text, from_text, sample_rows, write

from distrib.data.build.extend import extend
from distrib.errors import UserError

LATER = START + 10**7


def liked_counts(dataset):
    index = dataset.indexes["train"]
    return index.user_counts, np.diff(index.item_offsets)


def extended(dataset, folder, text):
    warm = [int(np.count_nonzero(counts)) for counts in liked_counts(dataset)]
    new = extend(dataset, *warm, str(write(folder / "new.csv", text)), folder / "extended")
    for side, size, counts in zip(("user", "item"), warm, liked_counts(new), strict=True):
        assert list(map(str, new.ids(side).to_pylist()[:size])) == list(map(str, dataset.ids(side).to_pylist()[:size]))
        assert counts[: max(size, np.count_nonzero(counts))].all()
    return new


def new_rows(dataset):
    users, items = dataset.ids("user").to_pylist(), dataset.ids("item").to_pylist()
    rows = pq.read_table(dataset.path / "shuffled/new.parquet").to_pylist()
    return sorted((users[row["user"]], items[row["item"]]) for row in rows)


@pytest.mark.parametrize("repeats", [False, True])
def test_old_rows_and_codes_stay_and_new_rows_are_told_apart(repeats, tmp_path):
    rows = sample_rows()
    old = from_text(tmp_path, csv_text(rows), f"repeats={repeats}")
    added = [("a", "0", 5, LATER), ("a", "001", 1, LATER), ("b", "00", 2, LATER), ("u1", "0", 3, LATER)]
    new = extended(old, tmp_path, csv_text(rows[:9] + added))
    expected = [(*row[:3], row[3] * SECOND) for row in rows + added]
    assert sorted(columns_of(new, "user", "item", "rating", "time")) == sorted(expected)
    assert new.splits == ("train",)
    assert new_rows(new) == [("a", "0"), ("u1", "0")]
    counts = {"new_rows": 4, "new_liked_rows": 2, "seen_rows": 9, "new_users": 2, "new_items": 2}
    assert new.manifest["update"] == counts | {"parent": old.fingerprint}

    again = extended(new, tmp_path / "again", csv_text(added))
    assert again.fingerprint == new.fingerprint
    assert new_rows(again) == []


def test_a_later_dislike_does_not_make_a_kept_code_unlearnable(tmp_path):
    old = from_text(tmp_path, "user,item,rating\n1,1,5\n2,2,5\n2,3,5\n3,3,4\n", "split=none")
    new = extended(old, tmp_path, "user,item,rating\n1,1,1\n2,3,1\n")
    assert columns_of(new, "user", "item", "rating") == [(1, 1, 1), (1, 1, 5), (2, 2, 5), (2, 3, 1), (3, 3, 4)]
    assert new.indexes["train"].liked.tolist() == [False, True, False, True]


def test_how_the_old_log_was_read_carries_over(tmp_path):
    header = "who,what,date,rating,kind\n"
    arguments = ["split=none", "columns.user=who", "columns.item=what", "min_rating=4", "where=kind = 'buy'"]
    old = from_text(tmp_path, header + "1,1,25/01/1970,5,buy\n", *arguments)
    new = extended(old, tmp_path, header + "x,2,01/02/1970,3,buy\n2,2,01/02/1970,5,view\n")
    assert columns_of(new, "user", "time", "liked") == [
        ("1", 24 * 86400 * SECOND, True),
        ("x", 31 * 86400 * SECOND, False),
    ]
    with pytest.raises(UserError, match="has no time column"):
        extended(old, tmp_path / "untimed", "who,what,rating,kind\n1,2,5,buy\n")
