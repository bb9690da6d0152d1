"""Where a step's time goes, and how many bytes its collectives send."""

import inspect
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import Tensor

from distrib.models.model import StepInputs
from distrib.parallel.node import Node
from distrib.training.learner import Learner
from distrib.training.step import Gradients

PARTS = ("loading", "lookup", "loss", "update", "exchange")


class Ledger:
    """Books every moment to exactly one part. It waits for the device at each change, so nothing overlaps."""

    def __init__(self, device: torch.device) -> None:
        self.seconds = dict.fromkeys(PARTS, 0.0)
        self.sent_bytes, self.collectives = 0.0, 0
        self._device, self._part, self._since = device, PARTS[0], time.perf_counter()

    def begin(self, part: str) -> str:
        """Returns the part that ends."""
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        now, ended = time.perf_counter(), self._part
        self.seconds[ended] += now - self._since
        self._part, self._since = part, now
        return ended


def split_steps(learner: Learner, batches: Iterator[StepInputs]) -> Ledger:
    """Runs the learner's own step on each batch."""
    ledger, differentiate = Ledger(learner.world.device), learner.plain_step.gradients

    def marked(inputs: StepInputs, looked_up: Mapping[str, Tensor]) -> Gradients:
        ledger.begin("loss")
        gradients = differentiate(inputs, looked_up)
        ledger.begin("update")
        return gradients

    with patch.object(learner.plain_step, "gradients", marked), booking_collectives(ledger):
        for inputs in batches:
            ledger.begin("lookup")
            learner.step(inputs)
            ledger.begin("loading")
    return ledger


def _all_to_all_bytes(call: Mapping[str, Any], size: int) -> float:
    tensor, splits = call["input"], call.get("input_split_sizes")
    kept = splits[dist.get_rank(call.get("group"))] / max(sum(splits), 1) if splits else 1 / size
    return tensor.nbytes * (1 - kept)


# What a rank sends to the others in each collective that a step uses. An all-reduce is counted as a ring.
_SENT: dict[str, Callable[[Mapping[str, Any], int], float]] = {
    "all_to_all_single": _all_to_all_bytes,
    "all_gather": lambda call, size: call["tensor"].nbytes * (size - 1),
    "all_reduce": lambda call, size: call["tensor"].nbytes * 2 * (size - 1) / size,
}


@contextmanager
def booking_collectives(ledger: Ledger) -> Iterator[None]:
    """Each one is waited for at once, so its time includes the wait for the slowest rank."""

    def booked(name: str) -> Callable[..., Any]:
        collective = getattr(dist, name)
        signature = inspect.signature(collective)

        def call(*arguments: Any, **keywords: Any) -> Any:
            named = signature.bind(*arguments, **keywords).arguments
            ledger.sent_bytes += _SENT[name](named, dist.get_world_size(named.get("group")))
            ledger.collectives += 1
            interrupted = ledger.begin("exchange")
            if (work := collective(*arguments, **keywords)) is not None:
                work.wait()
            ledger.begin(interrupted)
            return work

        return call

    def wait(node: Node) -> None:
        interrupted = ledger.begin("exchange")
        plain_wait(node)
        ledger.begin(interrupted)

    with ExitStack() as patches:
        plain_wait = Node.wait
        patches.enter_context(patch.object(Node, "wait", wait))
        for name in _SENT:
            patches.enter_context(patch.object(dist, name, booked(name)))
        yield
