"""An upload that fails says so, and leaves the old output as it was."""

import multiprocessing
import threading
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from test_publishing import NEW, OLD, held, publish

from distrib import files
from distrib.errors import UserError
from distrib.files import atomic

pytest_plugins = ["s3_server"]

HEADER = b"user_id,item_id,rank,score,fallback\n"
# Arrow uploads more than 10 MB in parts.
LARGE = bytes(range(256)) * 50_000


@pytest.fixture
def gateway(s3_endpoint, s3_bucket, monkeypatch):
    """Stands before the test's server, and denies the requests for which its `denies` is true."""

    class Relay(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def relay(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            while "Transfer-Encoding" in self.headers:
                size = int(line := self.rfile.readline(), 16)
                body += line + self.rfile.read(size + 2)
                if not size:
                    break
            status, headers, content = 403, [], b"<Error><Code>AccessDenied</Code></Error>"
            if not server.denies(self, body):
                upstream = HTTPConnection(s3_endpoint.removeprefix("http://"), timeout=60)
                upstream.request(
                    self.command, self.path, body, {k: v for k, v in self.headers.items() if k != "Expect"}
                )
                answer = upstream.getresponse()
                status, headers, content = answer.status, answer.getheaders(), answer.read()
            self.send_response_only(status)
            for name, value in ({"Content-Length": len(content)} | dict(headers)).items():
                if name != "Transfer-Encoding":
                    self.send_header(name, value)
            self.end_headers()
            self.wfile.write(content)

        do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

    with ThreadingHTTPServer(("127.0.0.1", 0), Relay) as server:
        server.denies = lambda request, body: False
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.server_port}")
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("content", "denies"),
    [
        (b"denied", lambda request, body: b"denied" in body),
        (LARGE, lambda request, body: "partNumber=2" in request.path),
        (LARGE, lambda request, body: request.command == "POST" and "uploadId" in request.path),
    ],
    ids=["whole", "a part", "completing"],
)
def test_a_failed_upload_is_an_error_and_the_old_output_stays(gateway, s3_bucket, content, denies):
    home = files.location_of(s3_bucket)
    lists = files.Output(home / "top.csv", "recommendations", True)
    publish(home / "out", OLD)
    lists.write(HEADER)
    gateway.denies = denies
    for write in (lambda: publish(home / "out", NEW | {"a": content}), lambda: lists.write(HEADER + content)):
        with pytest.raises((OSError, UserError), match="ACCESS_DENIED"):
            write()
    assert held(home / "out") == OLD and lists.location.read_bytes() == HEADER


def test_a_damaged_copy_is_not_kept_on_the_node(s3_bucket, tmp_path, monkeypatch):
    monkeypatch.setenv("POPSHIFT_CACHE", str(tmp_path))
    publish(out := files.location_of(s3_bucket) / "out", NEW)
    files.write_bytes(out / "a", b"bad")
    with pytest.raises(UserError, match="out/a is missing or damaged"):
        files.Snapshot(out, "export", 1)
    files.write_bytes(out / "a", NEW["a"])
    assert files.Snapshot(out, "export", 1)["a"].checked().read_at(3, 0) == NEW["a"]


def test_a_forked_worker_writes_through_connections_of_its_own(s3_bucket):
    home = files.location_of(s3_bucket)
    files.write_bytes(home / "parent", b"1")
    with multiprocessing.get_context("fork").Pool(2) as pool:
        pool.starmap_async(publish, [(home / name, NEW) for name in "ab"]).get(60)
    assert held(home / "a") == held(home / "b") == NEW


def test_an_interrupted_upload_leaves_no_part_of_itself(s3_bucket, tmp_path, monkeypatch):
    target = files.location_of(s3_bucket) / "top.csv"
    files.write_bytes(target, b"old")
    with pytest.raises(KeyboardInterrupt), atomic.upload(target) as stream:
        stream.write(LARGE)
        raise KeyboardInterrupt
    del stream
    assert target.read_bytes() == b"old"


def test_an_object_too_large_for_s3_to_copy_is_sent_again(gateway, s3_bucket, monkeypatch):
    home = files.location_of(s3_bucket)
    files.write_bytes(home / "large", LARGE)
    monkeypatch.setattr(atomic, "LARGEST_S3_COPY", len(LARGE) - 1)
    monkeypatch.setattr(atomic, "_CHUNK_BYTES", 5 << 20)
    gateway.denies = lambda request, body: "x-amz-copy-source" in request.headers
    atomic.copy_file(home / "large", home / "copy")
    assert (home / "copy").read_bytes() == LARGE
