"""What a worker process does: one trial or one seed's run at a time, in a folder that it then deletes."""

import contextlib
import dataclasses
import gc
import multiprocessing
import os
import signal
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from benchmarks.tables.records import Record
from distrib.commands.train_options import config_of, train_options
from distrib.jobs.train import train
from distrib.parallel.world import choose_device, join
from distrib.tuning.search import Search, Trial
from distrib.tuning.space import search_space

_KEPT = (
    *(f"{name}@20" for name in ("recall", "ndcg", "precision", "hit_ratio", "ndcg_ideal_k")),
    *(f"preference_{name}@3" for name in ("recall", "precision")),
)


def start() -> None:
    torch.set_num_threads(1)
    # Its own lock is a semaphore, which a worker that is ended would leak.
    tqdm.set_lock(threading.RLock())
    # Ctrl-C is for the parent, which then ends its workers.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_die_with_parent, daemon=True).start()


def answer(question: Record, earlier: list[Trial], dataset: Path, device: str) -> Record:
    given = {"train.workers": 0, "checkpoint.keep": 1} | question["budget"]
    given |= {"method": question["method"], "backbone": question["backbone"]}
    given |= {"data": str(dataset), "device": device, "parallel": "ddp", "refit": False}
    with (
        tempfile.TemporaryDirectory(dir=dataset.parent, ignore_cleanup_errors=True) as scratch,
        open(os.devnull, "w") as silence,
        contextlib.redirect_stdout(silence),
        contextlib.redirect_stderr(silence),
    ):
        if question["kind"] == "trial":
            found = _trial(given | question["changes"], earlier, dataset, Path(scratch))
        else:
            found = _run(given | question["values"] | {"seed": question["seed"], "out": f"{scratch}/run"})
    gc.collect()
    on_gpu = choose_device(device).type == "cuda"
    if on_gpu:
        torch.cuda.empty_cache()
    return question | found | {"device": torch.cuda.get_device_name() if on_gpu else "cpu"}


def _trial(given: dict[str, Any], earlier: list[Trial], dataset: Path, scratch: Path) -> Record:
    options = train_options(given)
    with join(options.device) as world:
        trial = Search(options, search_space(options, config_of(options), given), dataset, scratch).next_trial(
            earlier, world
        )
    return dataclasses.asdict(trial)


def _run(given: dict[str, Any]) -> Record:
    started, cpu_started = time.perf_counter(), time.process_time()
    run = train(train_options(given))
    metrics, splits = run.metrics, run.dataset.splits[1:]
    if metrics["train"]["device"] == "cpu":
        # Workers share the machine, so the time in which this one waited for a core is taken out.
        metrics["train"]["seconds"] *= min(1, (time.process_time() - cpu_started) / (time.perf_counter() - started))
    return {
        "modes": {
            mode: {split: _kept(scores[split]) for split in splits}
            for mode, scores in (metrics.get("modes") or {"default": metrics}).items()
        },
        "traits": metrics.get("traits", {}),
        "train": {name: metrics["train"][name] for name in ("seconds", "epochs", "chosen_epoch", "chosen_score")},
        "dial": run.dial,
    }


def _kept(scores: dict[str, Any]) -> dict[str, list[float | None]]:
    """Each metric's mean over users, and the half-width of its interval."""
    intervals = scores.get("intervals", {})
    return {
        name: [scores[name], round(intervals[name][1] - scores[name], 6) if name in intervals else None]
        for name in _KEPT
        if name in scores
    }


def _die_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
