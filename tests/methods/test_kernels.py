"""Each numba form against the tensor form that defines it."""

import os
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch

from distrib.data.history import History
from distrib.data.rows import Layout, Rows
from distrib.errors import UserError
from distrib.kernels import adagrad, forms, gather, hop, pair_dots, threads
from distrib.kernels.conformity import DecayedSums
from distrib.kernels.cpu import team
from distrib.kernels.cpu.adagrad import apply_distinct
from distrib.kernels.cpu.conformity import accumulate
from distrib.kernels.cpu.pair_dots import dots_at
from distrib.kernels.distance_correlation import Samples, distance_correlation
from distrib.kernels.gather import Picked
from distrib.kernels.index import Index
from distrib.models.batch import Batch
from distrib.models.losses import softmax


@pytest.fixture(autouse=True)
def seeded(monkeypatch):
    torch.manual_seed(0)
    # Even this little work is then shared between threads.
    monkeypatch.setattr(team, "_FLOATS_A_THREAD", 1)


def assert_forms_agree(compute, *leaves, exactly=False):
    """In values and in gradients by the leaves. The numba form gives the same bits on one thread and on two."""
    results = []
    for kernels, count in (("tensor", 1), ("auto", 1), ("auto", 2)):
        own = [leaf.clone().requires_grad_() for leaf in leaves]
        with forms.chosen(kernels), threads.torch_threads(count):
            value = compute(*own)
            pull = torch.linspace(1, 3, value.numel()).view(value.shape)
            results.append([value.detach(), *(torch.autograd.grad((value * pull).sum(), own) if own else ())])
    for expected, found, on_two in zip(*results, strict=True):
        limit = 0 if exactly else 1e-4 * expected.abs().max().item() + 1e-9
        torch.testing.assert_close(found, expected, rtol=0, atol=limit)
        assert torch.equal(found, on_two)


def read(rows, places):
    return Picked(rows, places) if forms.use_numba(rows) else rows[places]


def test_random_numbers():
    ids = np.zeros((3, 7), np.int64)
    row_keys = np.random.default_rng(0).integers(2**63, size=ids.shape)
    rows = Rows.of(ids, ids, None, ids, np.arange(4, 7), Layout(49, 7), 2, 2**63 - 1, row_keys)
    for draw in (
        lambda: rows.uniform("a", 7, 5),
        lambda: rows.integers("b", 2**31, 9),
        lambda: rows.uniform_per_row("c", 3),
    ):
        assert_forms_agree(draw, exactly=True)
        assert len(draw().unique()) == draw().numel()


@pytest.mark.parametrize("count", [2, 150])
def test_seen_mask(dataset, count):
    history = History(dataset, ["train", "valid"])
    users, items = torch.randint(history.num_users, (9, 50)), torch.randint(history.num_items, (9, 50, count))
    assert_forms_agree(lambda: history.pairs.own(users, items), exactly=True)
    assert_forms_agree(lambda: history.pairs.shared(users, items[:, 0]), exactly=True)
    assert history.pairs.own(users, items).any()


@pytest.mark.parametrize(("unit", "rate"), [(1, 0.05), (2**56, 2.0**-63)])
def test_decayed_sums(unit, rate):
    """With ties, items that have no click, and times that are more than 2^63 apart."""
    random, offsets = np.random.default_rng(0), np.array([0, 0, 1, 300, 300, 340, 340])
    clicks = np.concatenate([np.sort(random.integers(-100, 100, size)) for size in np.diff(offsets)]) * unit
    weights = random.random(340, np.float32)
    accumulate(offsets, clicks, rate, at_clicks := np.full(340, 1 if weights is None else weights, np.float32))
    sums = DecayedSums(offsets, clicks, rate, at_clicks)
    items, times = torch.arange(6).repeat(220, 1), torch.arange(-110, 110) * unit
    assert_forms_agree(lambda: sums.at(items, times))
    ages = times[-1].item() - clicks[300:].astype(float)
    assert sums.at(items, times)[-1, 4] == pytest.approx(weights[300:] @ np.exp(-rate * ages), rel=1e-5)


@pytest.mark.parametrize(
    ("groups", "size", "count", "dim", "temperature", "offset_rows"),
    [(1, 1, 1, 2, 0.2, 1), (9, 37, 70, 19, 0.2, 37), (9, 37, 70, 19, 0.005, 1)],
)
def test_softmax(groups, size, count, dim, temperature, offset_rows):
    users, items, others = torch.randint(30, (3, groups, size))
    negatives, seen = torch.randint(30, (groups, count)), torch.rand(groups, size, count) < 0.2
    seen[0, -1] = size > 1
    offsets = torch.randn(groups, offset_rows, count)
    offsets[1:2, 0] = -torch.inf
    batch = Batch(torch.rand(groups, size), Layout(groups * size, size), 0, None, {"seen": seen}, {})

    def loss(a, b, computed, item_offsets, negative_offsets):
        u, i, j = read(a, users), read(b, items), read(b, negatives)
        terms = softmax(u, i, j) + 0.7 * softmax((u, computed), (read(a, others), i), (read(a, negatives), j))
        mean = terms.mean(batch, temperature, item_offsets=item_offsets, negative_offsets=negative_offsets)
        return torch.cat([mean[None], terms.of_rows(batch, temperature).flatten()])

    assert_forms_agree(
        loss, *torch.randn(2, 30, dim), torch.randn(groups, size, dim), torch.randn(groups, size), offsets
    )


@pytest.mark.parametrize("widths", [(5, 40), (40, 5)])
def test_softmax_on_parts_of_unequal_widths(widths):
    ids = [*torch.randint(30, (2, 3, 11)), torch.randint(30, (3, 7))]
    batch = Batch(torch.rand(3, 11), Layout(33, 11), 0, None, {}, {})

    def loss(*tables):
        return softmax(*(tuple(read(table, own) for table in tables) for own in ids)).mean(batch, 0.3)

    assert_forms_agree(loss, *(torch.randn(30, width) for width in widths))


def test_shapes_that_do_not_match_are_refused_before_a_kernel_reads_them():
    batch, places = Batch(torch.rand(3, 11), Layout(33, 11), 0, None, {}, {}), torch.randint(30, (3, 11))
    wide, narrow, short = torch.randn(3, 11, 8), torch.randn(3, 11, 4), torch.randn(3, 7, 8)
    for compute in (
        lambda: softmax(wide, narrow, wide).mean(batch, 0.3),
        lambda: softmax((wide, narrow), wide, wide).mean(batch, 0.3),
        lambda: softmax(wide, short, wide).mean(batch, 0.3),
        lambda: (softmax(wide, wide, wide) + softmax(wide, wide, short)).mean(batch, 0.3),
        lambda: softmax(wide, wide, wide).mean(batch, 0.3, negative_offsets=torch.zeros(3, 2, 11)),
        lambda: dots_at(torch.randn(30, 8), places, torch.randn(30, 4), places[..., None]),
        lambda: distance_correlation([Samples(wide, narrow)], torch.ones(3)),
    ):
        with pytest.raises(UserError):
            compute()


def test_softmax_whose_negatives_are_its_items():
    users, items = torch.randint(30, (2, 5, 11))
    batch = Batch(torch.rand(5, 11), Layout(55, 11), 0, None, {}, {})

    def loss(table):
        own = read(table, items)
        return softmax(read(table, users), own, own).mean(batch, 0.3)

    assert_forms_agree(loss, torch.randn(30, 6))


def test_takes_bags_and_pair_dots():
    users, items = torch.randint(20, (4, 9)), torch.randint(30, (4, 9, 3))

    def dots(left, right):
        if forms.use_numba(left):
            return torch.stack(dots_at(left, users, right, items))
        return torch.stack(pair_dots.of_vectors(left[users], right[items]))

    assert_forms_agree(dots, torch.randn(20, 7), torch.randn(30, 7))
    assert_forms_agree(lambda rows: gather.take(rows, items), torch.randn(30, 7))
    weights = torch.randn(4, 9, 3).relu()
    assert_forms_agree(lambda rows, shares: gather.bags([read(rows, items)], [shares])[0], torch.randn(30, 7), weights)


@pytest.mark.parametrize("fan_out", [1, 3])
def test_a_hop_of_sampled_neighbours(fan_out):
    """Nodes have from none to nine, and the last has none."""
    offsets, scales = np.array([0, 0, 1, 3, 12, 12]), torch.rand(2, 9).numpy()
    edges = hop.Edges(Index(offsets), Index(np.arange(12, dtype=np.int32) % 9), Index(scales[0]), Index(scales[1]))
    arguments = edges, torch.randint(5, (7, 4)), torch.rand(7, 4), fan_out, torch.tensor(2**62 + 5)
    assert_forms_agree(lambda: hop.extend(*arguments)[0], exactly=True)
    assert_forms_agree(lambda: hop.extend(*arguments)[1])


def test_distance_correlation():
    """With repeated points, a constant sample, and points that do not count."""
    places, counted = torch.randint(30, (2, 3, 40)), torch.rand(3, 40) < 0.7
    places[0, 2] = 0

    def correlation(left, right, computed):
        samples = [
            Samples(read(left, places[0]), read(right, places[1])),
            Samples(read(left, places[1]), computed, counted),
        ]
        return distance_correlation(samples, torch.tensor([0.2, 0.3, 0.5]))

    assert_forms_agree(correlation, *torch.randn(2, 30, 5), torch.randn(3, 40, 5))


def test_adagrad_sums_repeats_before_it_steps():
    ids, gradients, start = torch.randint(12, (50,)), torch.randn(50, 5), torch.randn(20, 5)
    update = adagrad.Update(start.clone(), torch.ones(20), 0.1, ids, gradients.split(30))
    [(rows, accumulators)] = adagrad.new_rows([update], [adagrad.slots_of(ids, torch.empty(20, dtype=torch.int32))])
    totals = torch.zeros(20, 5).index_add(0, ids, gradients)
    apply_distinct([update._replace(ids=torch.arange(20), gradients=[totals])])
    torch.testing.assert_close(rows, update.weights[ids])
    torch.testing.assert_close(accumulators, 1 + totals[ids].square().mean(1))
    torch.testing.assert_close(accumulators, update.accumulators[ids])


_PRODUCTS = """
import numba, numpy as np
from distrib.kernels.cpu.matrices import multiply, padded

@numba.njit
def product_of(product, left, right, shape, is_transposed, adds):
    multiply((product, 1), (left, 2), (right, 3), shape, is_transposed, adds)

def held(values, skipped, dtype):
    room = padded(skipped + len(values) + 1, values.shape[1], dtype=dtype)
    room[skipped:-1, : values.shape[1]] = values
    return room

random = np.random.default_rng(0)
for dtype in (np.float32, np.float64):
    for rows, length, columns in ((1, 1, 1), (13, 7, 5), (8, 64, 33), (50, 3, 128)):
        for is_transposed, adds in ((False, False), (True, True), (False, True)):
            shapes = (rows, columns), (rows, length), (length, columns)
            before, left, right = (random.integers(-9, 9, shape) for shape in shapes)
            product = held(before, 1, dtype)
            factors = held(left.T if is_transposed else left, 2, dtype), held(right, 3, dtype)
            product_of(product, *factors, (rows, length), is_transposed, adds)
            assert np.array_equal(product, held(left @ right + adds * before, 1, dtype))
"""


@pytest.mark.parametrize("target", [{}, {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": ""}], ids=["own", "plain"])
def test_small_matrices_are_multiplied_on_any_processor(target):
    subprocess.run([sys.executable, "-c", _PRODUCTS], env=os.environ | target, check=True)


def test_two_threads_really_share_the_tasks():
    """Otherwise every comparison above of one thread with two would pass, whatever the kernels did."""
    both = threading.Barrier(2, timeout=30)
    with threads.torch_threads(2):
        assert team.ranges(10, 2) == [(0, 5), (5, 10)]
        team.run(both.wait, [(), ()])


@pytest.mark.parametrize("in_caller", [True, False])
def test_an_error_in_a_task_reaches_the_caller(in_caller):
    both, caller = threading.Barrier(2, timeout=30), threading.current_thread()

    def fail_in_one():
        both.wait()
        return 1 / ((threading.current_thread() is caller) != in_caller)

    with threads.torch_threads(2), pytest.raises(ZeroDivisionError):
        team.run(fail_in_one, [(), ()])


_LATER_TASKS = """
import os, threading, torch
from distrib.kernels.cpu import team

def share():
    team.run(threading.Barrier(2, timeout=30).wait, [(), ()])

def outlive():
    threading.main_thread().join()
    done = []
    team.run(done.append, [(1,), (2,)])
    print(sorted(done))

torch.set_num_threads(2)
share()
if not os.fork():
    share()
    os._exit(0)
assert not os.wait()[1]
threading.Thread(target=outlive).start()
"""


def test_tasks_run_in_a_forked_child_and_after_the_main_thread_has_ended():
    ended = subprocess.run([sys.executable, "-c", _LATER_TASKS], capture_output=True, text=True, timeout=120)
    assert ended.stdout == "[1, 2]\n", ended.stderr
