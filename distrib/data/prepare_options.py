"""The options of `popshift prepare`. `train` imports them too, so nothing heavy is imported here."""

from dataclasses import dataclass, field

from distrib.options import option

SPLIT_RULES = ("temporal", "random", "none", "given", "last", "windows", "longtail", "weekend")
FORMATS = ("delimited", "lists")
COLUMN_KINDS = ("category", "list", "text", "number", "vector", "none")
# Ratings and weights are stored as float32.
LARGEST_VALUE = 1e38


@dataclass(kw_only=True)
class Columns:
    user: str | None = option("The user column: its name, or its number from 1. Found by itself if left out.", None)
    item: str | None = option("The item column.", None)
    time: str | None = option("The time column, or none to ignore times.", None)
    rating: str | None = option("The rating column, or none to ignore ratings.", None)
    weight: str | None = option("A column of weights, such as quantities, or none. A negative one is a return.", None)
    event: str | None = option("The column of events, such as view or purchase, or none to ignore events.", None)


@dataclass(kw_only=True)
class SplitOptions:
    """How a log is read, filtered and split."""

    split: str | None = option(
        "How rows are held out. The default is given for a folder of train, val and test files, "
        "temporal for a log with times, and random for one without.",
        None,
        choices=SPLIT_RULES,
    )
    ratios: list[float] = option("Sizes of train, valid and test, for temporal and random.", [8, 1, 1], above=0)
    cuts: list[str] | None = option("The dates on which valid and test begin, for temporal, in place of ratios.", None)
    columns: Columns = field(default_factory=Columns)
    seed: int = option("Seeds the random splits and the shuffled copy.", 0, minimum=0)
    min_count: int = option("Keep users and items that have this many distinct partners (the k-core).", 1, minimum=1)
    min_rating: float | None = option(
        "Rows rated lower are seen but not liked. The default is above half the rating scale for temporal, random "
        "and none; the other splits like every row.",
        None,
        minimum=-LARGEST_VALUE,
        maximum=LARGEST_VALUE,
    )
    weights: dict[str, float] | None = option(
        "The weight of each event, such as {view:1,purchase:5}.", None, minimum=0, maximum=LARGEST_VALUE
    )
    hits: list[str] | None = option("The events that count as hits, such as [purchase]. By default, all.", None)
    seen: list[str] | None = option("The events after which an item is not offered again. By default, all.", None)
    catalog: str | None = option("A table of the items, with their categories, text, numbers or vectors.", None)
    catalog_id: str | None = option("The catalogue's id column. By default, the one that holds the log's ids.", None)
    catalog_listed: str | None = option("The catalogue's column of listing dates, or none if it has none.", None)
    catalog_kinds: dict[str, str] | None = option(
        "What the catalogue's columns hold, such as {price:number,views:none}. The kind none is no feature.",
        None,
        choices=COLUMN_KINDS,
    )
    catalog_select: str | None = option("A DuckDB query that reshapes the catalogue, which it calls catalog.", None)
    catalog_encoding: str | None = option("The catalogue's encoding, where it is not the log's.", None)
    select: str | None = option("A DuckDB query that reshapes the log, which it calls log, before it is read.", None)
    where: str | None = option("An SQL condition on the log's columns, such as \"event = 'purchase'\".", None)
    since: str | None = option("Keep rows from this date or time on, such as 2024-01-31.", None)
    until: str | None = option("Keep rows before this date or time.", None)
    repeats: bool = option("Keep every row of a user and item, instead of the latest in each split.", False)
    timezone: str = option("The zone of times that name none, and of weekends, such as Asia/Shanghai.", "UTC")
    time_format: str | None = option(
        "How times are written, where the log cannot settle it: s, ms, us, ns, spreadsheet (days since 1900), "
        "day_first, month_first, or a strptime pattern.",
        None,
    )
    format: str | None = option("What space-separated lines are, where a file cannot settle it.", None, choices=FORMATS)
    quote: str | None = option("The character that quotes cells, or none, where a file cannot settle it.", None)
    missing: list[str] | None = option("Ids that stand for no id, such as [NA]; [] keeps such words as ids.", None)
    encoding: str = option("The encoding of text files, such as utf-16 or cp1252.", "utf-8")


@dataclass(kw_only=True)
class PrepareOptions(SplitOptions):
    """Turn a log of users, items, and optionally times and ratings, into a dataset to train on.

    Example:
      popshift prepare input=ratings.csv out=dataset
    """

    input: str = option("The log: a file, a folder or a glob, local or s3://.")
    out: str = option("The folder to write the dataset to.")
    overwrite: bool = option("Replace a dataset that is already there.", False)
