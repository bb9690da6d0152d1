import gzip

import pyarrow as pa
import pyarrow.parquet as pq
from log_files import HEADER, csv_text, from_text, prepared, refusal, sample_rows

from distrib.data.build.prepare import input_signature
from distrib.data.locations import locate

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
