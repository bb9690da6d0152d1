"""launch/train.sbatch on a real Slurm of two nodes, which the tests run in a network namespace of their own."""

import contextlib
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
    assert_same_run,
    has_checkpoint,
    kill_tree,
    progress_of,
    require_root_and,
    wait_until,
)
from support import ROOT

from distrib.runs.run import Run
from distrib.training import preemption

CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
DefMemPerCPU=100
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
MessageTimeout=60
KillWait=120
ReturnToService=2
PrivateData=nodes
MailProg=/bin/true
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
NodeName=one NodeHostname={host} NodeAddr=127.0.0.1 Port=7001 CPUs=2 RealMemory=20000
NodeName=two NodeHostname={host} NodeAddr=127.0.0.1 Port=7002 CPUs=2 RealMemory=20000
PartitionName=all Nodes=one,two Default=YES State=UP
"""
# Stands in for torchrun where only the script is tested. It says how it was called, and then runs $THEN.
TORCHRUN = """#!/bin/bash
echo "node $SLURM_NODEID has $SLURM_CPUS_ON_NODE CPUs and runs $*"
eval "${THEN:-}"
"""
AS_NOBODY = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"]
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

    def submit(self, flags, *options, user=(), **environment):
        settings = [f"{name}={value}" for name, value in (environment | {"GLOO_SOCKET_IFNAME": "lo"}).items()]
        return self(*settings, *user, "sbatch", "--parsable", *flags, self.folder / "train.sbatch", *options)

    def submit_stand_in(self, flags, *options, **environment):
        """Only the "container" has a torchrun."""
        inside = f"env PATH={self.folder}/bin:/usr/bin:/bin"
        return self.submit(flags, *options, PATH="/usr/bin:/bin", CONTAINER=inside, **environment)

    def state(self, job):
        return self("squeue", "--noheader", "--states=all", f"--jobs={job}", "--format=%T")

    def processes(self):
        pids = subprocess.check_output(["ip", "netns", "pids", self.namespace], text=True).split()
        return [process for process in psutil.process_iter(["name"]) if str(process.pid) in pids]

    def programs(self):
        return [process.info["name"] for process in self.processes()]

    def output(self, job):
        return "".join(path.read_text() for path in self.folder.glob(f"slurm-{job}.out"))

    def run_until(self, job, condition):
        wait_until(lambda: condition() or self.state(job) in ENDED, lambda: self.output(job))
        assert condition(), "\n".join(
            [self.state(job), self.output(job), (self.folder / "daemons.log").read_text()[-3000:]]
        )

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
    require_root_and("slurmctld", "slurmd", "sbatch", "munged", "nsenter", "setpriv")
    namespace, daemons = new_namespace(), []
    # Slurm resolves addresses only where some interface has another than 127.0.0.1.
    subprocess.run(["ip", "-n", namespace, "address", "add", "127.0.0.2/8", "dev", "lo"], check=True)
    # A socket's path must be short.
    with tempfile.TemporaryDirectory(prefix="slurm") as name, open(f"{name}/daemons.log", "w") as log:
        folder = Path(name)
        slurm = Slurm(namespace, folder)
        folder.chmod(0o777)
        shutil.copy(ROOT / "launch" / "train.sbatch", folder)
        (folder / "bin").mkdir()
        (folder / "bin" / "torchrun").write_text(TORCHRUN)
        (folder / "bin" / "torchrun").chmod(0o755)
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


def _rank_of(process):
    with contextlib.suppress(psutil.Error):
        return process.environ().get("RANK")


def test_a_job_restarts_after_a_failure_requeues_on_a_warning_and_finishes(slurm, dataset, ungated, gate, tmp_path):
    out = tmp_path / "a run's $HOME; (1) *"
    job = slurm.submit(["--nodes=2"], f"data={dataset.path}", f"out={out}", *GATED, "parallel=ddp", RESTARTS=1)
    slurm.run_until(job, lambda: has_checkpoint(out))
    next(each for each in slurm.processes() if _rank_of(each) == "1").kill()
    slurm.run_until(job, lambda: "Resuming the fit" in slurm.output(job))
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


def test_array_tasks_share_a_node_and_get_their_own_outputs(slurm):
    grid = {"METHODS": "softmax bpr", "SEEDS": "7 0 9"}
    # From 23.02 on Slurm refuses --oversubscribe beside the script's --exclusive, so the manual must not advise it.
    assert "--oversubscribe" not in (manual := (ROOT / "docs" / "cluster.md").read_text())
    sharing = [re.search(r"--exclusive=\w+", manual)[0], "--cpus-per-task=1", "--mem=1G", "--nodelist=one"]
    together = "touch started-$SLURM_ARRAY_TASK_ID; until [[ -e started-2 && -e started-4 ]]; do sleep 0.1; done"
    job = slurm.submit_stand_in(["--array=2,4", *sharing], "data=d", "out=s3://bucket/grid/", THEN=together, **grid)
    jobs = {
        f"{job}_2": "train data=d out=s3://bucket/grid/softmax-seed9 method=softmax seed=9",
        f"{job}_4": "train data=d out=s3://bucket/grid/bpr-seed0 method=bpr seed=0",
    }
    for given, expected in {
        "evaluate run=grid out=s3://bucket/a.json": "evaluate run=grid/bpr-seed0 out=s3://bucket/bpr-seed0-a.json",
        "evaluate run=grid out=a.json": "evaluate run=grid/bpr-seed0 out=bpr-seed0-a.json",
        "backtest data=d out=tests": "backtest data=d out=tests/bpr-seed0 method=bpr seed=0",
    }.items():
        jobs[slurm.submit_stand_in(["--array=4"], *given.split(), **grid) + "_4"] = expected
    beyond = slurm.submit_stand_in(["--array=6"], "data=d", **grid) + "_6"
    for task, expected in jobs.items():
        slurm.run_to(task, "COMPLETED")
        assert f" -m distrib {expected}\n" in slurm.output(task)
    assert len({re.search(r"--master-port=(\d+)", slurm.output(f"{job}_{task}"))[1] for task in (2, 4)}) == 2
    slurm.run_to(beyond, "FAILED")
    assert "METHODS and SEEDS make --array=0-5" in slurm.output(beyond)


def test_a_user_who_cannot_see_the_nodes_gets_them_whole_and_an_address(slurm):
    assert not slurm(*AS_NOBODY, "sh", "-c", "sinfo --noheader --Node --format=%o || true")
    job = slurm.submit_stand_in(["--nodes=2"], "data=d", user=AS_NOBODY)
    slurm.run_to(job, "COMPLETED")
    assert len(re.findall(r"has 2 CPUs and runs .* --master-addr=127\.0\.0\.\d ", slurm.output(job))) == 2
    assert "MinMemoryNode=0 " in slurm("scontrol", "show", "job", job)


def test_each_failure_costs_one_restart_of_every_node(slurm):
    job = slurm.submit_stand_in(["--nodes=2"], "data=d", THEN="((SLURM_NODEID)) && sleep 1 && exit 1; exec sleep 600")
    slurm.run_to(job, "FAILED")
    output = slurm.output(job)
    assert len(re.findall(r"node 1 .* --max-restarts=0 ", output)) == 3 and "Restart 2 of 2" in output, output
    assert "Requeueing" not in output


def test_a_job_whose_saves_are_slow_is_warned_earlier(slurm, capsys):
    preemption.StopRequest().allow_for(save_seconds=10, pause_seconds=10)
    assert not capsys.readouterr().out
    jobs = []
    for save_seconds in (600, 1200):
        preemption.StopRequest().allow_for(save_seconds, pause_seconds=0)
        then = f"trap 'exit 138' USR1; echo '{capsys.readouterr().out}'; for i in {{1..30}}; do sleep 0.1; done"
        jobs.append(slurm.submit_stand_in(["--time=60"], "data=d", THEN=then))
    slurm.run_to(jobs[0], "COMPLETED")
    slurm.run_until(jobs[1], lambda: "Requeueing" in slurm.output(jobs[1]))
    slurm("scancel", jobs[1])


def test_a_mistake_fails_the_job_without_a_requeue(slurm, gate):
    job = slurm.submit([], "recommend", "run=absent", "out=lists.csv", "device=cpu", RESTARTS=0)
    slurm.run_to(job, "FAILED")
    assert f"popshift: {slurm.folder}/absent does not exist" in slurm.output(job)
    assert "Requeueing" not in slurm.output(job)


def test_the_script_passes_shellcheck():
    if not shutil.which("shellcheck"):
        pytest.skip("needs shellcheck")
    subprocess.run(["shellcheck", ROOT / "launch" / "train.sbatch"], check=True)
