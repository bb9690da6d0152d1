import gc
import os
from collections import Counter
from pathlib import Path

import pytest
import torch
from hypothesis import settings
from support import small_log

from distrib import resources
from distrib.commands.printing import printing_events
from distrib.data.preparation.prepare import PrepareOptions, prepare
from distrib.parallel.placement import has_torchrec

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
# Tests run side by side, and their models are too small for threads to help.
torch.set_num_threads(1)
# The first compiles most kernels, while the other workers read logs and so do not compile them too. The rest have few
# tests, and take long.
_FIRST_FILES = ["method_contract", "log_forms", "bad_input", "misreads", "questions"]
_FIRST_FILES += ["slurm", "parity", "torchrun", "scaling_sweep"]


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """Workers take the longest files first, so that they end together."""
    if hasattr(config, "workerinput"):
        places = {f"test_{name}": place for place, name in enumerate(_FIRST_FILES)}
        sizes = Counter(item.path for item in items)
        items.sort(key=lambda item: (places.get(item.path.stem, len(places)), -sizes[item.path], item.path))


def pytest_collection_finish():
    """Otherwise every full collection of garbage would walk all that the tests have imported."""
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("sharded") and not has_torchrec():
        if os.environ.get("POPSHIFT_REQUIRE_SHARDED"):
            pytest.fail("TorchRec is not installed, and POPSHIFT_REQUIRE_SHARDED forbids skipping")
        pytest.skip("TorchRec is not installed, so only parallel=ddp is tested")
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("no CUDA device")


@pytest.fixture(autouse=True)
def printed_events():
    """As under a command, so that `capsys` sees what a library logs."""
    with printing_events():
        yield


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("POPSHIFT_DATA"):
        pytest.skip("POPSHIFT_DATA does not name the folder of public data sets")
    return Path(os.environ["POPSHIFT_DATA"]).resolve()


@pytest.fixture(scope="session")
def log(tmp_path_factory):
    """A Parquet log with planted tastes; see `support.small_log`."""
    return small_log(tmp_path_factory.mktemp("log") / "log.parquet")


@pytest.fixture(scope="session")
def dataset(log, tmp_path_factory):
    """`log` on the temporal split, with enough validation users to stop early."""
    return prepare(PrepareOptions(input=str(log), out=str(tmp_path_factory.mktemp("dataset") / "dataset")))


@pytest.fixture
def several_cores(monkeypatch):
    """The tests run with one thread each, on which `on_cores` is a plain `map`."""
    monkeypatch.setattr(resources, "cores_per_rank", lambda _: 3)
    monkeypatch.setattr(resources.pa, "cpu_count", lambda: 3)
