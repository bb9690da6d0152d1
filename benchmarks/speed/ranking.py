"""Exact top 20 with seen items masked, in users a second: the CPU's kernel, the tensor form, any GPU, and implicit.

    python -m benchmarks.speed.ranking LOG_OR_RUN [--method NAME] [--users N] [--avx2] [--no-peer] [--host]

A log is first trained on for one epoch. The time includes making the users' and items' vectors, and not writing. With
--avx2 every library, implicit's too, is held to AVX2, as on a processor with neither AVX-512 nor VNNI.

--host needs no GPU. It ranks a block of users as a GPU would, and measures the CPU time outside PyTorch and the
number of operations that the host would launch.
"""

import argparse
import ctypes
import os
import statistics
import sys
import time
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks import peers, records
from benchmarks.speed.latency import K, run_of
from distrib import console
from distrib.kernels import forms, strongest
from distrib.parallel.world import World
from distrib.ranking import ranker as ranking
from distrib.ranking import topk
from distrib.ranking.ranker import Ranker, blocks
from distrib.runs.run import Run

# Assumed, for every operation, though some are only views.
_LAUNCH_SECONDS = 10e-6
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
AVX2 = {
    "NUMBA_CPU_NAME": "haswell",
    "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma,+bmi,+bmi2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "OPENBLAS_CORETYPE": "Haswell",
}


def rate(run: Run, device: str, kernels: str, most_users: int | None) -> float:
    """The median of three passes, the first of which may compile."""
    with forms.chosen(kernels):
        scorer, rates = run.scorer("served", World(torch.device(device))), []
        users = np.arange(scorer.history.num_users)[:most_users]
        for _ in range(3):
            start = time.perf_counter()
            ranker = Ranker(scorer).dialed(run.dial)
            for block in blocks(len(users), K):
                ranker.top(users[block], K, run.dataset.splits)
            rates.append(len(users) / (time.perf_counter() - start))
    return statistics.median(rates)


class _Calls(TorchFunctionMode):
    """This thread's time inside PyTorch."""

    seconds = 0.0

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        start = time.thread_time()
        result = function(*arguments, **keywords or {})
        self.seconds += time.thread_time() - start
        return result


class _Operations(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        self.count += 1
        return function(*arguments, **keywords or {})


def host_part(run: Run, most_users: int) -> dict[str, float]:
    """Of the tensor forms, cut into a GPU's tiles. It is the second block's, as the first warms up. Linux only."""
    # As a GPU's allocator does, it keeps what is freed. Unmapping gigabytes would count as the host's time.
    for setting in (_M_MMAP_MAX, 0), (_M_TRIM_THRESHOLD, -1):
        ctypes.CDLL(None).mallopt(*setting)
    with (
        forms.chosen("tensor"),
        patch.dict(topk.TILE_SCORES, cpu=topk.TILE_SCORES["cuda"]),
        patch.dict(strongest._FLOATS_AT_ONCE, cpu=strongest._FLOATS_AT_ONCE["cuda"]),
        patch.object(ranking, "_USERS_FOR_A_THREAD", most_users),
    ):
        ranker = Ranker(run.scorer("served", World(torch.device("cpu")))).dialed(run.dial)
        count = next(blocks(min(ranker.history.num_users // 2, most_users), K)).stop
        for users in np.arange(2 * count).reshape(2, count):
            with _Calls() as calls, _Operations() as operations:
                start = time.thread_time()
                ranker.top(users, K, run.dataset.splits)
                seconds = time.thread_time() - start - calls.seconds
    rate = count / (seconds + operations.count * _LAUNCH_SECONDS)
    return {
        "users": count,
        "milliseconds": 1e3 * seconds,
        "operations": operations.count,
        "users_per_second": rate,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("--method", default="softmax")
    parser.add_argument("--users", type=int, default=32768, help="for the CPU; a GPU takes all")
    parser.add_argument("--avx2", action="store_true")
    parser.add_argument("--no-peer", action="store_true")
    parser.add_argument("--host", action="store_true")
    given = parser.parse_args()
    if given.avx2 and not AVX2.items() <= os.environ.items():
        # The libraries read these when they load.
        os.execve(sys.executable, sys.orig_argv, os.environ | AVX2)
    with run_of(given.data, given.method) as run:
        if given.host:
            records.save(f"ranking-{run.options.method.name}-host", figures := host_part(run, given.users))
            print(console.table(list(figures), [[f"{value:,.0f}" for value in figures.values()]]))
            return
        rates = {
            "kernel": rate(run, "cpu", "auto", given.users),
            "tensors": rate(run, "cpu", "tensor", given.users // 8),
        }
        if torch.cuda.is_available():
            rates[torch.cuda.get_device_name()] = rate(run, "cuda", "auto", None)
        history, method = run.model("served").history, run.options.method
        sizes = {"users": history.num_users, "items": history.num_items, "dim": method.dim}  # type: ignore[attr-defined]
        if not given.no_peer:
            settings = {"k": K, "dim": sizes["dim"], "most_users": given.users}
            rates["implicit"] = peers.run("implicit", "top_k_rate", history, **settings)
    records.save(f"ranking-{method.name}{'-avx2' * given.avx2}", sizes | {"users_per_second": rates})
    rows = [[name, f"{value:,.0f}", f"{rates['kernel'] / value:.2f}"] for name, value in rates.items()]
    print(console.table([method.name, "Users/s", "The kernel's times as fast"], rows))


if __name__ == "__main__":
    main()
