"""The stream, and what is drawn from the indexes for its rows."""

import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from distrib.data.conformity import Conformity
from distrib.data.history import History
from distrib.data.preparation.prepare import PrepareOptions, prepare
from distrib.data.stream import Layout, Pieces, ShuffledStream, open_stream
from distrib.kernels.cpu.gather import distinct_ids


def numbered_files(folder, sizes, row_group):
    paths, start = [], 0
    for size in sizes:
        numbers = np.arange(start, start + size, dtype=np.int32)
        paths.append(folder / f"{len(paths)}.parquet")
        pq.write_table(pa.table({"user": numbers, "item": numbers}), paths[-1], row_group_size=row_group)
        start += size
    return paths


def real_rows(steps, column="users"):
    return [getattr(rows, column)[rows.weights > 0].numpy() for rows in steps]


@settings(max_examples=25)
@given(st.integers(1, 700), st.sampled_from([1, 7, 128]), st.integers(1, 4), st.sampled_from([3, 64, 8192]))
def test_each_row_comes_once_an_epoch_on_any_number_of_ranks(tmp_path_factory, batch, group, ranks, row_group):
    paths = numbered_files(tmp_path_factory.mktemp("files"), [1, 10, 1000], row_group)
    layout = Layout(max(batch, group), group)
    whole, *shares = (
        ShuffledStream(Pieces(paths, False), layout, groups, 0)
        for groups in [layout.share(0, 1), *(layout.share(rank, ranks) for rank in range(ranks))]
    )
    count = whole.steps_per_epoch
    expected = real_rows(whole.steps(0, 2 * count))
    first, second = np.concatenate(expected[:count]), np.concatenate(expected[count:])
    assert sorted(first) == sorted(second) == list(range(1011))
    assert list(first) != list(second)
    assert [len(rows) for rows in expected[: count - 1]] == [layout.batch_size] * (count - 1)
    resumed = [real_rows(share.steps(count // 2, 2 * count)) for share in shares]
    for rows, parts in zip(expected[count // 2 :], zip(*resumed, strict=True), strict=True):
        np.testing.assert_array_equal(rows, np.concatenate(parts))


def test_a_lane_crosses_row_groups_and_blocks(tmp_path):
    layout = Layout(256, 128)
    stream = ShuffledStream(Pieces(numbered_files(tmp_path, [50_021], 8192), False), layout, layout.share(0, 1), 0)
    assert sorted(np.concatenate(real_rows(stream.steps(0, stream.steps_per_epoch)))) == list(range(50_021))


def test_time_order_is_the_liked_training_rows_in_turn(dataset):
    table = pq.read_table(dataset.path / "rows.parquet", filters=[("split", "=", 0), ("liked", "=", True)])
    layout = Layout(300, 128)
    stream = open_stream(History(dataset, ["train"]), "time", layout, layout.share(0, 1), 0, True)
    for name, column in (("users", "user"), ("items", "item"), ("times", "time")):
        steps = real_rows(stream.steps(3, stream.steps_per_epoch), name)
        np.testing.assert_array_equal(np.concatenate(steps), table[column].to_numpy()[900:])


SLOW_CONSUMER = """
import sys, time, pathlib, psutil, torch
from distrib.data.stream import Layout, Pieces, ShuffledStream
from distrib.training.loader import prefetch
layout = Layout(8192, 128)
stream = ShuffledStream(Pieces([pathlib.Path(sys.argv[1])], False), layout, layout.share(0, 1), 0)
count, peak = stream.steps_per_epoch, 0
for step, _ in enumerate(prefetch(stream.steps(0, count), lambda rows: rows, 1, torch.device("cpu"))):
    time.sleep(1 if step == 0 else 0)
    peak = max(peak, psutil.Process().memory_info().rss)
print(peak)
"""


def test_the_loaders_memory_stays_flat_behind_a_slow_consumer(tmp_path):
    peaks = []
    for size in (1_200_000, 1_200_000, 12_000_000):  # the first run may compile the kernels
        ids = np.arange(size, dtype=np.int32) % 5000
        pq.write_table(pa.table({"user": ids, "item": ids}), tmp_path / "rows.parquet", row_group_size=8192)
        peaks.append(int(subprocess.check_output([sys.executable, "-c", SLOW_CONSUMER, tmp_path / "rows.parquet"])))
    assert peaks[2] - peaks[1] < 30e6  # the extra rows are 86 MB


@pytest.mark.parametrize("shared", [2, 150])
def test_seen_masks_match_the_log(dataset, shared):
    rows = pq.read_table(dataset.path / "rows.parquet", filters=[("split", "<", 2)])
    has = np.zeros((dataset.num_users, dataset.num_items), bool)
    has[rows["user"].to_numpy(), rows["item"].to_numpy()] = True
    history, random = History(dataset, ["train", "valid"]), np.random.default_rng(0)
    users, items = (
        random.integers(history.num_users, size=(9, 50)),
        random.integers(history.num_items, size=(9, shared)),
    )
    np.testing.assert_array_equal(
        history.pairs.shared(torch.tensor(users), torch.tensor(items)), has[users[:, :, None], items[:, None]]
    )
    own = random.integers(history.num_items, size=(9, 50, 4))
    np.testing.assert_array_equal(history.seen_own(users, own), has[users[..., None], own])


@pytest.mark.parametrize("per_second", [1, 10**3, 10**9])
def test_conformity_is_exact_for_events_one_second_apart(tmp_path, per_second):
    random = np.random.default_rng(0)
    seconds, items = random.integers(400, size=900), random.integers(3, size=900)
    log = {"user": np.arange(900), "item": items, "timestamp": (1_700_000_000 + seconds) * per_second}
    pq.write_table(pa.table(log), tmp_path / "log.parquet")
    dataset = prepare(PrepareOptions(input=str(tmp_path / "log.parquet"), out=str(tmp_path / "dataset")))
    conformity = Conformity(History(dataset, dataset.splits).indexes, tau_seconds=5)
    asked = np.arange(-2, 405)
    found = conformity.at(torch.arange(3).repeat(len(asked), 1), torch.tensor((1_700_000_000 + asked) * 10**9))
    expected = [[np.exp((seconds[(items == i) & (seconds < t)] - t) / 5).sum() for i in range(3)] for t in asked]
    np.testing.assert_allclose(found, expected, rtol=1e-5)


@given(st.lists(st.integers(0, 40) | st.integers(0, 2**31 - 1), max_size=200))
def test_distinct_ids_rebuild_the_ids(ids):
    found, places = distinct_ids(np.array(ids, np.int64))
    assert found.tolist() == list(dict.fromkeys(ids))
    assert found[places].tolist() == ids
