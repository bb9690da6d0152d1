"""Times a command with each trick of the CPU's kernels, and with what a library offers in its place.

Usage: python -m benchmarks.speed.tricks LOG [--only TRICK…] [--repeats 3]

A trick stays only while it saves a tenth of some command. It needs an idle machine.
"""

import argparse
import os
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

RECORD = "tricks"


def with_blas() -> None:
    """The routine that `np.dot` calls in a kernel. `np.dot` itself takes no part of a wider matrix."""
    import numpy as np
    from numba import types
    from numba.extending import register_jitable

    from distrib.kernels.cpu import matrices

    gemm: Any = types.ExternalFunction("numba_xxgemm", types.intc(*[types.char] * 3, *[types.intp] * 11))
    singles, doubles = np.array([0, 1], np.float32), np.array([0, 1], np.float64)

    @register_jitable
    def start(matrix: Any) -> int:
        return np.intp(matrix[0].ctypes.data) + matrix[1] * matrix[0].strides[0]

    @register_jitable
    def multiply(product: Any, left: Any, right: Any, shape: Any, is_transposed: bool, adds: bool) -> None:
        size, columns = product[0].itemsize, product[0].shape[1]
        zero = np.intp(singles.ctypes.data if size == 4 else doubles.ctypes.data)
        # BLAS counts by columns, so it makes the transposed product.
        form = ord("s") if size == 4 else ord("d"), ord("n"), ord("t") if is_transposed else ord("n")
        factors = start(right), right[0].shape[1], start(left), left[0].shape[1]
        gemm(*form, columns, *shape, zero + size, *factors, zero + size * adds, start(product), columns)

    matrices.multiply = multiply  # type: ignore[assignment]


def without_forking() -> None:
    from distrib.kernels.cpu import ahead

    ahead._may_fork = lambda: False


def with_numbas_cache() -> None:
    from numba.core.caching import FunctionCache

    from distrib.kernels.cpu import kernel_cache

    kernel_cache.KernelCache = FunctionCache  # type: ignore[misc, assignment]


class Trick(NamedTuple):
    turn_off: Callable[[], None]
    commands: list[str]
    clock: str  # "processor" time, on one thread, or "wall" time
    is_first: bool = False  # nothing is compiled yet


# No rows are held out, so that it is all steps.
_FIT = "train data=dataset out=out train.epochs=1000"
TRICKS = {
    "product": Trick(
        with_blas, [f"{_FIT} train.max_steps=3000 method=invcf method.in_batch=true train.group_size=32"], "processor"
    ),
    "fork": Trick(without_forking, ["train data=LOG out=out"], "wall", is_first=True),
    "cache": Trick(with_numbas_cache, ["recommend run=run out=out"], "processor"),
}
# These change what is compiled, or where it is kept.
_WITH_OWN_KERNELS = ("with_blas", "with_numbas_cache")


def seconds(command: Sequence[str], folder: Path, kernels: Path, clock: str, turn_off: str | None = None) -> float:
    """Of one command in a fresh process."""
    # As the command line does, it keeps the garbage collector away from what the change imports.
    change = f"import gc, benchmarks.speed.tricks as t; gc.disable(); t.{turn_off}(); gc.freeze(); gc.enable(); "
    code = f"import distrib; {change if turn_off else ''}from distrib.cli import main; main()"
    variables = {"NUMBA_CACHE_DIR": str(kernels), "PYTHONPATH": str(Path(__file__).parents[2])}
    variables |= {"OMP_NUM_THREADS": "1"} if clock == "processor" else {}

    def now() -> float:
        return time.perf_counter() if clock == "wall" else sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    shutil.rmtree(folder / "out", ignore_errors=True)
    started = now()
    program = [sys.executable, "-c", code, *command]
    subprocess.run(program, cwd=folder, env=os.environ | variables, check=True, stdout=subprocess.DEVNULL)
    return now() - started


def measure(trick: Trick, text: str, log: Path, folder: Path, repeats: int) -> dict[str, Any]:
    command = [word.replace("=LOG", f"={log}") for word in text.split()]
    found: dict[str | None, list[float]] = {None: [], trick.turn_off.__name__: []}
    for repeat in range(0 if trick.is_first else -1, repeats):
        for change, times in found.items():
            kept = folder / f"kernels-{change if change in _WITH_OWN_KERNELS else None}"
            kernels = Path(tempfile.mkdtemp(dir=folder)) if trick.is_first else kept
            # The round before the first only compiles.
            shortened = ["train.max_steps=1" if repeat < 0 and "max_steps" in word else word for word in command]
            times.append(seconds(shortened, folder, kernels, trick.clock, change))
    on, off = (round(statistics.median(times[-repeats:]), 2) for times in found.values())
    figures = {"seconds_on": on, "seconds_off": off, "saved": round(1 - on / off, 3)}
    return {"command": text, "log": log.name, "clock": trick.clock, "repeats": repeats} | figures


def main() -> None:
    from benchmarks import records

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("log", type=lambda text: Path(text).resolve())
    parser.add_argument("--only", nargs="+", choices=TRICKS, default=TRICKS)
    parser.add_argument("--repeats", type=int, default=3, help="runs each way, of which the median counts")
    given = parser.parse_args()
    inputs = {"data=dataset": ["prepare", f"input={given.log}", "out=dataset", "split=none"]}
    inputs["run=run"] = ["train", f"data={given.log}", "out=run"]
    with tempfile.TemporaryDirectory() as scratch:
        for word, command in inputs.items():
            if any(word in text for name in given.only for text in TRICKS[name].commands):
                seconds(command, Path(scratch), Path(scratch, "kernels-None"), "processor")
        for name in given.only:
            trick = TRICKS[name]
            found = [measure(trick, text, given.log, Path(scratch), given.repeats) for text in trick.commands]
            print(name, *found, sep="\n  ", flush=True)
            records.save(RECORD, records.load(RECORD) | {name: found})


if __name__ == "__main__":
    main()
