"""Keeps the workers busy until the rows are complete or the time is up."""

import multiprocessing
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

from benchmarks.tables import worker
from benchmarks.tables.options import TableOptions
from benchmarks.tables.progress import Progress
from benchmarks.tables.records import Record, Records, key_of
from distrib.commands.printing import say
from distrib.data.dataset import Dataset
from distrib.errors import UserError


def work(
    rows: Sequence[Progress], datasets: Mapping[str, Dataset], records: Records, options: TableOptions, deadline: float
) -> int:
    """Earlier rows go first, so that a cut leaves whole rows. Returns how many units failed."""
    running: dict[Future, Record] = {}
    started: set[str] = set()
    failures = 0

    def unstarted() -> Iterator[tuple[Progress, Record]]:
        for row in rows:
            for question in row.ready():
                # An ablation and its whole method ask for the same trials.
                if (key := key_of(question)) not in started:
                    started.add(key)
                    yield row, question

    with _workers(options.jobs) as pool:
        while (left := deadline - time.monotonic()) > 0:
            for row, question in islice(unstarted(), options.jobs - len(running)):
                path: Path = datasets[question["data"]].path
                running[pool.submit(worker.answer, question, row.finished_trials(), path, options.device)] = question
            if not running:
                break
            for future in wait(running, min(left, 3600), FIRST_COMPLETED).done:
                question = running.pop(future)
                try:
                    record = future.result()
                except BrokenProcessPool as error:
                    raise UserError("a worker died, perhaps for lack of memory; lower jobs= and run again") from error
                except Exception as error:
                    # One method's fault should not cost the other rows their night.
                    failures += 1
                    say(f"{_name(question)} failed: {type(error).__name__}: {error}")
                else:
                    records.add(record | {"fingerprint": datasets[record["data"]].fingerprint, "jobs": options.jobs})
                    say(f"{_name(question)}: {_outcome(record)}")
    return failures


@contextmanager
def _workers(jobs: int) -> Iterator[ProcessPoolExecutor]:
    others = set(multiprocessing.active_children())
    # CUDA does not survive a fork.
    pool = ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"), worker.start)
    try:
        yield pool
    finally:
        for process in set(multiprocessing.active_children()) - others:
            process.kill()
        pool.shutdown(cancel_futures=True)


def _name(question: Record) -> str:
    unit = f"trial {question['number']}" if question["kind"] == "trial" else f"seed {question['seed']}"
    return f"{question['data']}, {question['method']} on {question['backbone']}, {unit}"


def _outcome(record: Record) -> str:
    if record["kind"] == "run":
        return f"{record['train']['epochs']:.3g} epochs in {record['train']['seconds']:.1f} s"
    return record["state"] if record["score"] is None else f"{record['score']:.4f} on validation"
