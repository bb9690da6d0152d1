"""Running out of memory or disk is one line that says so, and large temporary files stay out of memory."""

import resource
import subprocess
import tempfile
from pathlib import Path

import duckdb
import numpy as np
import pyarrow as pa
import pytest
import torch
from cluster_support import require_root_and
from support import popshift

from distrib import files, resources
from distrib.data import conformity, database
from distrib.data.logs.readers import Reader
from distrib.data.preparation.prepare import PrepareOptions, prepare
from distrib.errors import UserError
from distrib.shortage import Shortage, naming_shortages

TOO_MUCH = 1 << 60


@pytest.fixture
def mount(tmp_path):
    """A tmpfs, which is both a small disk and a folder in memory."""
    require_root_and("mount")
    (folder := tmp_path / "small").mkdir()

    def of_size(size):
        subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={size}", "tmpfs", folder], check=True)
        return folder

    yield of_size
    subprocess.run(["umount", "--lazy", folder], check=True)


@pytest.mark.parametrize(
    "allocate",
    [
        lambda: np.empty(TOO_MUCH, np.uint8),
        lambda: torch.empty(TOO_MUCH, dtype=torch.uint8),
        lambda: pa.allocate_buffer(TOO_MUCH),
        lambda: duckdb.connect(config={"memory_limit": "1MB"}).sql("SELECT list(range) FROM range(9999999)").fetchall(),
    ],
    ids=["numpy", "torch", "arrow", "duckdb"],
)
def test_a_lack_of_memory_is_not_blamed_on_the_log(log, tmp_path, monkeypatch, allocate):
    monkeypatch.setattr(Reader, "_is_parquet", lambda *_: allocate())
    with pytest.raises(Shortage, match=r"^out of memory \([^\n]*$"):
        popshift("prepare", f"input={log}", f"out={tmp_path / 'dataset'}")


def test_nor_is_a_limit_on_the_size_of_files(log, tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limits[1]))
    try:
        with pytest.raises(Shortage, match="File too large"):
            prepare(PrepareOptions(input=str(log), out=str(tmp_path / "dataset")))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_users_text_is_not_taken_for_a_shortage():
    with pytest.raises(duckdb.ConversionException), naming_shortages():
        duckdb.connect().sql("SELECT 'failed to allocate: No space left'::INT").fetchall()


def test_a_full_disk_is_named_whoever_was_writing(mount, dataset, monkeypatch):
    disk = mount("8k")
    for write in (
        lambda folder: np.save(folder / "array.npy", np.ones(10**5)),
        lambda folder: duckdb.connect().sql("SELECT random() FROM range(99999)").to_parquet(str(folder / "rows")),
    ):
        with (
            pytest.raises(UserError, match=f"^a disk is full .* beside {disk}/out or"),
            files.drafted_folder(disk / "out", "export", False) as folder,
        ):
            write(folder)
    # A write through a map would end the process.
    monkeypatch.setattr(conformity, "spill_folder", lambda: disk)
    with pytest.raises(Shortage), naming_shortages():
        conformity.Conformity([dataset.indexes["train"]], 1.0)


def test_nothing_spills_into_a_temporary_folder_that_is_memory(mount, tmp_path, monkeypatch):
    if resources.is_in_memory(tmp_path):
        pytest.skip("needs a temporary folder on a disk")
    monkeypatch.setenv("TMPDIR", str(memory := mount("1m")))
    monkeypatch.setattr(tempfile, "tempdir", None)
    assert not files.is_within(resources.spill_folder(), memory)
    with database.open_database(tmp_path / "own") as session:
        assert Path(session.value("SELECT current_setting('temp_directory')")).parent == tmp_path / "own"
