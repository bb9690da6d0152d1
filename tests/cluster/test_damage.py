"""A damaged checkpoint is named and passed over, and a full disk loses only the unsaved steps."""

import contextlib
import json
import pickle
import shutil
import subprocess
from signal import SIGTERM

import pytest
import torch
from cluster_support import STEP, Fault, Ranks, assert_same_run, command, finish, require_root_and
from support import last_checkpoint, popshift

from distrib.errors import UserError
from distrib.parallel.world import World
from distrib.runs import weights

OPTIONS = ["checkpoint.every_steps=10"]


@pytest.fixture(scope="module")
def stopped(dataset, tmp_path_factory):
    """Saved by two ranks at steps 20, 21 (the best) and 30."""
    out = tmp_path_factory.mktemp("stopped") / "run"
    assert Ranks(2, command(dataset, out, *OPTIONS), Fault(STEP, 25, SIGTERM)).wait() == [143, 143]
    return out


def test_ranks_that_check_a_checkpoint_do_not_send_it_to_each_other(stopped, monkeypatch):
    sent, world = [], World(torch.device("cpu"))
    monkeypatch.setattr(world, "on_all", lambda work, patient: sent.append(work()) or sent[-1:])
    stored = weights.StoredWeights(stopped / "checkpoints" / "fit-000000030", world)
    assert len(pickle.dumps(sent)) < min(part["bytes"] for part in stored.manifest["files"]) / 2


def flip(path, place=-100):
    content = bytearray(path.read_bytes())
    content[place] ^= 1
    path.write_bytes(content)


def change_step(path):
    path.write_text(path.read_text().replace('"step": 30', '"step": 31'))


def lose_a_rank(path):
    """A manifest that is intact, but leaves rows out."""
    manifest = weights.read_manifest(path.parent)
    manifest["files"].pop()
    path.write_text(json.dumps(manifest | {"sha256": weights._digest_of_json(manifest)}))


SHARD = "fit-000000030/rank-00001.safetensors"
MANIFEST = "fit-000000030/manifest.json"
DAMAGE = {
    "missing shard": (SHARD, lambda path: path.unlink(), "rank-00001.safetensors is missing", 21),
    "truncated shard": (SHARD, lambda path: path.write_bytes(path.read_bytes()[:-1]), "is truncated", 21),
    "flipped byte": (SHARD, flip, "its checksum does not match", 21),
    "changed manifest": (MANIFEST, change_step, "manifest.json is missing or damaged", 21),
    "empty manifest": (MANIFEST, lambda path: path.write_text(""), "manifest.json is missing or damaged", 21),
    "uncovered rows": (MANIFEST, lose_a_rank, "does not cover every row", 21),
    "damaged best": ("fit-000000021/rank-00000.safetensors", flip, "its checksum does not match", 20),
}


@pytest.mark.parametrize(("name", "damage", "message", "step"), DAMAGE.values(), ids=DAMAGE)
def test_the_last_whole_checkpoint_is_used(
    dataset, undisturbed, stopped, tmp_path, capsys, name, damage, message, step
):
    out = shutil.copytree(stopped, tmp_path / "run")
    damage(out / "checkpoints" / name)
    assert_same_run(finish(dataset, out, *OPTIONS), undisturbed, exactly=False)
    said = capsys.readouterr().out
    assert message in said and f"Resuming the fit from step {step}." in said


def test_damage_that_one_rank_finds_moves_all_back(dataset, undisturbed, stopped, tmp_path):
    out = shutil.copytree(stopped, tmp_path / "run")
    for shard in out.glob("checkpoints/*/rank-00001.safetensors"):
        flip(shard)
    ranks = Ranks(2, command(dataset, out, *OPTIONS))
    assert ranks.wait() == [0, 0], ranks.output
    assert "No whole checkpoint is left, so the fit starts again." in ranks.output
    assert_same_run(out, undisturbed, exactly=False)


def test_a_damaged_model_is_not_served(undisturbed, tmp_path):
    out = shutil.copytree(undisturbed.path, tmp_path / "run")
    flip(next(out.glob("models/fit-*/*.safetensors")))
    with pytest.raises(UserError, match="its checksum does not match"):
        popshift("evaluate", f"run={out}", "device=cpu")


def test_a_later_format_is_refused_and_kept(dataset, stopped, tmp_path):
    out = shutil.copytree(stopped, tmp_path / "run")
    manifest = weights.read_manifest(last_checkpoint(out)) | {"format": weights.FORMAT + 1}
    (out / "checkpoints" / MANIFEST).write_text(json.dumps(manifest | {"sha256": weights._digest_of_json(manifest)}))
    with pytest.raises(UserError, match="upgrade popshift"):
        finish(dataset, out, *OPTIONS)
    assert (out / "checkpoints" / SHARD).exists()


@pytest.fixture
def small_disk(tmp_path):
    require_root_and("mount")
    disk = tmp_path / "disk"
    disk.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4m", "tmpfs", disk], check=True)
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


@pytest.mark.parametrize(("count", "spare"), [(1, 0), (1, 4096), (2, 20_000)])
def test_a_full_disk(dataset, undisturbed, stopped, small_disk, capsys, count, spare):
    out = shutil.copytree(stopped, small_disk / "run")
    with contextlib.suppress(OSError):
        (small_disk / "filler").write_bytes(bytes(shutil.disk_usage(small_disk).free - spare))
    ranks = Ranks(count, command(dataset, out, *OPTIONS))
    assert ranks.wait() == [1] * count
    assert "No space left on device" in ranks.output and "Traceback" not in ranks.output, ranks.output
    assert str(small_disk) in ranks.output.splitlines()[-1]
    (small_disk / "filler").unlink()
    assert_same_run(finish(dataset, out, *OPTIONS), undisturbed, exactly=False)
    assert "Resuming the fit from step 30." in capsys.readouterr().out
