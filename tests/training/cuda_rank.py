"""One of two ranks of test_cuda.py, which trains under `ddp` and holds the replicas equal to the bit."""

import hashlib
import os
import sys

import torch

from distrib import cli
from distrib.training.learner import Learner

if torch.cuda.device_count() == 1:
    # NCCL lets two ranks share a GPU if they seem to be on two hosts.
    os.environ.update(LOCAL_RANK="0", LOCAL_WORLD_SIZE="1", NCCL_HOSTID=os.environ["RANK"])
    os.environ.update(NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
step = Learner.step


def checked_step(learner, batch):
    loss, digest = step(learner, batch), hashlib.sha256()
    for shard in learner.tables.shards.values():
        digest.update(shard.weights.cpu().numpy().tobytes() + shard.accumulators.cpu().numpy().tobytes())
    assert len(set(learner.world.gather(digest.digest()))) == 1, "the replicas have drifted apart"
    return loss


Learner.step = checked_step
cli.main(sys.argv[1:])
