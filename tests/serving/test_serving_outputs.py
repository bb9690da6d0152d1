"""Outputs on several ranks, on S3, and when a job fails or is killed."""

import signal

import duckdb
import pandas as pd
import polars as pl
import pyarrow.parquet as pq
import pytest
from cluster_support import STEP, Fault, Ranks
from pyarrow import fs
from served_lists import by_user, contents, recommended, write_ids
from support import assert_same_weights, on_ranks, popshift

from distrib.errors import UserError
from distrib.files.paths import locate
from distrib.parallel.placement import has_torchrec
from distrib.ranking import ranker
from distrib.runs.run import Run
from distrib.serving import output
from distrib.serving.served import Served

pytest_plugins = ["s3_server"]


def kill_during(function, call, *command):
    ranks = Ranks(1, command, Fault(function, call, signal.SIGKILL))
    assert ranks.wait() == [-signal.SIGKILL], ranks.output


def visible(folder):
    return sorted(path.name for path in folder.iterdir() if not path.name.startswith("."))


def served_weights(path):
    return Run(path).weights_path("served")


def on_s3(address):
    filesystem, path = locate(address)
    entries = filesystem.get_file_info(fs.FileSelector(path, recursive=True))
    return sorted(entry.path.removeprefix(f"{path}/") for entry in entries if entry.is_file)


def read_s3(address):
    filesystem, path = locate(address)
    return pq.read_table(path, filesystem=filesystem).to_pylist()


@pytest.fixture
def small_parts(monkeypatch):
    monkeypatch.setattr(ranker, "_MOST_USERS_AT_ONCE", 150)
    monkeypatch.setattr(output, "PART_BYTES", 1)


def test_three_ranks_give_what_one_does(robust_run, tide_run, days, tmp_path):
    two_users = f"users={write_ids(tmp_path / 'users', ['stranger', 'u3'])}"
    two_items = f"items={write_ids(tmp_path / 'items', ['i1', 'i150'])}"
    robust, tide = f"run={robust_run.path}", f"run={tide_run.path}"
    commands = {
        "all.csv": ["recommend", robust, "popularity=1"],
        "all.parquet": ["recommend", tide],
        "few.csv": ["recommend", tide, two_users, two_items, "mode=int"],
        "few.parquet": ["recommend", robust, two_users, two_items],
        "vectors": ["export", robust],
        "ddp": ["update", tide, f"input={days[1]}", "parallel=ddp", "epochs=2"],
    }
    if has_torchrec():
        commands["auto"] = ["update", tide, f"input={days[1]}", "epochs=2"]
    one, three = tmp_path / "one", tmp_path / "three"
    for name, command in commands.items():
        popshift(*command, f"out={one / name}", "device=cpu")
    spread = [[*command, f"out={three / name}", "device=cpu"] for name, command in commands.items()]
    *errors, again = on_ranks(3, [*spread, spread[1]])
    assert errors == [None] * len(commands) and "add overwrite=true" in again
    assert sorted(path.name for path in three.iterdir()) == sorted(commands)
    assert (three / "vectors/manifest.json").read_bytes() == (one / "vectors/manifest.json").read_bytes()
    for name in ("all.csv", "few.csv", "all.parquet", "few.parquet", "vectors/users.parquet", "vectors/items.parquet"):
        read = pd.read_csv if name.endswith(".csv") else pd.read_parquet
        pd.testing.assert_frame_equal(read(three / name), read(one / name), rtol=1e-6, atol=1e-7)
    assert visible(three / "all.parquet") == ["_SUCCESS", *(f"top-0000{rank}-00000.parquet" for rank in range(3))]
    for name in {"ddp", "auto"} & commands.keys():
        assert_same_weights(served_weights(one / name), served_weights(three / name))


def test_the_usual_readers_open_a_folder_of_parts(cosine_run, small_parts, tmp_path):
    out = tmp_path / "top"
    popshift("recommend", f"run={cosine_run.path}", f"out={out}")
    expected = recommended(cosine_run)
    assert len(visible(out)) == 4
    assert pd.read_parquet(out).to_dict("records") == pl.read_parquet(out).to_dicts() == expected
    assert duckdb.read_parquet(f"{out}/*.parquet").fetchall() == [tuple(row.values()) for row in expected]


def test_only_recommendations_are_replaced_and_only_on_request(cosine_run, tmp_path):
    command, out = ["recommend", f"run={cosine_run.path}"], tmp_path / "top.parquet"
    for k, form in enumerate([f"out={out}", f"out={out}/", f"out={out}/", f"out={out}"], 1):
        if out.exists():
            with pytest.raises(UserError, match="add overwrite=true"):
                popshift(*command, form)
        popshift(*command, form, f"k={k}", "overwrite=true")
        assert out.is_dir() == form.endswith("/") and max(pq.read_table(out)["rank"].to_pylist()) == k
    before = contents(cosine_run.path) | contents(tmp_path)
    for target, message in [
        (f"{tmp_path}/", "not popshift's recommendations"),
        (cosine_run.path, "not popshift's recommendations"),
        (cosine_run.path / "dataset" / "users.parquet", "the run's own files"),
        (tmp_path / "top.json", "must end in"),
    ]:
        with pytest.raises(UserError, match=message):
            popshift(*command, f"out={target}", "overwrite=true")
    assert contents(cosine_run.path) | contents(tmp_path) == before


def test_s3_holds_a_whole_output_or_none(cosine_run, s3_bucket, small_parts, tmp_path, monkeypatch):
    command, out = ["recommend", f"run={cosine_run.path}", "device=cpu"], f"{s3_bucket}/top é/day=1"
    popshift(*command, f"out={out}")
    assert read_s3(out) == recommended(cosine_run)
    with pytest.raises(UserError, match="add overwrite=true"):
        popshift(*command, f"out={out}")
    with pytest.raises(UserError, match="not popshift's recommendations"):
        popshift(*command, f"out={s3_bucket}/top é", "overwrite=true")
    with pytest.raises(UserError, match="no bucket"):
        popshift(*command, f"out={s3_bucket}-absent/top")

    def failing(*arguments):
        yield next(tables(*arguments))
        raise OSError("the disk failed")

    before, tables = on_s3(s3_bucket), Served.tables
    with monkeypatch.context() as patch:
        patch.setattr(Served, "tables", failing)
        for target in (out, f"{s3_bucket}/other", f"{s3_bucket}/other.csv"):
            with pytest.raises(OSError, match="the disk failed"):
                popshift(*command, f"out={target}", "overwrite=true")
    assert on_s3(s3_bucket) == before and len(before) == 4

    commands = [[*command, f"out={target}", "k=3", "overwrite=true"] for target in (out, f"{s3_bucket}/top.csv")]
    assert [Ranks(2, each).wait() for each in commands] == [[0, 0]] * 2
    parts = ["_SUCCESS", "top-00000-00000.parquet", "top-00001-00000.parquet"]
    assert on_s3(s3_bucket) == [*(f"top é/day=1/{name}" for name in parts), "top.csv"]
    assert by_user(read_s3(out)) == by_user(recommended(cosine_run, "k=3"))
    popshift(*command, f"out={tmp_path / 'top.csv'}", "k=3")
    filesystem, path = locate(f"{s3_bucket}/top.csv")
    assert filesystem.open_input_stream(path).read() == (tmp_path / "top.csv").read_bytes()


@pytest.mark.parametrize(
    "name, call",
    [("recommend", "distrib.serving.output:_Parquet.finish"), ("export", "distrib.serving.export:_Vectors.users")],
)
def test_a_killed_command_leaves_the_earlier_output(name, call, cosine_run, tmp_path):
    command = [name, f"run={cosine_run.path}", f"out={tmp_path / 'out'}", "overwrite=true"]
    popshift(*command)
    before = contents(tmp_path / "out")
    kill_during(call, 1, *command, "popularity=2")
    assert visible(tmp_path) == ["out"] and contents(tmp_path / "out") == before
    popshift(*command, "popularity=2")
    assert [path.name for path in tmp_path.iterdir()] == ["out"] and contents(tmp_path / "out") != before


def test_a_killed_update_leaves_no_run_and_resumes(cosine_run, days, tmp_path, capsys):
    command = ["update", f"run={cosine_run.path}", f"input={days[1]}", "device=cpu", "checkpoint.every_steps=1"]
    kill_during(STEP, 6, *command, f"out={tmp_path / 'killed'}")
    assert visible(tmp_path) == []
    popshift(*command, f"out={tmp_path / 'killed'}")
    assert "Resuming the update_1 from step 3" in capsys.readouterr().out
    popshift(*command, f"out={tmp_path / 'whole'}")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["killed", "whole"]
    assert_same_weights(served_weights(tmp_path / "killed"), served_weights(tmp_path / "whole"), exactly=True)
