"""A stand-in for CUDA graphs on the CPU. As in a real one, a replay runs no Python and uses the captured memory."""

from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from distrib.training import capture
from distrib.training.packing import tensors_of


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        results = operation(*arguments, **keywords or {})
        self.calls.append((operation, arguments, keywords or {}, results))
        return results


class Graph(Recorder):
    replays = 0

    @torch.no_grad()
    def replay(self):
        Graph.replays += 1
        for operation, arguments, keywords, results in self.calls:
            if not operation.is_view:
                for kept, new in zip(tensors_of(results), tensors_of(operation(*arguments, **keywords)), strict=True):
                    kept.data.copy_(new)

    def reset(self):
        self.calls = None


class _NoWaits(TorchDispatchMode):
    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        if operation is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("called a synchronizing CUDA operation")
        return operation(*arguments, **keywords or {})


def install(monkeypatch):
    stream, modes = SimpleNamespace(wait_stream=lambda other: None), []

    @contextmanager
    def capturing(graph, stream, capture_error_mode):
        with graph:
            yield

    def set_sync_debug_mode(mode):
        if mode == "error":
            modes.append(_NoWaits().__enter__())
        else:
            modes.pop().__exit__(None, None, None)

    cuda = SimpleNamespace(
        CUDAGraph=Graph,
        graph=capturing,
        Stream=lambda: stream,
        current_stream=lambda: stream,
        stream=nullcontext,
        get_sync_debug_mode=lambda: 0,
        set_sync_debug_mode=set_sync_debug_mode,
    )
    monkeypatch.setattr(capture, "cuda", cuda)
    monkeypatch.setattr(capture, "is_possible", lambda device: True)
    monkeypatch.setattr(Graph, "replays", 0)
