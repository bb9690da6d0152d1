"""Starts ranks on this machine, or on the nodes of the Slurm job that this process is the script of."""

import math
import os
import socket
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from distrib.errors import UserError

_ROOT = Path(__file__).parents[2]


@dataclass(frozen=True)
class Cluster:
    nodes: list[str]  # this one first
    ranks_per_node: int
    on_gpus: bool

    def spread(self, ranks: int) -> tuple[int, int]:
        """The fewest nodes that hold them, and the ranks on each. Ranks may share a core, but not a GPU."""
        nodes = min(math.ceil(ranks / self.ranks_per_node), len(self.nodes))
        if self.on_gpus and ranks > nodes * self.ranks_per_node:
            raise UserError(f"{ranks} ranks need as many GPUs, and there are {nodes * self.ranks_per_node}")
        if ranks % nodes:
            raise UserError(f"{ranks} ranks do not divide among {nodes} nodes; change ranks= or ranks_per_node=")
        return nodes, ranks // nodes

    def run(self, ranks: int, threads: int, module: str, argument: str) -> int:
        """Runs `python -m MODULE ARGUMENT` on each rank, and returns the exit status."""
        nodes, local_ranks = self.spread(ranks)
        command = ["-m", module, argument]
        if ranks > 1:
            address = "127.0.0.1"
            if nodes > 1:
                address = _words("sinfo", "--all", "--noheader", "--Node", f"--nodes={self.nodes[0]}", "--format=%o")[0]
            with socket.create_server((address, 0)) as probe:
                meeting = [f"--master-addr={address}", f"--master-port={probe.getsockname()[1]}"]
            shape = [f"--nnodes={nodes}", f"--nproc-per-node={local_ranks}"]
            command = ["-m", "torch.distributed.run", *shape, *meeting, *command]
        command = [sys.executable, *command]
        if nodes > 1:
            srun = ["srun", f"--nodelist={','.join(self.nodes[:nodes])}", f"--nodes={nodes}", f"--ntasks={nodes}"]
            srun += ["--ntasks-per-node=1", "--kill-on-bad-exit", "--whole"]
            command = [*srun, "sh", "-c", 'PET_NODE_RANK=$SLURM_NODEID exec "$@"', "sh", *command]
        return subprocess.run(command, cwd=_ROOT, env=os.environ | {"OMP_NUM_THREADS": str(threads)}).returncode


def keep_to_threads() -> None:
    """In a rank, which would otherwise take its share of all the cores. The node's ranks get that many each."""
    count = int(os.environ["OMP_NUM_THREADS"]) * int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:count])


def allocated_nodes() -> list[str]:
    listed = os.environ.get("SLURM_JOB_NODELIST")
    return _words("scontrol", "show", "hostnames", listed) if listed else ["localhost"]


def _words(*command: str) -> list[str]:
    return subprocess.check_output(command, text=True).split()
