import resource
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from distrib.kernels import threads
from distrib.ranking import topk

LINKS = {
    "identity": lambda dots: dots,
    "softplus": lambda dots: np.logaddexp(0, dots),
    "elu_plus_one": lambda dots: np.where(dots > 0, dots + 1, np.exp(dots)),
}


@settings(max_examples=150)
@given(
    seed=st.integers(0, 99),
    items=st.sampled_from([0, 1, 12, 300, 3000]),
    k=st.sampled_from([1, 5, 20, 100]),
    link=st.sampled_from(list(LINKS)),
    tile=st.sampled_from([50, 2000, 1 << 20]),
    tied=st.booleans(),
    terms=st.sampled_from([(), ("bias",), ("scale", "bias")]),
    screened=st.booleans(),
)
def test_it_equals_a_full_sort_whatever_the_tile(seed, items, k, link, tile, tied, terms, screened):
    random = np.random.default_rng(seed)
    users, vectors = (random.normal(size=(count, 3)).astype(np.float32) for count in (11, items))
    scale, bias = random.random(items) + 0.5, random.normal(size=items)
    if tied:
        users, vectors, scale, bias = users.round(), vectors.round(), np.ones(items), bias.round()
    seen = random.random((11, items)) < 0.3
    scores = LINKS[link](users.astype(float) @ vectors.astype(float).T)
    scores = np.where(seen, -np.inf, scores * (scale if "scale" in terms else 1) + (bias if terms else 0))
    catalogue = topk.ItemIndex(
        torch.from_numpy(vectors), link, scale if "scale" in terms else None, bias if terms else None
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(topk.TILE_SCORES, "cpu", tile)
        if screened:
            patch.setattr(topk, "FEWEST_SCREENED", (1, 1, 2))
        found, found_scores = catalogue.best(torch.from_numpy(users), k, np.nonzero(seen))
    for row in range(11):
        expected = [item for item in np.argsort(-scores[row], kind="stable") if not seen[row, item]][:k]
        assert found[row].tolist() == expected + [-1] * (k - len(expected))
        np.testing.assert_allclose(found_scores[row, : len(expected)], scores[row, expected], rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("dim", [1, 64, 67])
def test_many_users_on_threads_get_exact_lists_from_vectors_of_any_size(dim):
    """The last block has one user, and the last tile one item."""
    torch.manual_seed(0)
    users, vectors = (torch.randn(count, dim) * torch.randn(count, 1).mul(2).exp() for count in (513, 5121))
    # Near-copies, which 8 bits cannot tell apart.
    vectors[:200] = vectors[vectors.norm(dim=1).argmax()] * (1 + 1e-3 * torch.randn(200, dim))
    vectors[-1] = users[0] * 1e6
    with threads.torch_threads(2):
        found, _ = topk.ItemIndex(vectors, "identity", None, None).best(users, 20, (np.empty(0, int), np.empty(0, int)))
        assert torch.get_num_threads() == 2
    expected = (users.double() @ vectors.double().T).argsort(dim=1, descending=True, stable=True)
    np.testing.assert_array_equal(found, expected[:, :20])


def test_float64_settles_what_float32_cannot():
    vectors = torch.tensor([[1.0, 1e-9], [1.0, 3e-9], [1.0, 2e-9]])
    found, _ = topk.ItemIndex(vectors, "identity", None, None).best(torch.ones(1, 2), 2, np.nonzero(np.zeros((1, 3))))
    assert found.tolist() == [[1, 2]]


MILLION_ITEMS = """
import numpy as np, torch
from distrib.ranking.topk import ItemIndex
torch.manual_seed(0)
users, vectors = torch.randn(1024, 4), torch.randn(1_000_000, 4)
found, _ = ItemIndex(vectors, "identity", None, None).best(users, 20, (np.empty(0, int), np.empty(0, int)))
assert found[-1].tolist() == (vectors.double() @ users[-1].double()).topk(20).indices.tolist()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs a working ulimit -d")
def test_a_million_items_need_bounded_memory():
    # All the scores at once would take 4 GB.
    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (1500 << 20, 1500 << 20))

    code = "import os; os.environ['OMP_NUM_THREADS'] = '1'\n" + MILLION_ITEMS
    subprocess.run([sys.executable, "-c", code], preexec_fn=cap, check=True)
