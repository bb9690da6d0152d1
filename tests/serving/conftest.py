import pyarrow.parquet as pq
import pytest
from support import train


@pytest.fixture(scope="session")
def days(log, tmp_path_factory):
    """`log` in two files: the first nine tenths, and the rest with the user `newcomer` and the item `novelty`.

    The novelty and the newcomer both belong to taste 0.
    """
    folder, rows = tmp_path_factory.mktemp("days"), pq.read_table(log)
    old, new = rows[:8100], rows[8100:].to_pylist()
    liked = {"rating": 5.0, "timestamp": new[-1]["timestamp"]}
    # Over several days, as a day with over a third of its rows on one unknown item would be held.
    new += [
        new[-1 - 2 * user] | {"user_id": f"u{user}", "item_id": "novelty", "rating": 5.0} for user in range(0, 200, 5)
    ]
    new += [{"user_id": "newcomer", "item_id": f"i{item}", **liked} for item in range(0, 50, 5)]
    pq.write_table(old, folder / "old.parquet")
    pq.write_table(rows.from_pylist(new, rows.schema), folder / "new.parquet")
    return folder / "old.parquet", folder / "new.parquet"


@pytest.fixture(scope="session")
def cosine_run(days, tmp_path_factory):
    """With a built-in dial."""
    arguments = ["method=softmax", "method.dim=16", "train.epochs=8", "train.patience=0", "select.default_dial=0.25"]
    return train(days[0], tmp_path_factory.mktemp("cosine") / "run", *arguments)


@pytest.fixture(scope="session")
def tide_run(days, tmp_path_factory):
    return train(days[0], tmp_path_factory.mktemp("tide") / "run", "method=tide", "method.dim=16", "train.epochs=2")


@pytest.fixture(scope="session")
def robust_run(days, tmp_path_factory):
    """It ranks by history, and has pair terms."""
    arguments = ["method=robust", "method.dim=16", "train.epochs=2", "select.dial=false", "select.default_dial=0.5"]
    return train(days[0], tmp_path_factory.mktemp("robust") / "run", *arguments)
