"""Ways to run popshift and to compare what it stored."""

import json
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

from distrib import cli
from distrib.parallel.world import World
from distrib.runs.run import Run
from distrib.runs.weights import StoredWeights

ROOT = Path(__file__).parent.parent
TASTES = 5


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


def start_ranks(count, program, **popen):
    """Starts `python PROGRAM…` on each rank with torchrun's variables, without its start-up time."""
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count}
    shared |= {"OMP_NUM_THREADS": 1, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    return [
        subprocess.Popen(
            [sys.executable, *map(str, program)],
            env=os.environ | {key: str(value) for key, value in (shared | {"RANK": rank, "LOCAL_RANK": rank}).items()},
            **popen,
        )
        for rank in range(count)
    ]


def on_ranks(count, commands, timeout=600, backend="gloo"):
    """Runs the commands in turn on one set of real ranks. Returns each one's UserError message, or None."""
    with tempfile.TemporaryDirectory() as folder, open(Path(folder) / "output", "w+") as output:
        plan = Path(folder) / "commands.json"
        plan.write_text(json.dumps([[str(argument) for argument in command] for command in commands]))
        processes = start_ranks(count, [ROOT / "tests" / "rank_main.py", plan, backend], stdout=output, stderr=output)
        try:
            codes = [process.wait(timeout) for process in processes]
        finally:
            for process in processes:
                process.kill()
        output.seek(0)
        assert codes == [0] * count, output.read()
        errors = [json.loads(plan.with_suffix(f".{rank}").read_text()) for rank in range(count)]
    assert all(each == errors[0] for each in errors), errors
    return errors[0]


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
