"""One rank of one point of `benchmarks.scaling`. It reads FOLDER/job.json; the first writes FOLDER/measured.json."""

import importlib
import itertools
import re
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.scaling.launch import keep_to_threads
from benchmarks.scaling.split import PARTS, split_steps
from distrib import files, options
from distrib.commands.train_options import train_options
from distrib.data.dataset import Dataset
from distrib.data.history import History
from distrib.data.stream import open_stream
from distrib.evaluation.metrics import K
from distrib.jobs import settings
from distrib.models.model import Model
from distrib.parallel.world import World, join
from distrib.ranking.ranker import Ranker
from distrib.ranking.scorer import Scorer
from distrib.runs.options import TrainOptions
from distrib.training import loader
from distrib.training.learner import Learner
from distrib.training.loop import Loop, Phase

_WARM_UP_STEPS, _MOST_SPLIT_STEPS = 5, 100
_RANKED_USERS = 256


class Peaks:
    """The most memory in use during each named block: resident on the CPU, or allocated on a GPU."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.bytes: dict[str, int] = {}

    @contextmanager
    def during(self, name: str) -> Iterator[None]:
        if self._device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(self._device)
            yield
            self.bytes[name] = torch.cuda.max_memory_allocated(self._device)
        else:
            # Sets the kernel's high-water mark to what is resident now.
            Path("/proc/self/clear_refs").write_text("5")
            yield
            self.bytes[name] = 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def measure(given: TrainOptions, steps: int, folder: Path, world: World) -> dict[str, Any]:
    peaks = Peaks(world.device)
    if given.parallel == "sharded":
        # TorchRec's code belongs to the idle process, not to the model.
        importlib.import_module("distrib.parallel.sharded")
    with peaks.during("idle"):
        history = History(Dataset(Path(str(given.data))), ["train"])
    # A rank has the same threads at every point, although few ranks leave cores to spare.
    workers = given.train.workers or int(world.device.type == "cuda")
    given = TrainOptions.from_flat(given.flat() | settings.derive(given, history) | {"train.workers": workers})
    model, layout = Model(given.method, given.backbone, history, given.seed), settings.layout_of(given)
    groups = layout.share(world.rank, world.size)
    stream = open_stream(history, given.train.order, layout, groups, given.seed, model.method.reads_times)

    def warm_up(learner: Learner) -> None:
        # A cost that is paid once would be the same at every point, and so flatter the speed-up.
        for rows in stream.steps(0, _WARM_UP_STEPS):
            learner.step(learner.inputs_for(rows))

    with peaks.during("saving"):
        learner = Learner(model, given.parallel, world)
        phase = Phase("fit", folder, given, learner, stream, steps, warm_start=warm_up)
        seconds = Loop(phase).run().progress.seconds
    count = min(steps, _MOST_SPLIT_STEPS)
    batches = loader.prefetch(stream.steps(steps, steps + count + 1), learner.inputs_for, workers, world.device)
    with peaks.during("training"), closing(batches):
        # The first step pays for the loader's start, and brings the ranks level.
        split_steps(learner, itertools.islice(batches, 1))
        ledger = split_steps(learner, batches)
    with peaks.during("ranking"):
        users = np.arange(min(_RANKED_USERS, history.num_users))
        Ranker(Scorer(model, learner.tables, world, None)).top(users, K, history.splits)
    tables = sum(shard.weights.nbytes + shard.accumulators.nbytes for shard in learner.tables.shards.values())
    sizes = {"sent": ledger.sent_bytes / count, "tables": tables, **peaks.bytes}
    parts = world.sum(np.array([ledger.seconds[part] for part in PARTS])) / world.size / count
    return {
        "device": torch.cuda.get_device_name(world.device) if world.device.type == "cuda" else "CPU",
        "rows_per_second": stream.rows_before(steps) / seconds,
        "step_seconds": seconds / steps,
        "part_seconds": dict(zip(PARTS, parts.tolist(), strict=True)),
        "collectives": ledger.collectives / count,
        "bytes": dict(zip(sizes, world.max(np.array([*sizes.values()], float)).tolist(), strict=True)),
    }


def main(folder: Path) -> None:
    job = files.read_json(folder / "job.json")
    given = train_options(options.split_arguments(job["train"]))
    with join(given.device, given.train.timeout) as world:
        measured = measure(given, job["steps"], folder, world)
        world.on_first(lambda: files.write_json(folder / "measured.json", measured))


if __name__ == "__main__":
    keep_to_threads()
    main(Path(sys.argv[1]))
