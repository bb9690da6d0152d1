"""Under the real launcher: restarts, signals, mistakes, and two nodes."""

import os
import signal
import subprocess
import sys

import psutil
import pytest
from cluster_support import GATED, PATIENCE, assert_same_run, has_checkpoint, kill_tree, progress_of, wait_until
from support import ROOT, popshift, start_ranks

ALONE = ["--nproc_per_node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]

# NCCL's shutdown waits for peers that are inside a collective. On the first rank, aborting hangs too.
FAILING_AS_UNDER_NCCL = """
import time
import torch.distributed as dist
from distrib.parallel import world

dist.destroy_process_group = lambda *group: time.sleep(1e6)
with world.join("cpu") as joined:
    joined.gather(None)
    if joined.is_first:
        world._ABORT_SECONDS = 0.5
        dist.ProcessGroup.abort = lambda group: time.sleep(1e6)
    raise MemoryError("this rank's own fault")
"""


class Launcher:
    def __init__(self, log, flags, options, prefix=()):
        self._log = log
        program = [*prefix, sys.executable, "-m", "torch.distributed.run", *flags, ROOT / "launch" / "train.py"]
        with open(log, "w") as output:
            self.process = subprocess.Popen([*program, *options], stdout=output, stderr=output)

    @property
    def output(self):
        return self._log.read_text()

    def ranks(self):
        return psutil.Process(self.process.pid).children()

    def run_until(self, condition):
        wait_until(lambda: condition() or self.process.poll() is not None, lambda: self.output)
        assert condition(), self.output

    def wait(self):
        return self.process.wait(PATIENCE)


@pytest.fixture
def launch(tmp_path, gate):
    launchers = []

    def start(*arguments):
        launchers.append(Launcher(tmp_path / f"launcher-{len(launchers)}.log", *arguments))
        return launchers[-1]

    yield start
    for launcher in launchers:
        if launcher.process.poll() is None:
            kill_tree(launcher.process.pid)
            launcher.wait()


def test_a_killed_rank_is_restarted_and_a_signalled_launcher_saves(dataset, ungated, gate, launch, tmp_path):
    options = [f"data={dataset.path}", f"out={tmp_path / 'run'}", *GATED, "parallel=ddp", "overwrite=true"]
    launcher = launch([*ALONE, "--max-restarts=1"], options)
    launcher.run_until(lambda: has_checkpoint(tmp_path / "run"))
    launcher.ranks()[1].kill()
    launcher.run_until(lambda: "Resuming the fit" in launcher.output)
    ranks = launcher.ranks()
    launcher.process.send_signal(signal.SIGTERM)
    assert launcher.wait() != 0 and not any(rank.is_running() for rank in ranks)
    assert f"SIGTERM: saved step {progress_of(tmp_path / 'run')['step']} of the fit" in launcher.output
    gate.unlink()
    popshift("train", *options)
    assert_same_run(tmp_path / "run", ungated, exactly=False)


def test_a_mistake_is_one_line_and_stops_every_rank(launch, tmp_path):
    launcher = launch(ALONE, [f"data={tmp_path / 'absent.csv'}", f"out={tmp_path / 'run'}", "device=cpu"])
    launcher.run_until(lambda: len(launcher.ranks()) == 2)
    ranks = launcher.ranks()
    assert launcher.wait() != 0 and not any(rank.is_running() for rank in ranks)
    said = [line for line in launcher.output.splitlines() if line.startswith("popshift")]
    assert len(said) == 1 and "absent.csv" in said[0], launcher.output
    assert str(ROOT / "distrib") + os.sep not in launcher.output
    assert not (tmp_path / "run").exists()


def test_a_failing_rank_exits_without_waiting_for_the_others():
    ranks = start_ranks(2, ["-c", FAILING_AS_UNDER_NCCL], stderr=subprocess.PIPE, text=True)
    try:
        errors = [rank.communicate(timeout=120)[1] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert [rank.returncode for rank in ranks] == [1, 1]
    assert all("MemoryError: this rank's own fault" in said for said in errors)
    assert ["Timeout" in said for said in errors] == [True, False]


@pytest.mark.sharded
def test_two_nodes_of_two_ranks_survive_the_loss_of_one(dataset, ungated, gate, launch, new_namespace, tmp_path):
    nodes = [new_namespace(), new_namespace()]
    wire = ["link", "add", "name", "wire", "type", "veth", "peer", "name", "wire", "netns", nodes[1]]
    subprocess.run(["ip", "-n", nodes[0], *wire], check=True)
    for number, node in enumerate(nodes):
        subprocess.run(["ip", "-n", node, "address", "add", f"10.77.0.{number + 1}/24", "dev", "wire"], check=True)
        subprocess.run(["ip", "-n", node, "link", "set", "wire", "up"], check=True)

    def start(number):
        flags = ["--nnodes=2", "--nproc_per_node=2", f"--node-rank={number}", "--master-addr=10.77.0.1"]
        options = [f"data={dataset.path}", f"out={tmp_path / 'run'}", *GATED, "parallel=sharded"]
        prefix = ["ip", "netns", "exec", nodes[number], "env", "GLOO_SOCKET_IFNAME=wire"]
        return launch([*flags, "--max-restarts=1"], options, prefix)

    first, second = start(0), start(1)
    first.run_until(lambda: has_checkpoint(tmp_path / "run"))
    kill_tree(second.process.pid)
    gate.unlink()
    assert (start(1).wait(), first.wait()) == (0, 0), first.output
    assert "parallel=sharded, 4 ranks" in first.output and "Resuming the fit" in first.output
    assert_same_run(tmp_path / "run", ungated, exactly=False)
