"""Exact top 20 with seen items masked, in users a second: the CPU's kernel, the tensor form, any GPU, and implicit.

    python -m benchmarks.speed.ranking LOG_OR_RUN [--method NAME] [--users N] [--avx2] [--no-peer]

A log is first trained on for one epoch. The time includes making the users' and items' vectors, and not writing. With
--avx2 every library, implicit's too, is held to AVX2, as on a processor with neither AVX-512 nor VNNI.
"""

import argparse
import os
import statistics
import sys
import time

import numpy as np
import torch

from benchmarks import peers, records
from benchmarks.speed.latency import K, run_of
from distrib import console
from distrib.kernels import forms
from distrib.parallel.world import World
from distrib.ranking.ranker import Ranker, blocks
from distrib.runs.run import Run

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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("--method", default="softmax")
    parser.add_argument("--users", type=int, default=32768, help="for the CPU; a GPU takes all")
    parser.add_argument("--avx2", action="store_true")
    parser.add_argument("--no-peer", action="store_true")
    given = parser.parse_args()
    if given.avx2 and not AVX2.items() <= os.environ.items():
        # The libraries read these when they load.
        os.execve(sys.executable, sys.orig_argv, os.environ | AVX2)
    with run_of(given.data, given.method) as run:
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
