"""What a method asks of the log and of its config."""

import pyarrow.parquet as pq
import pytest
from method_cases import TRAINED
from support import train

from distrib.commands.train_options import read_config, train_options
from distrib.data.preparation.prepare import PrepareOptions, prepare
from distrib.errors import UserError

NEED_TIMES = ["pda", "tide"]


@pytest.fixture(scope="module")
def bare(log, tmp_path_factory):
    """A log of users and items alone, and its dataset."""
    folder = tmp_path_factory.mktemp("bare")
    pq.write_table(pq.read_table(log, columns=["user_id", "item_id"])[:1500], folder / "log.parquet")
    dataset = prepare(PrepareOptions(input=str(folder / "log.parquet"), out=str(folder / "dataset")))
    return {"log": folder / "log.parquet", "dataset": dataset}


@pytest.mark.parametrize("kind", ["log", "dataset"])
@pytest.mark.parametrize("method", NEED_TIMES)
def test_a_method_that_needs_times_says_so_and_leaves_nothing(bare, tmp_path, capsys, method, kind):
    with pytest.raises(UserError, match=f"method={method} needs times.*columns.time="):
        train(bare[kind], tmp_path / "run", f"method={method}")
    assert "Training" not in "".join(capsys.readouterr())
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("method", sorted(set(TRAINED) - set(NEED_TIMES)))
def test_the_others_need_neither_times_nor_ratings(bare, tmp_path, method):
    run = train(bare["dataset"], tmp_path / "run", f"method={method}", "train.max_steps=2")
    assert run.metrics["test"]["users"] > 0
    assert run.manifest.models["served"].splits == ["train", "valid", "test"]


@pytest.mark.parametrize("method", TRAINED)
def test_the_search_space_holds_only_valid_settings(method):
    search = read_config(method)["search"]
    assert "method.rate" in search and 2 <= len(search) <= 4
    for key, space in search.items():
        for value in space.get("choices") or (space["low"], space["high"]):
            assert train_options({"method": method, key: value}).flat()[key] == value
