"""InvCF's step as one would first write it: negatives gathered for each row, dCor on the whole batch, dense Adam."""

import time

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from benchmarks.peers import liked_pairs
from distrib.data.history import History

_DIM, _TEMPERATURE, _LAMBDA2, _WARM_UP_STEPS = 64, 0.2, 0.001, 2


def rows_per_second(history: History, batch_size: int, negatives: int, seconds: float) -> float:
    """With no loader and no masking, which favours it."""
    users, items = (torch.from_numpy(codes).long() for codes in liked_pairs(history))
    user_bins, item_bins = (
        torch.from_numpy(np.unique(counts, return_inverse=True)[1])
        for counts in (history.user_counts, history.item_counts)
    )
    sizes = len(user_bins), len(item_bins), int(user_bins.max()) + 1, int(item_bins.max()) + 1
    tables = torch.nn.ModuleList(torch.nn.Embedding(size, _DIM) for size in sizes)
    optimizer = torch.optim.Adam(tables.parameters())
    steps, start = -_WARM_UP_STEPS, time.perf_counter()
    while steps <= 0 or time.perf_counter() - start < seconds:
        if steps == 0:
            start = time.perf_counter()
        rows = torch.randint(len(users), (batch_size,))
        u, i, j = users[rows], items[rows], torch.randint(history.num_items, (batch_size, negatives))
        u_r, i_r, j_r = tables[0](u), tables[1](i), tables[1](j)
        u_p, i_p, j_p = tables[2](user_bins[u]), tables[3](item_bins[i]), tables[3](item_bins[j])
        other, both_j = torch.randperm(batch_size), torch.cat([j_r, j_p], -1)
        loss = (
            _softmax(u_r, i_r, j_r)
            + _softmax(u_p, i_p, j_p)
            + _softmax(torch.cat([u_r, u_p[other]], -1), torch.cat([i_r, i_p], -1), both_j)
            + _softmax(torch.cat([u_r, u_p], -1), torch.cat([i_r, i_p[other]], -1), both_j)
            + _LAMBDA2 * (_distance_correlation(u_r, u_p) + _distance_correlation(i_r, i_p))
        )
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        steps += 1
    return steps * batch_size / (time.perf_counter() - start)


def _softmax(users: Tensor, items: Tensor, negatives: Tensor) -> Tensor:
    users, items, negatives = (normalize(vectors, dim=-1) for vectors in (users, items, negatives))
    cosines = torch.cat([(users * items).sum(1, keepdim=True), (negatives @ users.unsqueeze(2)).squeeze(2)], 1)
    return -(cosines / _TEMPERATURE).log_softmax(1)[:, 0].mean()


def _distance_correlation(left: Tensor, right: Tensor) -> Tensor:
    def centred(points: Tensor) -> Tensor:
        distances = torch.cdist(points, points)
        return distances - distances.mean(0) - distances.mean(1, keepdim=True) + distances.mean()

    a, b = centred(left), centred(right)
    return ((a * b).mean() / ((a * a).mean() * (b * b).mean()).sqrt()).sqrt()
