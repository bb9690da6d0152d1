"""What the benchmarks ask of implicit. `peers.run` starts it in implicit's environment."""

import json
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import threadpoolctl
from implicit.cpu.als import AlternatingLeastSquares
from implicit.cpu.bpr import BayesianPersonalizedRanking
from scipy.sparse import csr_matrix

DIM = 64


def bpr_rate(pairs: csr_matrix, iterations: int) -> float:
    """Rows a second, without the set-up before the first iteration."""
    seconds = fit(pairs, "bpr", {"iterations": iterations})
    return pairs.nnz * iterations / seconds[-1]


def fit(pairs: csr_matrix, kind: str, settings: dict[str, Any], save_to: str = "", save_every: int = 0) -> list[float]:
    """Training seconds up to each iteration. Vectors go to SAVE_TO-ITERATION.npz."""
    model_class = {"bpr": BayesianPersonalizedRanking, "als": AlternatingLeastSquares}[kind]
    model, seconds = model_class(factors=DIM, random_state=0, **settings), [0.0]

    def after_iteration(iteration: int, elapsed: float, *_: Any) -> None:
        seconds.append(seconds[-1] + elapsed)
        if save_every and (iteration + 1) % save_every == 0:
            np.savez(f"{save_to}-{iteration + 1}.npz", users=model.user_factors, items=model.item_factors)

    # implicit asks for one BLAS thread while it trains with its own.
    with threadpoolctl.threadpool_limits(1, "blas"):
        model.fit(pairs, show_progress=False, callback=after_iteration)
    return seconds[1:]


def top_k_rate(pairs: csr_matrix, k: int, dim: int = DIM, most_users: int | None = None) -> float:
    """Users a second, for all users with their own items masked, at the better of two BLAS settings."""
    model, users, rates = _fitted(pairs, dim), np.arange(pairs.shape[0])[:most_users], []
    for threads in (1, None):
        with threadpoolctl.threadpool_limits(threads, "blas"):
            start = time.perf_counter()
            for block in np.array_split(users, len(users) // 2000 + 1):
                model.recommend(block, pairs[block], N=k)
            rates.append(len(users) / (time.perf_counter() - start))
    return max(rates)


def latency(pairs: csr_matrix, k: int, dim: int, users: list[int], histories: list[list[int]]) -> dict[str, float]:
    """The median seconds of a known user's list and of a visitor's, at the better of two BLAS settings."""
    model = _fitted(pairs, dim)

    def visitor(items: list[int]) -> None:
        row = csr_matrix((np.ones(len(items), np.float32), items, [0, len(items)]), (1, pairs.shape[1]))
        model.recommend(0, row, N=k, recalculate_user=True)

    def median(call: Any, requests: list[Any], threads: int | None) -> float:
        seconds = []
        with threadpoolctl.threadpool_limits(threads, "blas"):
            for request in requests:
                start = time.perf_counter()
                call(request)
                seconds.append(time.perf_counter() - start)
        return float(np.median(seconds))

    calls: dict[str, tuple[Any, list[Any]]]
    calls = {"user": (lambda user: model.recommend(user, pairs[user], N=k), users), "visitor": (visitor, histories)}
    return {name: min(median(*call, threads) for threads in (1, None)) for name, call in calls.items()}


def _fitted(pairs: csr_matrix, dim: int) -> AlternatingLeastSquares:
    model = AlternatingLeastSquares(factors=dim, iterations=1, random_state=0)
    with threadpoolctl.threadpool_limits(1, "blas"):
        model.fit(pairs, show_progress=False)
    return model


if __name__ == "__main__":
    codes = np.load("pairs.npz")
    matrix = csr_matrix((np.ones(len(codes["users"]), np.float32), (codes["users"], codes["items"])))
    Path("result.json").write_text(json.dumps(globals()[sys.argv[1]](matrix, **json.loads(sys.argv[2]))))
