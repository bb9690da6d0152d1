"""The CPU kernels against the tensor code that a GPU runs."""

import torch

from distrib.models import dependence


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
