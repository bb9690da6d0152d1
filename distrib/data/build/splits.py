"""The rules that put each row of `events` in a split. Each returns the splits' names, in the order of their numbers."""

from collections.abc import Callable
from fractions import Fraction
from itertools import accumulate

import numpy as np
import pyarrow as pa

from distrib.data.database import Database, draw
from distrib.data.build.events import build_by_slices
from distrib.data.build.events import count_events
from distrib.data.prepare_options import SplitOptions
from distrib.data.logs.times import parse_date
from distrib.errors import UserError

USUAL = ["train", "valid", "test"]
NEED_TIMES = ("temporal", "windows", "weekend")
HISTOGRAM_BITS = 16
TRAIN_TO_VALID = [6.0, 1.0]
WINDOWS = 10
LONGTAIL_GROUPS = 50
LONGTAIL_GAMMAS = (200, 10, 2)
LONGTAIL_TEST_SHARE = 0.1


def split_temporal(database: Database, options: SplitOptions) -> list[str]:
    if options.cuts:
        cuts = [parse_date(database, "cuts", text) for text in options.cuts]
    else:
        cuts = _cuts(database, "SELECT time AS key FROM events", options.ratios)
    _assign(database, _place("time", cuts))
    return USUAL


def split_random(database: Database, options: SplitOptions) -> list[str]:
    _add_pair_draws(database, options.seed)
    _assign(database, _place("key", _cuts(database, "FROM events", options.ratios)))
    return USUAL


def split_none(database: Database, options: SplitOptions) -> list[str]:
    return ["train"]


def split_windows(database: Database, options: SplitOptions) -> list[str]:
    first, last = database.row("SELECT min(time), max(time) FROM events")
    cut = last - (last - first) // WINDOWS
    users = f"SELECT DISTINCT user_code FROM events WHERE time >= {cut}"
    order = draw(options.seed, "user_code")
    database.replace("halves", f"SELECT user_code, ntile(2) OVER (ORDER BY {order}, user_code) AS half FROM ({users})")
    _assign(database, f"CASE WHEN time < {cut} THEN 0 ELSE half END", "events LEFT JOIN halves USING (user_code)")
    return USUAL


def split_weekend(database: Database, options: SplitOptions) -> list[str]:
    _add_pair_draws(database, options.seed)
    # Integer division rounds towards zero, which before 1970 could cross midnight.
    weekend = "isodow(make_timestamptz(time // 1000 - (time % 1000 < 0)::BIGINT)) >= 6"
    database.replace("events", f"SELECT *, {weekend} AS weekend FROM events")
    cuts = _cuts(database, "FROM events WHERE NOT weekend", TRAIN_TO_VALID)
    _assign(database, f"CASE WHEN weekend THEN 2 ELSE {_place('key', cuts)} END")
    return USUAL


def split_longtail(database: Database, options: SplitOptions) -> list[str]:
    key = draw(options.seed, "user_code", "item_code")
    build_by_slices(
        database, "pairs", f"SELECT *, {key} AS key FROM (SELECT DISTINCT user_code, item_code FROM {{events}})"
    )
    database.replace(
        "bands",
        f"""SELECT item_code, size, ntile({LONGTAIL_GROUPS}) OVER (ORDER BY size DESC, item_code) - 1 AS band
        FROM (SELECT item_code, count(*) AS size FROM pairs GROUP BY ALL)""",
    )
    sizes = np.array([size for (size,) in database.rows("SELECT sum(size) FROM bands GROUP BY band ORDER BY band")])
    if len(sizes) < LONGTAIL_GROUPS:
        raise UserError(f"split=longtail needs at least {LONGTAIL_GROUPS} items, and the log has {len(sizes)}")
    ends = longtail_quotas(sizes).cumsum(axis=0)
    rest = sizes - ends[-1]
    columns = {f"end{test}": end for test, end in enumerate(ends)}
    columns["valid_end"] = ends[-1] + np.round(rest * TRAIN_TO_VALID[1] / sum(TRAIN_TO_VALID)).astype(np.int64)
    database.store("quotas", pa.table({"band": np.arange(len(sizes)), **columns}))
    tests = " ".join(f"WHEN place <= end{test} THEN {2 + test}" for test in range(len(ends)))
    database.replace(
        "pairs",
        f"""SELECT user_code, item_code, CASE {tests} WHEN place <= valid_end THEN 1 ELSE 0 END AS drawn FROM (
            SELECT user_code, item_code, band, row_number() OVER (PARTITION BY band ORDER BY key) AS place
            FROM pairs JOIN bands USING (item_code)) JOIN quotas USING (band)""",
    )
    _assign(database, "drawn", "events JOIN pairs USING (user_code, item_code)")
    database.run("DROP TABLE pairs")
    return ["train", "valid", *(f"test_gamma{gamma}" for gamma in LONGTAIL_GAMMAS)]


def longtail_quotas(sizes: np.ndarray) -> np.ndarray:
    """Pairs [test set, group]. If a group cannot supply them, all the sets shrink alike and keep their shapes."""
    shapes = np.array(LONGTAIL_GAMMAS, float)[:, None] ** -np.linspace(0, 1, len(sizes))
    wanted = LONGTAIL_TEST_SHARE * sizes.sum() * shapes / shapes.sum(axis=1, keepdims=True)
    return np.floor(wanted * min(1.0, (sizes / wanted.sum(axis=0)).min())).astype(np.int64)


RULES: dict[str, Callable[[Database, SplitOptions], list[str]]] = {
    "temporal": split_temporal,
    "random": split_random,
    "none": split_none,
    "windows": split_windows,
    "longtail": split_longtail,
    "weekend": split_weekend,
}


def _add_pair_draws(database: Database, seed: int) -> None:
    database.replace("events", f"SELECT *, {draw(seed, 'user_code', 'item_code')} AS key FROM events")


def _assign(database: Database, split: str, rows: str = "events") -> None:
    before = count_events(database)
    database.replace("events", f"SELECT user_code, item_code, time, rating, ({split})::TINYINT AS split FROM {rows}")
    assert count_events(database) == before


def _place(column: str, cuts: list[int]) -> str:
    return " + ".join(f"({column} >= {cut})::TINYINT" for cut in cuts)


def _cuts(database: Database, rows: str, ratios: list[float]) -> list[int]:
    """The values of `key` at which each later share begins."""
    total, low, high = database.row(f"SELECT count(*), min(key), max(key) FROM ({rows})")
    bounds = list(accumulate(map(Fraction, ratios)))
    ranks = [min(total - 1, round(total * bound / bounds[-1])) for bound in bounds[:-1]]
    return [_cut_near(database, rows, rank, low, high) if total else 0 for rank in ranks]


def _cut_near(database: Database, rows: str, rank: int, low: int, high: int) -> int:
    """The boundary between two keys that is nearest to `rank`, by narrowing a histogram: a sort would need the rows."""
    while True:
        shift = max(0, (high - low).bit_length() - HISTOGRAM_BITS)
        bins = database.table(
            f"""SELECT count(*) AS size, min(key) AS low, max(key) AS high FROM ({rows})
            WHERE key BETWEEN {low} AND {high} GROUP BY key >> {shift} ORDER BY low"""
        )
        sizes = bins["size"].to_numpy()
        place = int(np.searchsorted(sizes.cumsum(), rank, side="right"))
        rank -= int(sizes[:place].sum())
        low, high = bins["low"][place].as_py(), bins["high"][place].as_py()
        if low == high:
            return low if 2 * rank <= sizes[place] else low + 1
