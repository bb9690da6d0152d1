"""The CPU kernels against the tensor code that a GPU runs."""

import numpy as np
import pytest
import torch

from distrib.data.stream import Layout
from distrib.models import dependence
from distrib.models.batch import Batch
from distrib.models.joint_softmax import PLAIN, Term, joint_softmax


@pytest.mark.parametrize("temperature", [0.2, 0.005])
@pytest.mark.parametrize(("groups", "size", "count", "dim"), [(1, 1, 1, 2), (9, 37, 70, 19)])
def test_joint_softmax(temperature, groups, size, count, dim):
    torch.manual_seed(0)
    drawn = {name: torch.randint(30, (groups, size)) for name in ("user", "item", "other")}
    drawn |= {"negative": torch.randint(30, (groups, count)), "seen": torch.rand(groups, size, count) < 0.2}
    drawn["seen"][0, -1] = size > 1
    joined = Term(
        0.7, *((("a", ids), ("b", other)) for ids, other in [("user", "other"), ["item"] * 2, ["negative"] * 2])
    )
    start, weights, results = torch.randn(4, 30, dim), torch.rand(groups, size), []
    for dtype in (torch.float32, torch.float64):
        leaves = start.to(dtype, copy=True).requires_grad_()
        tables = dict(zip(["user", "item", "a", "b"], leaves, strict=True))
        batch = Batch(weights.to(dtype), Layout(groups * size, size), 0, None, drawn, tables, {})
        loss = 3 * joint_softmax(batch, [PLAIN, joined], temperature)
        loss.backward()
        results.append((loss.item(), leaves.grad.double()))
    assert results[0][0] == pytest.approx(results[1][0], rel=1e-5)
    np.testing.assert_allclose(results[0][1], results[1][1], atol=1e-4 * results[1][1].abs().max() + 1e-9)


def test_distance_correlation():
    torch.manual_seed(0)
    points = torch.randn(2, 3, 40, 5, dtype=torch.float64)
    points[1, 0, 20:] = points[1, 0, :20]
    points[0, 2] = points[0, 2, 0].clone()
    points.requires_grad_()
    found = dependence.distance_correlation(*points)
    found.sum().backward()
    expected, pulls = dependence._correlate_tensors((points @ points.mT).detach())
    assert found[2] == 0 < found[0]
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(points.grad, pulls @ points)
