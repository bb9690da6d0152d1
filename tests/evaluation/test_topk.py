import os
import resource
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from distrib.kernels import threads
from distrib.models.scoring import PairTerms
from distrib.ranking import topk

LINKS = {
    "identity": lambda dots: dots,
    "softplus": lambda dots: np.logaddexp(0, dots),
    "elu_plus_one": lambda dots: np.where(dots > 0, dots + 1, np.exp(dots.clip(max=0))),
}
both_forms = pytest.mark.parametrize("compiled", [False, True])


def index_of(vectors, compiled, link="identity", scale=None, bias=None):
    return topk.ItemIndex(
        torch.as_tensor(vectors), link, scale, bias, np.arange(len(vectors), dtype=np.int32), compiled
    )


@both_forms
@settings(max_examples=120)
@given(
    seed=st.integers(0, 99),
    items=st.sampled_from([0, 1, 12, 300, 3000]),
    k=st.sampled_from([1, 5, 20, 100]),
    link=st.sampled_from(list(LINKS)),
    tile=st.sampled_from([2000, 1 << 20]),
    tied=st.booleans(),
    least_scale=st.sampled_from([None, 0.5, -0.5]),
    bias_spread=st.sampled_from([0, 1, 10]),
)
def test_it_equals_a_full_sort(compiled, seed, items, k, link, tile, tied, least_scale, bias_spread):
    random = np.random.default_rng(seed)
    users, vectors = (random.normal(size=(count, 3)).astype(np.float32) for count in (11, items))
    scale, bias = random.random(items) + (least_scale or 0), random.normal(size=items) * bias_spread
    # Every other item is another rank's, and −1 is none.
    columns = np.full(2 * items + 1, -1, np.int32)
    columns[1::2] = np.arange(items)
    rows = np.sort(random.integers(10, size=2 * items))
    named, values = random.integers(-1, 2 * items + 1, len(rows)), random.normal(1, 4, len(rows)).astype(np.float32)
    if tied:
        users, vectors, scale, bias, values = (each.round() for each in (users, vectors, scale, bias, values))
    scores = LINKS[link](users.astype(float) @ vectors.astype(float).T) * (scale if least_scale else 1) + bias
    extras, own = np.zeros_like(scores), columns[named] >= 0
    np.add.at(extras, (rows[own], columns[named[own]]), values[own])
    seen = random.random((11, items)) < 0.3
    scores = np.where(seen, -np.inf, scores + extras)
    terms = [
        PairTerms(*map(torch.from_numpy, (rows.searchsorted(np.arange(12)), named, values))),
        PairTerms.masking(np.append(0, seen.sum(1).cumsum()), 2 * np.nonzero(seen)[1] + 1),
    ]
    index = topk.ItemIndex(
        torch.from_numpy(vectors),
        link,
        scale if least_scale else None,
        bias if bias_spread else None,
        columns,
        compiled,
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(topk.TILE_SCORES, "cpu", max(tile, 4 * items))
        patch.setattr(topk, "_FEWEST_USERS_IN_TILE", 8)
        patch.setattr(topk, "_SCANNED_USERS", 6)
        found, found_scores = (each.numpy() for each in index.best(torch.from_numpy(users), k, terms))
    for row in range(11):
        expected = [item for item in np.argsort(-scores[row], kind="stable")[:k] if not seen[row, item]]
        assert found[row].tolist() == expected + [-1] * (k - len(expected))
        np.testing.assert_allclose(found_scores[row, : len(expected)], scores[row, expected], rtol=1e-12, atol=1e-12)
    if items:
        pairs = random.integers(11, size=50), random.integers(items, size=50)
        asked = index.pair_scores(torch.from_numpy(users), *map(torch.from_numpy, pairs), terms)
        np.testing.assert_allclose(asked, scores[pairs], rtol=1e-12, atol=1e-12)


@both_forms
@pytest.mark.parametrize("dim", [1, 67, 256])
def test_many_users_on_threads_get_exact_lists_from_vectors_of_any_size(dim, compiled):
    """The last tile has one item."""
    torch.manual_seed(0)
    users, vectors = (torch.randn(count, dim) * torch.randn(count, 1).mul(2).exp() for count in (131, 2049))
    # Near-copies, which 8 bits cannot tell apart, and products at the edge of 16 bits.
    vectors[:200] = vectors[vectors.norm(dim=1).argmax()] * (1 + 1e-3 * torch.randn(200, dim))
    users[1], users[2], vectors[-1] = vectors[0], -vectors[0], users[0] * 1e6
    with threads.torch_threads(2):
        found, _ = index_of(vectors, compiled).best(users, 20)
        assert torch.get_num_threads() == 2
    expected = (users.double() @ vectors.double().T).argsort(dim=1, descending=True, stable=True)
    np.testing.assert_array_equal(found, expected[:, :20])


@both_forms
def test_float64_settles_what_float32_cannot(compiled):
    vectors = torch.stack([torch.ones(2000), torch.randperm(2000) * 1e-12], 1)
    found, _ = index_of(vectors, compiled).best(torch.ones(1, 2), 2)
    assert found[0].tolist() == vectors[:, 1].topk(2).indices.tolist()


def test_the_tensor_form_reads_nothing_back_until_its_finalists_are_scored(monkeypatch):
    """A meta tensor has no values, and mixes with no tensor of the host."""
    monkeypatch.setitem(topk.TILE_SCORES, "meta", 20_000)
    index = index_of(torch.empty(9000, 8, device="meta"), False, "softplus", np.ones(9000), np.zeros(9000))
    users = torch.empty(5, 8, device="meta")
    entries = index._entries([PairTerms.masking(np.arange(6), np.arange(5))])
    finalists, _ = index._finalists(users, entries, 32)
    scores = index._exact(users, finalists) + topk._sums(finalists[:, :1], finalists, entries)
    assert [(each.shape, each.is_meta) for each in topk.keep_best(finalists, scores, 20)] == [((5, 20), True)] * 2


MILLION_ITEMS = """
import numpy as np, torch
from distrib.ranking.topk import ItemIndex
torch.manual_seed(0)
users, vectors = torch.randn(512, 4), torch.randn(1_000_000, 4)
for compiled in (False, True):
    found, _ = ItemIndex(vectors, "identity", None, None, np.empty(0, np.int32), compiled).best(users, 20)
    assert found[-1].tolist() == (vectors.double() @ users[-1].double()).topk(20).indices.tolist()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs a working ulimit -d")
def test_a_million_items_need_bounded_memory_on_any_processor():
    # All the scores at once would take 2 GB.
    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (1500 << 20, 1500 << 20))

    environment = os.environ | {"OMP_NUM_THREADS": "1", "NUMBA_CPU_NAME": "generic"}
    subprocess.run([sys.executable, "-c", MILLION_ITEMS], preexec_fn=cap, env=environment, check=True)
