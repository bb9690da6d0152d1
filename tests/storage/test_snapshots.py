"""Stored files are checked as they are read, and an opened output stays as it was."""

import shutil

import numpy as np
import pytest

from distrib import files
from distrib.errors import Damaged

# Three blocks and a little.
VALUES = np.arange(3 << 17)


def write(out, values):
    with files.drafted_folder(out, "table", overwrite=True) as folder:
        np.save(folder / "values.npy", values)
        files.write_json(folder / "manifest.json", {"popshift": "table", "format": 1})
    return out


def overwrite(path, place, content):
    with path.open("r+b") as file:
        file.seek(place)
        file.write(content)


def test_only_the_blocks_that_are_read_are_checked(tmp_path):
    out = write(tmp_path / "out", VALUES)
    overwrite(out / "values.npy", (2 << 20) + 512, bytes(512))
    stored = files.Snapshot(out, "table", 1)["values.npy"]
    starts = np.array([5, 1 << 17, len(VALUES) - 1])
    assert stored.covering(starts, starts + 1)[starts].tolist() == starts.tolist()
    for read in (stored.array, lambda: stored.covering(starts[:1], starts[2:])):
        with pytest.raises(Damaged, match=r"values\.npy is damaged"):
            read()


@pytest.mark.parametrize("size", [0, 60, 1 << 20, VALUES.nbytes])
def test_a_short_file_is_refused(tmp_path, size):
    path = write(tmp_path / "out", VALUES) / "values.npy"
    path.write_bytes(path.read_bytes()[:size])
    with pytest.raises(Damaged):
        files.Snapshot(path.parent, "table", 1)["values.npy"].covering(np.array([0]), np.array([1]))


def test_a_snapshot_outlasts_its_folder(tmp_path):
    out = write(tmp_path / "out", VALUES)
    first = files.Snapshot(out, "table", 1)
    second = files.Snapshot(write(out, -VALUES), "table", 1)
    shutil.rmtree(out)
    assert np.array_equal(first["values.npy"].array(), VALUES) and np.array_equal(second["values.npy"].array(), -VALUES)


def test_an_output_that_is_replaced_while_it_is_read_is_read_again(tmp_path):
    out, replacements = write(tmp_path / "out", VALUES), [-VALUES]

    def read_twice():
        first = np.load(out / "values.npy")
        if replacements:
            write(out, replacements.pop())
        return first[1], np.load(out / "values.npy")[1]

    assert files.steadily(out, read_twice) == (-1, -1)
