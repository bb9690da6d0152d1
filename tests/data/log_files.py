"""Small logs for the data tests, and plain-Python views of the datasets made from them."""

import csv
import io
import random
import tempfile
from datetime import UTC, datetime
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from distrib import options
from distrib.data.database import open_database
from distrib.data.logs.log import LogReader
from distrib.data.logs.sources import find_sources
from distrib.data.preparation.prepare import prepare
from distrib.data.prepare_options import PrepareOptions, SplitOptions
from distrib.errors import UserError

HEADER = ["user_id", "item_id", "rating", "timestamp"]
SECOND = 10**9
START = 1_700_000_040


def sample_rows(count=120, seed=0, users=15, items=30):
    """Distinct pairs with zero-padded items, half-star ratings, and times on whole minutes over three months."""
    generator = random.Random(seed)
    pairs = generator.sample([(f"u{user}", f"{item:03}") for user in range(users) for item in range(items)], count)
    minutes = generator.sample(range(130_000), count)
    return [
        (*pair, generator.choice([1.0, 2.5, 3.0, 4.5, 5.0]), START + 60 * minute)
        for pair, minute in zip(pairs, minutes, strict=True)
    ]


def moment(seconds):
    return datetime.fromtimestamp(seconds, UTC)


def csv_text(rows, header=HEADER, **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n"} | dialect).writerows([header, *rows] if header else rows)
    return text.getvalue()


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def prepared(input, out, *arguments):
    """Prepares `input` with options as they are typed on the command line."""
    given = options.split_arguments([f"input={input}", f"out={out}", *arguments])
    return prepare(options.build(PrepareOptions, given))


def from_text(folder, text, *arguments):
    return prepared(write(folder / "log.csv", text), folder / "dataset", "overwrite=true", *arguments)


def refusal(input, out, *arguments):
    """The one-line error of a `prepare` that must fail and leave nothing behind."""
    with pytest.raises(UserError) as caught:
        prepared(input, out, *arguments)
    assert not out.exists()
    assert "\n" not in str(caught.value)
    return str(caught.value)


def rows_of(dataset):
    """Every row as a dict, with the log's own ids and the split's name."""
    users, items = dataset.ids("user").to_pylist(), dataset.ids("item").to_pylist()
    return [
        row | {"user": users[row["user"]], "item": items[row["item"]], "split": dataset.splits[row["split"]]}
        for row in pq.read_table(dataset.path / "rows.parquet").to_pylist()
    ]


def columns_of(dataset, *names):
    return [tuple(row[name] for name in names) for row in rows_of(dataset)]


def read(input, *arguments):
    """What the reader makes of a log, and its clean rows as a data frame. No dataset is built."""
    given = options.build(SplitOptions, options.split_arguments(arguments))
    with tempfile.TemporaryDirectory() as scratch, open_database(Path(scratch), given.timezone) as database:
        reader = LogReader(database, str(input), given)
        reader.add_files([find_sources(str(input))])
        return reader.finish(), database.table("FROM log").to_pandas()


def unread(input, *arguments):
    """The one line with which the reader refuses a log."""
    with pytest.raises(UserError) as caught:
        read(input, *arguments)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def parquet(**columns):
    sink = pa.BufferOutputStream()
    pq.write_table(pa.table(columns), sink)
    return sink.getvalue().to_pybytes()
