"""A real S3 server on loopback. A test module gets `s3_bucket` with `pytest_plugins = ["s3_server"]`.

A new SeaweedFS is slow to take writes, so all tests share one server.
"""

import json
import os
import shutil
import socket
import subprocess
import time
import uuid
from contextlib import ExitStack

import pytest
from pyarrow import fs

ACCESS_KEY, SECRET_KEY, REGION = "popshift-test", "popshift-test-secret", "us-east-1"
START_SECONDS = 60
# A new server holds writes for this long. The client sends them again, and a held one can then undo a later delete.
HOLDING_SECONDS = 15


def free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def client(endpoint):
    return fs.S3FileSystem(
        access_key=ACCESS_KEY,
        secret_key=SECRET_KEY,
        region=REGION,
        endpoint_override=endpoint,
        allow_bucket_creation=True,
    )


@pytest.fixture(scope="session")
def s3_endpoint(tmp_path_factory):
    weed = shutil.which("weed")
    if weed is None:
        pytest.skip("needs SeaweedFS's `weed` on the PATH")
    folder = tmp_path_factory.mktemp("s3")
    credentials = [{"accessKey": ACCESS_KEY, "secretKey": SECRET_KEY}]
    identity = {"name": "test", "credentials": credentials, "actions": ["Admin", "Read", "Write", "List"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    names = [f"{service}.port{kind}" for service in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
    ports = dict(zip(names, free_ports(len(names)), strict=True))
    command = [weed, "server", "-s3", f"-dir={folder}", f"-s3.config={folder / 's3.json'}", "-s3.port.iceberg=0"]
    command += ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3.ip.bind=127.0.0.1", "-master.telemetry=false"]
    command += ["-master.raftHashicorp", "-master.volumeSizeLimitMB=16", "-volume.max=200"]
    command += [f"-{name}={port}" for name, port in ports.items()]
    with open(folder / "log", "w") as log, pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        server = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
        try:
            deadline = time.monotonic() + START_SECONDS
            while not _is_listening(ports["s3.port"]):
                assert server.poll() is None and time.monotonic() < deadline, (folder / "log").read_text()[-2000:]
                time.sleep(0.1)
            time.sleep(HOLDING_SECONDS)
            yield f"http://127.0.0.1:{ports['s3.port']}"
        finally:
            server.kill()
            server.wait()


def _is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture
def s3_bucket(s3_endpoint, monkeypatch):
    """The address of an empty bucket. The environment points this process and its children at the server."""
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3_endpoint)
    monkeypatch.setenv("AWS_REGION", REGION)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", ACCESS_KEY)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET_KEY)
    name = f"bucket-{uuid.uuid4().hex[:8]}"
    client(s3_endpoint).create_dir(name)
    return f"s3://{name}"
