import os
import subprocess
import sys
import uuid
from pathlib import Path

import pytest
from cluster_support import GATED, finish, require_root_and


@pytest.fixture(scope="session")
def undisturbed(dataset, tmp_path_factory):
    return finish(dataset, tmp_path_factory.mktemp("undisturbed") / "run")


@pytest.fixture(scope="session")
def ungated(dataset, tmp_path_factory):
    """What `GATED` makes on one rank."""
    return finish(dataset, tmp_path_factory.mktemp("ungated") / "run", *GATED, "method=bpr")


@pytest.fixture
def gate(tmp_path, monkeypatch):
    """`method=gated` crawls until this file is removed. Launchers find this environment's torchrun."""
    monkeypatch.setenv("POPSHIFT_METHODS", str(Path(__file__).parent / "methods"))
    monkeypatch.setenv("POPSHIFT_TEST_GATE", str(tmp_path / "gate"))
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    (tmp_path / "gate").touch()
    return tmp_path / "gate"


@pytest.fixture(scope="module")
def new_namespace():
    """Makes a network namespace with nothing but its loopback, and returns its name."""
    require_root_and("ip")
    names = []

    def make():
        name = f"popshift-{uuid.uuid4().hex[:8]}"
        subprocess.run(["ip", "netns", "add", name], check=True)
        names.append(name)
        subprocess.run(["ip", "-n", name, "link", "set", "lo", "up"], check=True)
        return name

    yield make
    for name in names:
        subprocess.run(["ip", "netns", "delete", name], check=True)
