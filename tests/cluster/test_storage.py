"""Nodes with a disk each, with a file system that caches names, and with parts that go missing."""

import ctypes
import functools
import os
import subprocess
import tempfile
from signal import SIGKILL

import numpy as np
import pytest
import safetensors.numpy
import torch
from cluster_support import Fault, Ranks, assert_same_run, command, finish, require_root_and
from support import last_checkpoint, popshift, stored

from distrib import files
from distrib.errors import UserError
from distrib.files import lease
from distrib.parallel.placement import has_torchrec
from distrib.runs import share, weights
from distrib.training import checkpoints

pytest_plugins = ["s3_server"]

CLONE_NEWNS = 0x20000


def on_node(disk, views, rank):
    """From here on this rank, and it alone, sees its node's folder at `disk`."""
    assert ctypes.CDLL(None).unshare(CLONE_NEWNS) == 0
    subprocess.run(["mount", "--make-rprivate", "/"], check=True)
    subprocess.run(["mount", "--bind", views[rank], disk], check=True)


def with_own_disk(disk, views, rank):
    on_node(disk, views, rank)
    os.chdir(disk)
    tempfile.tempdir = str(disk)
    lease.EXPIRY_SECONDS = 1


def test_two_nodes_with_no_shared_disk_killed_and_resumed_on_three_ranks(log, undisturbed, s3_bucket, tmp_path):
    require_root_and("mount")
    disk, *nodes = (tmp_path / name for name in ("disk", "a", "b"))
    for folder in (disk, *nodes):
        folder.mkdir()
    bucket = files.location_of(s3_bucket)
    files.write_bytes(bucket / "log.parquet", log.read_bytes())
    job = command(str(bucket / "log.parquet"), bucket / "run", "checkpoint.every_steps=10")
    job += [f"parallel={'sharded' if has_torchrec() else 'ddp'}"]

    def on(places, arguments, *faults):
        views = [nodes[place] for place in places]
        return Ranks(len(places), arguments, *faults, before=functools.partial(with_own_disk, disk, views))

    # The first rank dies with a save's files uploaded, and then comes back on the other node.
    killed = on([0, 1], job, Fault("distrib.runs.weights:write_manifest", 4, SIGKILL))
    assert killed.wait(0) == [-SIGKILL], killed.output
    resumed = on([1, 0, 0], job)
    assert resumed.wait() == [0, 0, 0], resumed.output
    assert "Resuming the fit from step 21." in resumed.output and "cannot be used" not in resumed.output
    files.copy_files(bucket / "run", tmp_path / "run")
    assert_same_run(tmp_path / "run", undisturbed, exactly=False)
    assert {name.partition("/")[0] for name in files.paths.entries(bucket)} == {"log.parquet", "run"}

    # A local folder that only one node has is no place for their files.
    local = on([0, 1], ["recommend", f"run={bucket / 'run'}", "out=top", "device=cpu"])
    assert local.wait() == [1, 1] and "this node cannot see" in local.output, local.output
    assert not list(nodes[0].glob("*top*"))


@pytest.fixture
def fuse(tmp_path):
    """Mounts tmp_path/server with bindfs's options. Each mount has its own caches, as each NFS client does."""
    require_root_and("bindfs")
    if not os.access("/dev/fuse", os.W_OK):
        pytest.skip("needs /dev/fuse")
    (tmp_path / "server").mkdir()
    mounts = []

    def mount(*options):
        (folder := tmp_path / f"mount{len(mounts)}").mkdir()
        subprocess.run(["bindfs", *options, tmp_path / "server", folder], check=True)
        mounts.append(folder)
        return folder

    yield mount
    for folder in mounts:
        subprocess.run(["umount", "--lazy", folder], check=True)


def with_cached_names(disk, views, rank):
    """bindfs works by path, so what it lacks is added: a folder's name keeps its first meaning, as on NFS."""
    on_node(disk, views, rank)
    create_part, handle_of = files.create_part, functools.cache(lambda folder: os.open(folder, os.O_RDONLY))
    if rank:
        files.create_part = lambda path: create_part(disk / f"/proc/self/fd/{handle_of(path.parent)}" / path.name)


def test_no_part_is_lost_where_names_are_cached(dataset, undisturbed, fuse, tmp_path):
    views = [fuse("-o", "entry_timeout=600,negative_timeout=600,attr_timeout=600") for _ in range(2)]
    (disk := tmp_path / "disk").mkdir()
    before = functools.partial(with_cached_names, disk, views)
    lists = ["recommend", f"run={disk / 'run'}", f"out={disk / 'top'}", "device=cpu", "overwrite=true"]
    for job in (command(dataset, disk / "run", "checkpoint.every_steps=10", "parallel=ddp"), lists, lists):
        ranks = Ranks(2, job, before=before)
        assert ranks.wait() == [0, 0], ranks.output
    assert_same_run(tmp_path / "server" / "run", undisturbed, exactly=False)
    assert len(list(tmp_path.glob("server/top/*.parquet"))) == 2


def test_a_mount_that_cannot_rename_is_refused(dataset, fuse):
    mount = fuse("--rename-deny")
    with pytest.raises(UserError, match="cannot rename"):
        finish(dataset, mount / "run")
    assert not list(mount.iterdir())


@pytest.mark.parametrize("loss", [os.unlink, lambda path: os.truncate(path, 8)], ids=["missing", "short"])
def test_a_lost_part_is_not_published_and_the_last_output_stays(dataset, undisturbed, tmp_path, monkeypatch, loss):
    out, options = tmp_path / "run", ["checkpoint.every_steps=5", "checkpoint.keep=1"]
    lists = ["recommend", f"run={undisturbed.path}", f"out={tmp_path / 'top'}", "overwrite=true"]
    finish(dataset, out, *options, "train.max_steps=5")
    popshift(*lists)
    before, check_parts = {path: path.read_bytes() for path in tmp_path.glob("top/*")}, files.check_parts
    monkeypatch.setattr(files, "check_parts", lambda at, sizes: loss(at / min(sizes)) or check_parts(at, sizes))
    for job in (command(dataset, out, *options), [*lists, "k=1"]):
        with pytest.raises(UserError, match="so nothing was published"):
            popshift(*job)
    assert last_checkpoint(out).name == "fit-000000005" and stored(last_checkpoint(out))
    assert {path: path.read_bytes() for path in tmp_path.glob("top/*")} == before


def test_a_large_share_goes_in_pieces_and_several_files_with_no_copy(dataset, undisturbed, tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoints, "MOST_COPIED_BYTES", 0)
    monkeypatch.setattr(share, "PIECE_BYTES", 1000)
    monkeypatch.setattr(share, "FILE_BYTES", 8000)
    moved, to_host = [], torch.Tensor.cpu
    write = share.Share.write

    def watched(self, *arguments):
        with monkeypatch.context() as patch:
            patch.setattr(torch.Tensor, "cpu", lambda tensor: moved.append(tensor.nbytes) or to_host(tensor))
            return write(self, *arguments)

    monkeypatch.setattr(share.Share, "write", watched)
    monkeypatch.delattr(share.Share, "copy")
    run = finish(dataset, tmp_path / "run")
    assert_same_run(run, undisturbed)
    assert 0 < max(moved) <= 1000
    manifest = weights.read_manifest(last_checkpoint(run))
    assert len(manifest["files"]) == 3 and manifest["save_seconds"] > 0
    parts = [safetensors.numpy.load_file(last_checkpoint(run) / part["name"]) for part in manifest["files"]]
    whole = np.concatenate([part["user.weights"] for part in parts])
    np.testing.assert_array_equal(whole, stored(last_checkpoint(undisturbed))["user.weights"])
