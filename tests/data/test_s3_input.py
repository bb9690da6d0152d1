import gzip
import http.client
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from log_files import HEADER, csv_text, from_text, prepared, read, refusal, sample_rows, unread

from distrib.data.preparation.prepare import input_signature
from distrib.files.paths import locate

pytest_plugins = ["s3_server"]


def upload(address, content):
    filesystem, path = locate(address)
    with filesystem.open_output_stream(path, compression=None) as stream:
        stream.write(content)


def test_a_bucket_reads_like_a_folder(s3_bucket, tmp_path):
    rows, log = sample_rows(), f"{s3_bucket}/my log (é)"
    parquet = pa.BufferOutputStream()
    pq.write_table(pa.table(list(map(list, zip(*rows[:50], strict=True))), names=HEADER), parquet)
    upload(f"{log}/dt=2024-01-01/part-0.parquet", parquet.getvalue())
    upload(f"{log}/dt=2024-01-02/part-0.csv.gz", gzip.compress(csv_text(rows[50:]).encode()))
    upload(f"{log}/_SUCCESS", b"")
    expected = from_text(tmp_path, csv_text(rows)).fingerprint
    assert prepared(log, tmp_path / "folder").fingerprint == expected
    assert prepared(f"{log}/dt=*/part*", tmp_path / "glob").fingerprint == expected

    signature = input_signature(log)
    upload(f"{log}/dt=2020-01-01/part-0.parquet", b"PAR1 and then nothing")
    assert input_signature(log) != signature
    assert f"{log}/dt=2020-01-01/part-0.parquet" in refusal(log, tmp_path / "broken")
    assert prepared(log, tmp_path / "since", "since=2023-01-01").fingerprint == expected


def test_a_missing_key_and_a_wrong_secret_are_named(s3_bucket, tmp_path, monkeypatch):
    assert "does not exist" in refusal(f"{s3_bucket}/absent.csv", tmp_path / "out")
    upload(f"{s3_bucket}/log.csv", csv_text(sample_rows()).encode())
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    assert "ACCESS_DENIED" in refusal(f"{s3_bucket}/log.csv", tmp_path / "out")


@pytest.fixture
def gateway(s3_bucket, s3_endpoint):
    """Stands before the server. `fault` gives the status and code of an error in place of a request's answer."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.requests.append(self.command)
            if fault := server.fault(self):
                status, body = fault[0], f"<Error><Code>{fault[1]}</Code></Error>".encode()
                headers = [("Content-Length", len(body))]
            else:
                behind = http.client.HTTPConnection(s3_endpoint.removeprefix("http://"))
                behind.request(self.command, self.path, headers=dict(self.headers))
                answer = behind.getresponse()
                status, body = answer.status, answer.read()
                headers = [header for header in answer.getheaders() if header[0] != "Transfer-Encoding"]
                behind.close()
            self.send_response_only(status)
            for header in headers:
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.requests = []
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def test_a_busy_server_is_asked_again_in_few_requests_and_a_failure_is_not_the_file_s(s3_bucket, gateway, monkeypatch):
    rows = [(user, item, "x" * 100) for user in range(200) for item in range(200)]
    upload(f"{s3_bucket}/log/part-0.csv", csv_text(rows, ["user", "item", "title"]).encode())
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{gateway.server_port}")
    gateway.fault = lambda _: len(gateway.requests) % 2 and (503, "SlowDown")
    assert len(read(f"{s3_bucket}/log")[1]) == len(rows)
    # In pieces of 64 KB, these 4 MB would take 65 requests, each made twice.
    assert gateway.requests.count("GET") <= 16
    gateway.fault = lambda request: "Range" in request.headers and (403, "AccessDenied")
    message = unread(f"{s3_bucket}/log")
    assert "S3 did not deliver" in message and "damaged" not in message
