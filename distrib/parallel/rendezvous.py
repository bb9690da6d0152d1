"""How the ranks that a launcher started find each other, on the first attempt and after a restart."""

import time
import uuid
from datetime import timedelta

import torch.distributed as dist

_POLL_SECONDS = 0.02


def fresh_store(limit: timedelta) -> dist.Store:
    """An empty part of the launcher's store, the same on every rank.

    torchrun keeps its store across restarts, so new ranks would read dead ranks' addresses from it. Its restart count
    differs between nodes and cannot name the attempt. So each rank posts a ticket that no earlier attempt can have
    used, and the first rank answers every ticket with a new prefix.
    """
    store, rank, size = next(dist.rendezvous("env://", timeout=limit))
    store.set_timeout(limit)
    if rank == 0:
        prefix = f"popshift/{uuid.uuid4().hex}"
        _answer_tickets(store, prefix, size, limit)
    else:
        ticket = f"popshift/{uuid.uuid4().hex}"
        store.set(f"popshift/ticket/{rank}", ticket)
        prefix = store.get(ticket).decode()
        store.set(f"{prefix}/arrived/{rank}", "yes")
    return dist.PrefixStore(prefix, store)


def _answer_tickets(store: dist.Store, prefix: str, size: int, limit: timedelta) -> None:
    deadline = time.monotonic() + limit.total_seconds()
    missing = list(range(1, size))
    while missing := [rank for rank in missing if not store.check([f"{prefix}/arrived/{rank}"])]:
        if time.monotonic() > deadline:
            raise dist.DistStoreError(f"rank {missing[0]} did not start within {limit.total_seconds():g} s")
        for key in (f"popshift/ticket/{rank}" for rank in missing):
            if store.check([key]):
                store.set(store.get(key).decode(), prefix)
        time.sleep(_POLL_SECONDS)
