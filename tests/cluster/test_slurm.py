"""launch/train.sbatch on a real Slurm of two nodes, which the tests run in a network namespace of their own."""

import json
import os
import re
import shutil
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import psutil
import pytest
from cluster_support import (
    GATED,
    TINY,
    assert_same_run,
    has_checkpoint,
    kill_tree,
    progress_of,
    require_root_and,
    wait_until,
)
from support import ROOT

from distrib.runs.run import Run

CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
MessageTimeout=60
KillWait=120
ReturnToService=2
MailProg=/bin/true
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
NodeName=one NodeHostname={host} NodeAddr=127.0.0.1 Port=7001 CPUs=2
NodeName=two NodeHostname={host} NodeAddr=127.0.0.1 Port=7002 CPUs=2
PartitionName=all Nodes=one,two Default=YES State=UP
"""
ENDED = {"COMPLETED", "FAILED", "CANCELLED"}


class Slurm:
    def __init__(self, namespace, folder):
        self.namespace, self.folder = namespace, folder
        # `ip netns exec` would hide /sys/fs/cgroup, without which slurmd does not start.
        self.prefix = ["nsenter", f"--net=/run/netns/{namespace}", "env", f"SLURM_CONF={folder}/slurm.conf"]

    def __call__(self, *command):
        done = subprocess.run([*self.prefix, *map(str, command)], capture_output=True, text=True, cwd=self.folder)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def submit(self, flags, *options, **environment):
        settings = [f"{name}={value}" for name, value in (environment | {"GLOO_SOCKET_IFNAME": "lo"}).items()]
        return self(*settings, "sbatch", "--parsable", *flags, ROOT / "launch" / "train.sbatch", *options)

    def state(self, job):
        return self("squeue", "--noheader", "--states=all", f"--jobs={job}", "--format=%T")

    def programs(self):
        pids = subprocess.check_output(["ip", "netns", "pids", self.namespace], text=True).split()
        return [process.info["name"] for process in psutil.process_iter(["name"]) if str(process.pid) in pids]

    def output(self, job):
        return "".join(path.read_text() for path in self.folder.glob(f"slurm-{job}.out"))

    def run_until(self, job, condition):
        wait_until(lambda: condition() or self.state(job) in ENDED, lambda: self.output(job))
        assert condition(), (self.state(job), self.output(job), (self.folder / "daemons.log").read_text()[-3000:])

    def restart(self, job):
        """Skips the wait after a requeue, but not the end of the old script, whose exit would fail the new start."""
        wait_until(lambda: "slurmstepd" not in self.programs(), lambda: self.output(job))
        # Slurm revokes a job's credential by the second.
        time.sleep(2)
        self("scontrol", "update", f"JobId={job}", "StartTime=now")

    def run_to(self, job, state):
        self.run_until(job, lambda: self.state(job) == state)


@pytest.fixture(scope="module")
def slurm(new_namespace):
    require_root_and("slurmctld", "slurmd", "sbatch", "munged", "nsenter")
    namespace, daemons = new_namespace(), []
    # Slurm resolves addresses only where some interface has another than 127.0.0.1.
    subprocess.run(["ip", "-n", namespace, "address", "add", "127.0.0.2/8", "dev", "lo"], check=True)
    # A socket's path must be short.
    with tempfile.TemporaryDirectory(prefix="slurm") as name, open(f"{name}/daemons.log", "w") as log:
        folder = Path(name)
        slurm = Slurm(namespace, folder)
        (folder / "slurm.conf").write_text(CONFIG.format(host=socket.gethostname().partition(".")[0], folder=folder))
        (folder / "munge.key").write_bytes(os.urandom(128))
        munge = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed", "log")]

        def start(*command):
            daemons.append(subprocess.Popen([*slurm.prefix, *command], stdout=log, stderr=log))

        try:
            start("munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *munge)
            wait_until((folder / "munge.socket").exists, (folder / "daemons.log").read_text)
            start("slurmctld", "-D")
            start("slurmd", "-D", "-N", "one")
            start("slurmd", "-D", "-N", "two")
            wait_until(
                lambda: slurm("sinfo", "--noheader", "--format=%D %T") == "2 idle", (folder / "daemons.log").read_text
            )
            yield slurm
            slurm("scancel", "--user=root", "--signal=KILL", "--full", "--quiet")
        finally:
            for daemon in reversed(daemons):
                kill_tree(daemon.pid)
                daemon.wait()


def test_a_warned_job_saves_requeues_and_finishes(slurm, dataset, ungated, gate, tmp_path):
    out = tmp_path / "a run's $HOME; (1) *"
    job = slurm.submit(["--nodes=2"], f"data={dataset.path}", f"out={out}", *GATED, "parallel=ddp")
    slurm.run_until(job, lambda: has_checkpoint(out))
    # To the script alone, as the warning before the time limit is.
    slurm("scancel", "--batch", "--signal=USR1", job)
    slurm.run_to(job, "PENDING")
    step = progress_of(out)["step"]
    assert f"SIGUSR1: saved step {step} of the fit" in slurm.output(job), slurm.output(job)
    gate.unlink()
    slurm.restart(job)
    slurm.run_to(job, "COMPLETED")
    assert f"Resuming the fit from step {step}." in slurm.output(job)
    assert Run(out).metrics["train"]["ranks"] == 2
    assert_same_run(out, ungated, exactly=False)


def test_a_signal_at_start_up_requeues_and_a_cancelled_job_saves(slurm, dataset, gate, tmp_path):
    job = slurm.submit([], f"data={dataset.path}", f"out={tmp_path / 'run'}", *GATED)
    slurm.run_until(job, lambda: "torchrun" in slurm.programs())
    # To the step alone, as when a preempted job's grace time begins.
    slurm("scancel", "--signal=USR1", job)
    slurm.run_to(job, "PENDING")
    slurm.restart(job)
    slurm.run_until(job, lambda: has_checkpoint(tmp_path / "run"))
    slurm("scancel", job)
    slurm.run_to(job, "CANCELLED")
    assert f"saved step {progress_of(tmp_path / 'run')['step']} of the fit" in slurm.output(job), slurm.output(job)
    assert slurm.output(job).count("Requeueing") == 1


def test_array_tasks_share_a_node_and_can_be_evaluated(slurm, dataset, undisturbed, gate, tmp_path):
    grid, options = {"METHODS": "softmax bpr", "SEEDS": "7 0 9"}, [each for each in TINY if each != "method=bpr"]
    flags = ["--array=2,4", "--nodelist=one"]
    job = slurm.submit(flags, f"data={dataset.path}", f"out={tmp_path / 'grid'}", *options, **grid)
    for task in (2, 4):
        slurm.run_to(f"{job}_{task}", "COMPLETED")
    assert len({re.search(r"meeting at (\S+)", slurm.output(f"{job}_{task}"))[1] for task in (2, 4)}) == 2
    assert sorted(path.name for path in (tmp_path / "grid").iterdir()) == ["bpr-seed0", "softmax-seed9"]
    other = Run(tmp_path / "grid" / "softmax-seed9").options
    assert (other.method.name, other.seed) == ("softmax", 9)
    assert_same_run(tmp_path / "grid" / "bpr-seed0", undisturbed)

    arguments = ["evaluate", f"run={tmp_path / 'grid'}", f"out={tmp_path / 'scores.json'}", "k=[5,20]", "device=cpu"]
    job = slurm.submit(["--array=4,6"], *arguments, **grid)
    slurm.run_to(f"{job}_4", "COMPLETED")
    scores = json.loads((tmp_path / "bpr-seed0-scores.json").read_text())["test"]
    assert scores["ndcg@20"] == undisturbed.metrics["test"]["ndcg@20"] and "ndcg@5" in scores
    slurm.run_to(f"{job}_6", "FAILED")
    assert "METHODS and SEEDS make --array=0-5" in slurm.output(f"{job}_6")


def test_a_mistake_fails_the_job_without_a_requeue(slurm, gate):
    job = slurm.submit([], "recommend", "run=absent", "out=lists.csv", "device=cpu", RESTARTS=0)
    slurm.run_to(job, "FAILED")
    assert f"popshift: {slurm.folder}/absent does not exist" in slurm.output(job)
    assert "Requeueing" not in slurm.output(job)


def test_the_script_passes_shellcheck():
    if not shutil.which("shellcheck"):
        pytest.skip("needs shellcheck")
    subprocess.run(["shellcheck", ROOT / "launch" / "train.sbatch"], check=True)
