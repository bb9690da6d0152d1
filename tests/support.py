"""Ways to run popshift and to compare what it stored."""

import functools
import json
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import tempfile
from multiprocessing import forkserver
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from distrib import cli
from distrib.errors import UserError
from distrib.parallel.world import World
from distrib.runs.run import Run
from distrib.runs.weights import StoredWeights

ROOT = Path(__file__).parent.parent
TASTES = 5
PATIENCE = 600


def all_histories(history):
    return history.of_users(np.arange(history.num_users))


def small_log(path, users=401, items=199, rows=9000, seed=0):
    """User `uN` mostly picks items `iM` with M ≡ N (mod TASTES), and low M more often."""
    random = np.random.default_rng(seed)
    user = random.integers(users, size=rows)
    taste = np.where(random.random(rows) < 0.85, user, random.integers(TASTES, size=rows)) % TASTES
    item = ((random.random(rows) ** 1.5 * (items / TASTES)).astype(int) * TASTES + taste) % items
    columns = {
        "user_id": [f"u{code}" for code in user],
        "item_id": [f"i{code}" for code in item],
        "rating": random.choice([2.0, 4.0, 5.0], rows, p=[0.1, 0.3, 0.6]),
        "timestamp": 1_700_000_000 + np.sort(random.integers(10**7, size=rows)),
    }
    pq.write_table(pa.table(columns), path)
    return path


def popshift(*arguments):
    """A command in this process; a user's mistake raises UserError."""
    cli.dispatch([str(argument) for argument in arguments])


def train(data, out, *arguments):
    popshift("train", f"data={getattr(data, 'path', data)}", f"out={out}", "device=cpu", *arguments)
    return Run(Path(out))


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _rank_variables(count):
    """Each rank's environment, with what torchrun would add."""
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count}
    shared |= {"OMP_NUM_THREADS": 1, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    own = [shared | {"RANK": rank, "LOCAL_RANK": rank} for rank in range(count)]
    return [os.environ | {key: str(value) for key, value in each.items()} for each in own]


def start_ranks(count, program, **popen):
    """Starts `python PROGRAM…` on each rank, without torchrun's start-up time."""
    return [subprocess.Popen([sys.executable, *map(str, program)], env=own, **popen) for own in _rank_variables(count)]


@functools.cache
def _fork_server(number):
    server = forkserver.ForkServer()
    server.set_forkserver_preload(["warm_rank"])
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(ROOT / "tests"), prepend=os.pathsep)
        patch.setenv("OMP_NUM_THREADS", "1")
        patch.setenv("PYTHONHASHSEED", str(number + 1))
        server.ensure_running()
    return server


def _forked_rank(rank, *job):
    """Odd ranks come from a server of their own, so that ranks order their sets differently, as real ones do."""
    process = multiprocessing.get_context("forkserver").Process(target=_rank, args=(rank, *job), daemon=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(forkserver, "connect_to_new_process", _fork_server(rank % 2).connect_to_new_process)
        process.start()
    return process


class Ranks:
    """One command on `count` ranks. `before` is called first on each, with its rank."""

    def __init__(self, count, arguments, *faults, before=None):
        self._folder = tempfile.TemporaryDirectory()
        job = [str(argument) for argument in arguments], self._folder.name, faults, before
        self.processes = [_forked_rank(rank, own, *job) for rank, own in enumerate(_rank_variables(count))]

    def wait(self, *ranks, timeout=PATIENCE):
        """The exit codes of those ranks, or of all. Any others are then killed."""
        awaited = [self.processes[rank] for rank in ranks] or self.processes
        for process in awaited:
            process.join(timeout)
        codes = [process.exitcode for process in awaited]
        for process in self.processes:
            process.kill()
            process.join()
        return codes

    @property
    def output(self):
        return "".join(path.read_text() for path in sorted(Path(self._folder.name).iterdir()))


def _rank(rank, environment, arguments, folder, faults, before):
    os.environ.clear()
    os.environ.update(environment)
    with open(Path(folder) / str(rank), "w") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    sys.stdout.reconfigure(line_buffering=True)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    cli.FIRST_RANK_GRACE_SECONDS = 0.5
    for fault in faults:
        if fault.rank == rank:
            fault.plant()
    if before:
        before(rank)
    cli.main(arguments)


def on_ranks(count, commands, timeout=PATIENCE):
    """Runs the commands in turn on one set of real ranks. Returns each one's UserError message, or None."""
    with tempfile.TemporaryDirectory() as folder:
        ranks = Ranks(count, [], before=functools.partial(_in_turn, commands, Path(folder)))
        assert ranks.wait(timeout=timeout) == [0] * count, ranks.output
        errors = [json.loads(Path(folder, str(rank)).read_text()) for rank in range(count)]
    assert all(each == errors[0] for each in errors), errors
    return errors[0]


def _in_turn(commands, folder, rank):
    torch.distributed.init_process_group("gloo")
    errors = []
    for command in commands:
        try:
            popshift(*command)
            errors.append(None)
        except UserError as error:
            errors.append(str(error))
        torch.distributed.barrier()
    (folder / str(rank)).write_text(json.dumps(errors))
    torch.distributed.destroy_process_group()
    sys.exit(0)


def stored(folder):
    """A checkpoint's whole arrays by name: TABLE.weights, TABLE.accumulators, and the dense state."""
    weights = StoredWeights(Path(folder), World(torch.device("cpu")))
    return weights.dense_arrays() | {
        f"{table}.{kind}": weights.array(table, kind, np.arange(num_rows))
        for table, (num_rows, _) in weights.shapes.items()
        for kind in ("weights", "accumulators")
    }


def last_checkpoint(run, phase="fit"):
    return max((Path(getattr(run, "path", run)) / "checkpoints").glob(f"{phase}-*"))


def assert_same_weights(left, right, exactly=False):
    """Of two checkpoint folders: weights within 1e-4 and accumulators within a relative 1e-3, or bit for bit."""
    left, right = stored(left), stored(right)
    assert left.keys() == right.keys()
    for name in left:
        if exactly:
            np.testing.assert_array_equal(left[name], right[name], err_msg=name)
        elif name.endswith("accumulators"):
            # Where a row's gradients all but cancel, what is left is the rounding of its much larger terms.
            floor = 1e-20 + 1e-10 * left[name].max(initial=0)
            np.testing.assert_allclose(left[name], right[name], rtol=1e-3, atol=floor, err_msg=name)
        else:
            np.testing.assert_allclose(left[name], right[name], rtol=0, atol=1e-4, err_msg=name)
