"""A loaded model stays whole and works in forked workers, and a damaged run is refused."""

import gc
import json
import shutil
import socket
import subprocess
import sys
from http.client import HTTPConnection
from pathlib import Path

import pandas as pd
import pytest
import torch
from support import ROOT, popshift, small_log, train

import distrib
from distrib.errors import Damaged, UserError
from distrib.parallel.world import World
from distrib.runs import run as runs

QUICK = ["method.dim=8", "train.epochs=1"]


@pytest.fixture(scope="module")
def shops(tmp_path_factory):
    """Two runs with files of the same names, whose items have other codes."""
    found = []
    for seed in (1, 2):
        folder = tmp_path_factory.mktemp("shop")
        items = pd.DataFrame(
            {"item_id": [f"i{n}" for n in range(199)], "adult": [n % 2 == seed % 2 for n in range(199)]}
        )
        items.to_csv(folder / "items.csv", index=False)
        log = small_log(folder / "log.parquet", rows=3000, seed=seed)
        found.append(train(log, folder / "run", f"catalog={folder / 'items.csv'}", *QUICK).path)
    return found


def answers(model):
    visitor = pd.DataFrame({"user_id": "guest", "item_id": ["i1", "i6"]})
    return [
        model.recommend("u3", items_where="not adult"),
        model.similar_items("i2"),
        model.recommend_many(history=visitor),
        model.recommend_many(),
    ]


def replace(run, other):
    shutil.rmtree(run)
    shutil.copytree(other, run)


def copy_over(run, other):
    shutil.copytree(other, run, dirs_exist_ok=True)


@pytest.mark.parametrize(("change", "is_large"), [(replace, True), (copy_over, True), (copy_over, False)])
def test_a_loaded_model_is_whole_whatever_happens_to_its_folder(shops, tmp_path, monkeypatch, change, is_large):
    expected = answers(distrib.load(shops[0]))
    monkeypatch.setenv("POPSHIFT_CACHE", str(tmp_path / "cache"))
    if is_large:
        monkeypatch.setattr(runs, "_MOST_BYTES_COPIED", 0)
    model = distrib.load(shutil.copytree(shops[0], tmp_path / "run"))
    change(tmp_path / "run", shops[1])
    assert answers(model) == expected
    assert any((tmp_path / "cache").rglob("content")) == is_large
    del model
    gc.collect()
    assert not any((tmp_path / "cache").rglob("content"))


def test_a_large_run_is_served_in_place_where_it_cannot_be_copied(shops, monkeypatch):
    monkeypatch.setenv("POPSHIFT_CACHE", str(shops[0] / "manifest.json"))
    monkeypatch.setattr(runs, "_MOST_BYTES_COPIED", 0)
    with pytest.warns(UserWarning, match="do not write over its files"):
        assert distrib.load(shops[0]).recommend("u3").items


def test_a_command_does_not_take_another_runs_weights(shops, tmp_path):
    run = runs.Run(shutil.copytree(shops[0], tmp_path / "run"))
    train(run.dataset, tmp_path / "other", "seed=1", *QUICK)
    replace(run.path, tmp_path / "other")
    with pytest.raises(UserError, match="was replaced"):
        run.scorer("served", World(torch.device("cpu")))


def flip(content):
    return content[:-12] + bytes([content[-12] ^ 64]) + content[-11:]


def zero(content):
    return content[: len(content) // 2] + bytes(512) + content[len(content) // 2 + 512 :]


@pytest.mark.parametrize("damage", [flip, zero])
def test_damage_to_any_file_is_named_or_changes_nothing(shops, tmp_path, damage):
    run, refused = shutil.copytree(shops[0], tmp_path / "run"), set()
    command = ["recommend", f"run={run}", f"out={tmp_path / 'top.csv'}", "items_where=not adult", "overwrite=true"]
    popshift(*command, "device=cpu")
    whole = (tmp_path / "top.csv").read_text()
    for file in (run / "dataset").rglob("*.*"):
        if file.name != "manifest.json" and not file.match("*_[0-9]*/*") and not file.match("shuffled/*"):
            file.write_bytes(damage(content := file.read_bytes()))
            try:
                popshift(*command, "device=cpu")
                assert (tmp_path / "top.csv").read_text() == whole, file
            except Damaged as error:
                assert f"{file} is damaged" in str(error)
                refused.add(file.name)
            file.write_bytes(content)
    assert refused >= {"user_offsets.npy", "items.npy", "items.parquet", "table.parquet", "offsets.npy", "item.npy"}


@pytest.mark.parametrize("damage", [flip, zero])
@pytest.mark.parametrize("name", ["user_offsets.npy", "items.npy"])
def test_an_index_from_before_checksums_is_checked_for_its_form(tmp_path, name, damage):
    run = shutil.copytree(ROOT / "tests/formats/2/finished", tmp_path / "run")
    file = shutil.copytree(ROOT / "tests/formats/2/dataset", run / "dataset") / "index" / "train" / name
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(Damaged):
        distrib.load(run).recommend_many()


# The parent uses several threads before it forks, as it does when it trains or serves a larger run.
_SERVICE = """
import json, sys, torch, distrib

def lists(_=None):
    torch.ones(1 << 20).sum()
    return model.recommend("u3", items_where="not adult").items, torch.get_num_threads()

def app(request, respond):
    respond("200 OK", [])
    return [json.dumps(lists()).encode()]

torch.set_num_threads(2)
model = distrib.load(RUN)
expected = lists()
if __name__ == "__main__":
    import multiprocessing
    with multiprocessing.get_context("fork").Pool(2) as pool:
        assert pool.map_async(lists, range(4)).get(60) == [expected] * 4
    assert lists() == expected
"""


@pytest.fixture
def service(shops, tmp_path):
    (tmp_path / "service.py").write_text(_SERVICE.replace("RUN", repr(str(shops[0]))))
    return tmp_path / "service.py"


def test_a_pool_of_forked_workers(service):
    subprocess.run([sys.executable, service], check=True)


def test_gunicorn_with_a_preloaded_model(service, shops):
    pytest.importorskip("gunicorn")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [sys.executable, "-m", "gunicorn", "--preload", "--workers=2", f"--bind=fd://{listener.fileno()}"]
        environment = {"HOME": str(service.parent), "PYTHONPATH": str(Path(distrib.__file__).parents[1])}
        server = subprocess.Popen(
            [*command, "service:app"], cwd=service.parent, env=environment, pass_fds=[listener.fileno()]
        )
        try:
            (connection := HTTPConnection(*listener.getsockname(), timeout=120)).request("GET", "/")
            served = json.load(connection.getresponse())
        finally:
            server.terminate()
            server.wait()
    assert served == [distrib.load(shops[0]).recommend("u3", items_where="not adult").items, 2]
