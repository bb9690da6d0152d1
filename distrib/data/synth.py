"""A log drawn from a known model.

Users and items belong to topics. Each item has a fixed quality, and a fashion that rises and fades around a time of its
own. In each period a user picks, without repeating an item, in proportion to

    taste(user, topic of item) × quality(item) × (1 + fashion(item, period) + conformity(item, period))

where conformity grows with the item's recent picks. A rating reflects quality and taste, and never popularity.

With `events`, each pick is a view, and some are followed by a purchase. A user buys in one of their two topics and
mostly looks around in the other, and better items sell more often.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from distrib import console, files
from distrib.data.blocks import order_by, run_starts
from distrib.options import option

SIZES = {"demo": (3_000, 1_000, 100_000), "tencent": (95_709, 41_602, 2_937_228)}
TOPICS = 20
# The chance that a pick is in the user's first topic, in the second, or anywhere.
TASTE = (0.5, 0.25, 0.25)
PERIODS = 100
PERIOD_SECONDS = 7 * 86_400
START_SECONDS = 1_640_995_200
FASHION_PERIODS = 8
CONFORMITY_DECAY = 0.7
SCHEMA = pa.schema({"user_id": pa.int64(), "item_id": pa.int64(), "rating": pa.int8(), "timestamp": pa.int64()})
EVENTS_SCHEMA = SCHEMA.set(2, pa.field("event", pa.string()))
# The chance that a view of an average item leads to a purchase, in the topic that the user buys in and elsewhere.
CONVERSION = (0.3, 0.02)


@dataclass(kw_only=True)
class SynthOptions:
    """Write a synthetic log with planted taste, quality and conformity, and a popularity that drifts.

    Example:
      popshift synth out=log.parquet size=tencent
    """

    out: str = option("The Parquet file to write.")
    size: str = option("demo has 100,000 rows; tencent has the size of InvCF's Tencent set.", "demo", choices=[*SIZES])
    scale: int = option("Multiplies the users, items and rows.", 1, minimum=1, maximum=1000)
    seed: int = option("Seeds every draw.", 0, minimum=0)
    events: bool = option("Write views and purchases in place of ratings.", False)
    overwrite: bool = option("Replace a file that is already there.", False)


def synth(options: SynthOptions) -> files.Location:
    out, num_rows = files.location_of(options.out), sizes(options)[2]
    schema = EVENTS_SCHEMA if options.events else SCHEMA
    with (
        files.Output(out, "synthetic log", options.overwrite).drafted() as draft,
        pq.ParquetWriter(draft, schema, compression="zstd", use_dictionary=[schema.names[2]]) as writer,
        console.progress("Writing", num_rows, "row") as bar,
    ):
        for period in _periods(options):
            writer.write_table(period)
            bar.update(min(len(period), num_rows - bar.n))
    return out


def planted_quality(options: SynthOptions) -> np.ndarray:
    """Each item id's quality, as a standard normal score."""
    return np.random.default_rng([options.seed, 0]).standard_normal(sizes(options)[1])


def sizes(options: SynthOptions) -> tuple[int, int, int]:
    num_users, num_items, num_rows = SIZES[options.size]
    return num_users * options.scale, num_items * options.scale, num_rows * options.scale


def _search(edges: np.ndarray, values: np.ndarray, side: Literal["left", "right"]) -> np.ndarray:
    """`searchsorted`, with the values in order: among millions of edges, random ones miss the cache at every level."""
    order, found = np.argsort(values), np.empty(len(values), np.int64)
    found[order] = edges.searchsorted(values[order], side)
    return found


class _Catalogue:
    def __init__(self, quality: np.ndarray, random: np.random.Generator) -> None:
        self.quality = quality
        self.topics = random.permutation(len(quality)) % TOPICS
        self.by_topic = np.argsort(self.topics, kind="stable")
        self.topic_starts = np.searchsorted(self.topics[self.by_topic], np.arange(TOPICS + 1))
        self.peaks = random.uniform(-FASHION_PERIODS, PERIODS + FASHION_PERIODS, len(quality))
        self.heights = random.lognormal(1.0, 1.2, len(quality))
        self.herding = random.uniform(0, 2, len(quality))
        self.recent = np.zeros(len(quality))
        self.unpicked = np.ones(len(quality), bool)

    def cumulative_weights(self, period: int) -> np.ndarray:
        """Summed in topic order, from 0."""
        fashion = self.heights * np.exp(-0.5 * ((period - self.peaks) / FASHION_PERIODS) ** 2)
        weights = np.exp(0.6 * self.quality) * (1 + fashion + self.herding * np.sqrt(self.recent))
        return np.append(0, weights[self.by_topic].cumsum())

    def pick(self, cumulative: np.ndarray, topics: np.ndarray, uniform: np.ndarray) -> np.ndarray:
        """Topic -1 is the whole catalogue."""
        low = np.where(topics < 0, 0, cumulative[self.topic_starts[topics]])
        high = np.where(topics < 0, cumulative[-1], cumulative[self.topic_starts[topics + 1]])
        return self.by_topic[_search(cumulative[1:-1], low + uniform * (high - low), "right")]

    def overdue(self, period: int) -> np.ndarray:
        """Items at their peak that nobody has picked yet. Each is given one row, so that the log has every item."""
        return np.flatnonzero(self.unpicked & (np.minimum(self.peaks, PERIODS - 1) <= period))

    def record(self, items: np.ndarray) -> None:
        counts = np.bincount(items, minlength=len(self.recent))
        self.recent = CONFORMITY_DECAY * self.recent + (1 - CONFORMITY_DECAY) * counts / counts.mean()
        self.unpicked[items] = False


class _PairFilter:
    """A Bloom filter of the pairs drawn so far, at a byte a row. A false alarm only costs another draw."""

    def __init__(self, num_rows: int) -> None:
        self.bits = np.zeros(num_rows, np.uint8)

    def claim(self, users: np.ndarray, items: np.ndarray) -> np.ndarray:
        """Which of the pairs are surely new."""
        keys = (users << 32 | items).astype(np.uint64)
        for multiplier in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB):
            keys = (keys ^ keys >> 31) * np.uint64(multiplier)
        slots = ((keys >> 16) % (8 * len(self.bits))).view(np.int64)
        order = order_by(slots)
        firsts = order[run_starts(slots[order])]
        slots = slots[firsts]
        places, masks = slots >> 3, (1 << (slots & 7)).astype(np.uint8)
        is_new = np.zeros(len(users), bool)
        is_new[firsts] = self.bits[places] & masks == 0
        starts = run_starts(places)
        self.bits[places[starts]] |= np.bitwise_or.reduceat(masks, starts)
        return is_new


def _periods(options: SynthOptions) -> Iterator[pa.Table]:
    num_users, _, num_rows = sizes(options)
    random = np.random.default_rng([options.seed, 1])
    catalogue, pairs = _Catalogue(planted_quality(options), random), _PairFilter(num_rows)
    tastes = np.full((num_users, len(TASTE)), -1, np.int8)
    tastes[:, :2] = random.integers(TOPICS, size=(num_users, 2), dtype=np.int8)
    # The cap keeps the busiest user from running out of items.
    activity = np.minimum(random.lognormal(0, 0.8, num_users), 12).cumsum()
    # Purchases have draws of their own, so that the views are the rows of the log without events.
    shopping = np.random.default_rng([options.seed, 2])
    buys_in = tastes[np.arange(num_users), shopping.integers(2, size=num_users)] if options.events else None
    for period in range(PERIODS):
        size = num_rows * (period + 1) // PERIODS - num_rows * period // PERIODS
        # Every user has one period in which they surely appear.
        sure = np.arange(period, num_users, PERIODS)
        drawn = _search(activity[:-1], random.uniform(0, activity[-1], size - len(sure)), "left")
        users, items = np.concatenate([drawn, sure]), np.empty(size, np.int64)
        overdue = catalogue.overdue(period)
        items[: len(overdue)] = overdue
        pairs.claim(users[: len(overdue)], overdue)
        cumulative, waiting = catalogue.cumulative_weights(period), np.arange(len(overdue), size)
        while len(waiting):
            topics = tastes[users[waiting], random.choice(len(TASTE), len(waiting), p=TASTE)]
            items[waiting] = catalogue.pick(cumulative, topics, random.random(len(waiting)))
            waiting = waiting[~pairs.claim(users[waiting], items[waiting])]
        catalogue.record(items)
        to_taste = (tastes.take(users, axis=0) == catalogue.topics[items, None]).any(axis=1)
        opinion = 2.7 + 0.6 * catalogue.quality[items] + 0.8 * to_taste + random.normal(0, 0.7, size)
        order = order_by(seconds := random.integers(PERIOD_SECONDS, size=size))
        columns = [column[order] for column in (users, items, np.clip(np.round(opinion), 1, 5).astype(np.int8))]
        table = pa.table([*columns, START_SECONDS + period * PERIOD_SECONDS + seconds[order]], schema=SCHEMA)
        yield table if buys_in is None else _with_purchases(table, catalogue, buys_in, shopping)


def _with_purchases(
    picks: pa.Table, catalogue: _Catalogue, buys_in: np.ndarray, random: np.random.Generator
) -> pa.Table:
    """The picks as views, each followed a second later by its purchase if there is one."""
    users, items, times = (picks[name].to_numpy() for name in ("user_id", "item_id", "timestamp"))
    chances = np.where(catalogue.topics[items] == buys_in[users], *CONVERSION) * np.exp(0.4 * catalogue.quality[items])
    rows = np.repeat(np.arange(len(users)), 1 + (random.random(len(users)) < chances))
    is_purchase = np.diff(rows, prepend=-1) == 0
    columns = [users[rows], items[rows], np.where(is_purchase, "purchase", "view"), times[rows] + is_purchase]
    return pa.table(columns, schema=EVENTS_SCHEMA)
