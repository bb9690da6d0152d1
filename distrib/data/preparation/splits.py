"""The rules that put each row in a split."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from fractions import Fraction
from itertools import accumulate
from pathlib import Path

import numpy as np
import pyarrow as pa

from distrib.data.blocks import Block, Piles, mapped, offsets_of, order_by, take
from distrib.data.database import Database, open_database
from distrib.data.dataset import SIDES, Side
from distrib.data.preparation.coding import IdsByCode, draw, keys_of
from distrib.data.preparation.pairs import distinct_pairs, runs
from distrib.data.prepare_options import SplitOptions
from distrib.errors import UserError

USUAL = ["train", "valid", "test"]
NEED_TIMES = ("temporal", "last", "windows", "weekend")
TRAIN_TO_VALID = [6.0, 1.0]
WINDOWS = 10
LONGTAIL_GROUPS = 50
LONGTAIL_GAMMAS = (200, 10, 2)
LONGTAIL_TEST_SHARE = 0.1


@dataclass
class Unsplit:
    """A log's rows, each pile sorted by pair."""

    piles: Piles
    ordinary: Callable[[], Iterator[Block]]  # the rows that decide an everyday split's cuts
    ids: dict[Side, IdsByCode]
    options: SplitOptions
    cuts: list[int] | None  # `cuts=`
    scratch: Path


@dataclass
class Splitting:
    names: list[str]
    place: Callable[[Block], np.ndarray]  # each row's place in `names`; a row past them is dropped
    cuts: list[int] = field(default_factory=list)  # on a split by time, where each after the first begins


class Ranks:
    """The order of more integers than fit in memory."""

    def __init__(self, parts: Iterable[np.ndarray], scratch: Path) -> None:
        lengths = []

        def in_order() -> Iterator[Block]:
            for part in filter(len, parts):
                lengths.append(len(part))
                yield {"key": np.sort(part)}

        keys = mapped(in_order(), {"key": "int64"}, scratch=scratch)["key"]
        self.total = len(keys)
        self.parts = np.split(keys, offsets_of(np.array(lengths, np.int64))[1:-1])

    def below(self, key: int) -> int:
        if not -(2**63) <= key < 2**63:
            return self.total * (key > 0)
        return sum(int(part.searchsorted(key)) for part in self.parts)

    def at(self, rank: int) -> int:
        low, high = min(int(part[0]) for part in self.parts), max(int(part[-1]) for part in self.parts)
        while low < high:
            middle = (low + high + 1) // 2
            low, high = (middle, high) if self.below(middle) <= rank else (low, middle - 1)
        return low

    def quantile(self, share: float) -> int:
        return self.at(int(share * (self.total - 1)))

    def cuts(self, ratios: list[float]) -> list[int]:
        """The keys at which each later share begins: the nearest boundaries between two keys."""
        bounds, cuts = list(accumulate(map(Fraction, ratios))), []
        for bound in bounds[:-1]:
            rank = min(self.total - 1, round(self.total * bound / bounds[-1]))
            key = self.at(rank) if self.total else 0
            cuts.append(key if 2 * rank <= self.below(key) + self.below(key + 1) else key + 1)
        return cuts


def split_at(names: list[str], cuts: list[int]) -> Splitting:
    return Splitting(names, lambda rows: _place(rows["time"], cuts), cuts)


def split_temporal(log: Unsplit) -> Splitting:
    times = (rows["time"] for rows in log.ordinary())
    return split_at(USUAL, log.cuts or Ranks(times, log.scratch).cuts(log.options.ratios))


def split_random(log: Unsplit) -> Splitting:
    # By the ids' hashes and not their codes, so that one id more leaves the other pairs where they were.
    keys = {side: keys_of(log.ids[side].values) for side in SIDES}

    def draws(rows: Block) -> np.ndarray:
        return draw(log.options.seed, *(keys[side][rows[side]] for side in SIDES))

    cuts = Ranks(map(draws, log.ordinary()), log.scratch).cuts(log.options.ratios)
    return Splitting(USUAL, lambda rows: _place(draws(rows), cuts))


def split_none(log: Unsplit) -> Splitting:
    return Splitting(["train"], lambda rows: np.zeros_like(rows["split"]))


def set_ties_apart(database: Database) -> None:
    """In the view `log`, a user's rows of one time come to lie a nanosecond apart, in the order of the files."""
    database.run("ALTER VIEW log RENAME TO tied")
    database.run(
        """CREATE VIEW log AS
        SELECT * REPLACE (max(time - place) OVER (PARTITION BY user_id ORDER BY place) + place AS time) FROM (
            SELECT *, row_number() OVER (PARTITION BY user_id ORDER BY time, arrival) AS place
            FROM (SELECT *, row_number() OVER () AS arrival FROM tied))"""
    )


def split_last(log: Unsplit) -> Splitting:
    """After `set_ties_apart`. A user with under three rows stays in train."""

    def place(rows: Block) -> np.ndarray:
        order, places = order_by(rows["user"], rows["time"]), np.zeros_like(rows["split"])
        starts, lengths = runs(rows["user"])
        ends = (starts + lengths)[lengths >= len(USUAL)]
        places[order[ends - 2]], places[order[ends - 1]] = 1, 2
        return places

    return Splitting(USUAL, place)


def split_windows(log: Unsplit) -> Splitting:
    firsts, lasts = zip(*((int(rows["time"].min()), int(rows["time"].max())) for rows in log.piles), strict=True)
    cut = max(lasts) - (max(lasts) - min(firsts)) // WINDOWS
    users = np.concatenate([np.unique(rows["user"][rows["time"] >= cut]) for rows in log.piles])
    halves = np.zeros(len(log.ids["user"]), np.int8)
    halves[users[draw(log.options.seed, users).argsort(kind="stable")]] = 1 + _tiles(len(users), 2)
    return Splitting(USUAL, lambda rows: halves[rows["user"]] * (rows["time"] >= cut))


def split_weekend(log: Unsplit) -> Splitting:
    def mark_weekends(rows: Block) -> Block:
        database.store("times", pa.table({"place": np.arange(len(rows["time"])), "time": rows["time"] // 1000}))
        weekend = database.table("SELECT isodow(make_timestamptz(time)) >= 6 FROM times ORDER BY place")
        return rows | {"split": weekend.column(0).to_numpy() * np.int8(2)}

    with open_database(log.scratch, log.options.timezone) as database:
        log.piles.update(mark_weekends)
    weekdays = (_pair_draws(take(rows, rows["split"] == 0), log) for rows in log.piles)
    cuts = Ranks(weekdays, log.scratch).cuts(TRAIN_TO_VALID)
    return Splitting(USUAL, lambda rows: np.maximum(rows["split"], _place(_pair_draws(rows, log), cuts)))


def split_longtail(log: Unsplit) -> Splitting:
    counts = np.zeros(len(log.ids["item"]), np.int64)
    for rows in log.piles:
        np.add.at(counts, distinct_pairs(rows)["item"], 1)
    if (num_items := int(np.count_nonzero(counts))) < LONGTAIL_GROUPS:
        raise UserError(f"split=longtail needs at least {LONGTAIL_GROUPS} items, and the log has {num_items}")
    bands = np.zeros(len(counts), np.int64)
    bands[np.argsort(-counts, kind="stable")[:num_items]] = _tiles(num_items, LONGTAIL_GROUPS)
    sizes = np.bincount(bands, counts).astype(np.int64)
    ends = longtail_quotas(sizes).cumsum(axis=0)
    valid = np.round((sizes - ends[-1]) * TRAIN_TO_VALID[1] / sum(TRAIN_TO_VALID)).astype(np.int64)

    def keys(rows: Block) -> np.ndarray:
        """By band, and at random inside it."""
        return bands[rows["item"]] << 57 | _pair_draws(rows, log) >> 6

    ranks = Ranks((keys(distinct_pairs(rows)) for rows in log.piles), log.scratch)
    starts = (offsets_of(sizes)[:-1] + np.vstack([np.zeros_like(valid), ends, ends[-1] + valid])).T.ravel()
    cuts = [ranks.at(start) if start < ranks.total else 2**63 - 1 for start in starts.tolist()]
    places = np.tile(np.array([*range(2, 2 + len(ends)), 1, 0], np.int8), LONGTAIL_GROUPS)
    names = ["train", "valid", *(f"test_gamma{gamma}" for gamma in LONGTAIL_GAMMAS)]
    return Splitting(names, lambda rows: places[np.searchsorted(cuts, keys(rows), "right") - 1])


def longtail_quotas(sizes: np.ndarray) -> np.ndarray:
    """Pairs [test set, group]. If a group cannot supply them, all the sets shrink alike and keep their shapes."""
    shapes = np.array(LONGTAIL_GAMMAS, float)[:, None] ** -np.linspace(0, 1, len(sizes))
    wanted = LONGTAIL_TEST_SHARE * sizes.sum() * shapes / shapes.sum(axis=1, keepdims=True)
    return np.floor(wanted * min(1.0, (sizes / wanted.sum(axis=0)).min())).astype(np.int64)


RULES: dict[str, Callable[[Unsplit], Splitting]] = {
    "temporal": split_temporal,
    "random": split_random,
    "none": split_none,
    "last": split_last,
    "windows": split_windows,
    "longtail": split_longtail,
    "weekend": split_weekend,
}


def _pair_draws(rows: Block, log: Unsplit) -> np.ndarray:
    return draw(log.options.seed, rows["user"], rows["item"])


def _place(keys: np.ndarray, cuts: list[int]) -> np.ndarray:
    return sum(((keys >= cut).view(np.int8) for cut in cuts), np.zeros(len(keys), np.int8))


def _tiles(count: int, tiles: int) -> np.ndarray:
    """The tile of each of `count` things in a row. The first tiles take one more where they do not divide."""
    return np.repeat(np.arange(tiles), count // tiles + (np.arange(tiles) < count % tiles))
