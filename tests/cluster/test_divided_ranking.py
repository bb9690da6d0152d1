"""Ranks divide the users, or the items where those do not fit, and make one rank's lists either way."""

import json
import sys
from functools import partial

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from cluster_support import Ranks, finish
from support import popshift

from distrib.ranking import ranker, scorer
from distrib.serving import export


def _serve(runs, out, items_share, rank=0):
    """With the CPU's kernel, and in several blocks."""
    ranked, best = [], ranker.Ranker._best
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(scorer, "FEWEST_SCANNED", 0)
        patch.setattr(scorer, "ITEMS_SHARE", items_share)
        patch.setattr(export, "_ROWS_AT_ONCE", 90)
        patch.setattr(ranker.Ranker, "_best", lambda *given: ranked.append(len(given[1])) or best(*given))
        for run in runs:
            popshift("recommend", f"run={run}", f"out={out}/{run.name}-lists/", "popularity=0.5", "device=cpu")
            (out / f"ranked-{rank}").write_text(str(ranked[0]))
            popshift("evaluate", f"run={run}", f"out={out}/{run.name}.json", "device=cpu")
            popshift("export", f"run={run}", f"out={out}/{run.name}-export", "device=cpu")


def _serve_and_exit(*arguments):
    # No launcher holds the store here, so with a group for each command a rank could reach the last one's as it closes.
    torch.distributed.init_process_group("gloo")
    _serve(*arguments)
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
    sys.exit(0)


@pytest.fixture(scope="module")
def alone(dataset, tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone")
    runs = [finish(dataset, folder / name, f"method={name}", "train.epochs=1").path for name in ("robust", "tide")]
    _serve(runs, folder, 1)
    return runs, folder


@pytest.mark.parametrize(("items_share", "share_of_users"), [(1, 1 / 3), (0, 1)], ids=["users", "items"])
def test_three_ranks_serve_and_score_as_one_does(alone, tmp_path, items_share, share_of_users):
    runs, folder = alone
    ranks = Ranks(3, [], before=partial(_serve_and_exit, runs, tmp_path, items_share))
    assert ranks.wait() == [0] * 3, ranks.output
    everyone = int((folder / "ranked-0").read_text())
    for rank in range(3):
        assert int((tmp_path / f"ranked-{rank}").read_text()) == pytest.approx(everyone * share_of_users, abs=1)
    for run in runs:
        lists, expected = (pq.read_table(each / f"{run.name}-lists").to_pydict() for each in (tmp_path, folder))
        assert lists.pop("score") == pytest.approx(expected.pop("score"), rel=1e-5) and lists == expected
        metrics = [json.loads((each / f"{run.name}.json").read_text()) for each in (tmp_path, folder)]
        for rival, sums in metrics[1]["visits"]["test"]["sums"].items():
            assert metrics[0]["visits"]["test"]["sums"][rival] == pytest.approx(sums) and min(sums) > 0
        scores, expected = (each["test"] for each in metrics)
        assert "preference_users" in expected
        for name, value in expected.items():
            assert isinstance(value, dict) or scores[name] == pytest.approx(value), name
        for path in (folder / f"{run.name}-export").glob("*.parquet"):
            table, expected = pq.read_table(tmp_path / path.relative_to(folder)), pq.read_table(path)
            for name in expected.column_names:
                found, wanted = (np.array(each[name].to_pylist()) for each in (table, expected))
                assert (found == wanted).all() if name.endswith("_id") else np.allclose(found, wanted, atol=1e-6), name
    manifests = [json.loads((each / "robust-export/manifest.json").read_text()) for each in (tmp_path, folder)]
    assert manifests[0]["pairs"] == manifests[1]["pairs"]
