"""One log, saved in many ways, is one dataset."""

import csv
import gzip
import json
import random
from datetime import timedelta, timezone
from zoneinfo import ZoneInfo

import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from log_files import HEADER, SECOND, columns_of, csv_text, from_text, moment, prepared, read, sample_rows, write

from distrib import cli
from distrib.data.tables import prepare_table

ROWS = sample_rows()
EXPECTED = sorted((user, item, rating, time * SECOND) for user, item, rating, time in ROWS)
CLEAN = csv_text(ROWS)
TABLE = pa.table(list(map(list, zip(*ROWS, strict=True))), names=HEADER)


@pytest.fixture(scope="module")
def fingerprint(tmp_path_factory):
    dataset = from_text(tmp_path_factory.mktemp("clean"), CLEAN)
    assert sorted(columns_of(dataset, "user", "item", "rating", "time")) == EXPECTED
    return dataset.fingerprint


def clean_rows(path, *arguments):
    rows = read(path, *arguments)[1]
    return sorted(zip(rows.user_id, rows.item_id, rows.rating, rows.time, strict=True))


def timed(spell):
    return csv_text([(*row[:3], spell(row[3])) for row in ROWS])


def dated(pattern):
    return timed(lambda time: moment(time).strftime(pattern))


TEXTS = {
    "semicolons.csv": CLEAN.replace(",", ";").replace(".", ","),
    "bom-crlf.csv": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "mixed-line-ends.csv": CLEAN.replace("\n", "\r\n", 7).rstrip(),
    "quoted.csv": csv_text(ROWS, quoting=csv.QUOTE_ALL),
    "spaces-after-commas.csv": CLEAN.replace(",", ", "),
    "title.csv": "Ratings by user, item and day\nExported 2024-03-01,,,\n\n" + CLEAN,
    "separator-hint.csv": "sep=|\n" + CLEAN.replace(",", "|"),
    "empty-rows.csv": CLEAN.replace("\n", "\n\n,,,\n  \n", 3) + ",,,\n\n",
    "joined.csv": csv_text(ROWS[:60]) + csv_text(ROWS[60:]),
    "index.csv": csv_text([(place, *row) for place, row in enumerate(ROWS)], ["", *HEADER]),
    "reordered.csv": csv_text([row[::-1] for row in ROWS[::-1]], ["Date", "Stars", "movieId", "Customer ID"]),
    "unquoted.tsv": CLEAN.replace(",", "\t").replace("\n", '\t"Weird" Al\n'),
    "spark.csv": CLEAN.replace("\n", ',"a \\"b\\" c"\n'),
    "u.data": csv_text(ROWS, None, delimiter="\t"),
    "time-first.csv": csv_text([(row[3], *row[:3]) for row in ROWS], None),
    "spaces.txt": csv_text(ROWS, None, delimiter=" "),
    "ratings.dat": csv_text(ROWS, None).replace(",", "::"),
    "log.inter": csv_text(ROWS, ["user_id:token", "item_id:token", "rating:float", "timestamp:float"], delimiter="\t"),
    "reviews.json": "".join(
        json.dumps({"reviewerID": user, "asin": item, "overall": rating, "unixReviewTime": time, "tags": [1]}) + "\n"
        for user, item, rating, time in ROWS
    ),
    "log.csv.gz": gzip.compress(CLEAN.encode()),
    "log.csv.zst": pa.compress(CLEAN.encode(), "zstd", asbytes=True),
    "ms.csv": timed(lambda time: time * 1000),
    "us-float.csv": timed(lambda time: f"{time * 10**6}.0"),
    "ns.csv": timed(lambda time: time * SECOND),
    "scientific.csv": timed(lambda time: f"{time:.9E}"),
    "thousands.csv": timed(lambda time: f"{time:,}"),
    "iso.csv": dated("%Y-%m-%dT%H:%M:%S"),
    "iso-z.csv": dated("%Y-%m-%dT%H:%M:%S.000Z"),
    "iso-offset.csv": timed(lambda time: moment(time).astimezone(timezone(timedelta(hours=-3.5))).isoformat()),
    "bigquery.csv": dated("%Y-%m-%d %H:%M:%S UTC"),
    "snowflake.csv": timed(lambda time: f"{moment(time + 3600):%Y-%m-%d %H:%M:%S}.000 +0100"),
    "athena.csv": timed(lambda time: f"{moment(time).astimezone(ZoneInfo('Asia/Tokyo')):%Y-%m-%d %H:%M} Asia/Tokyo"),
    "compact.csv": dated("%Y%m%d%H%M%S"),
    "american.csv": dated("%m/%d/%Y %I:%M %p"),
    "german.csv": dated("%d.%m.%y %H:%M"),
    "chinese.csv": dated("%Y年%m月%d日 %H:%M"),
    "oracle.csv": dated("%d-%b-%y %H:%M:%S"),
    "worded.csv": dated("%B %d, %Y %H:%M"),
}


@pytest.mark.parametrize("name", TEXTS)
def test_text(name, tmp_path):
    assert clean_rows(write(tmp_path / name, TEXTS[name])) == EXPECTED


def test_any_name_may_be_a_file_s_or_a_dataset_s(fingerprint, tmp_path):
    name = 'it\'s a "log" [1], a=b {é} 日志*.csv'
    assert prepared(write(tmp_path / name, CLEAN), tmp_path / f"{name}.out").fingerprint == fingerprint


@pytest.mark.parametrize(
    "content, arguments",
    [
        (CLEAN.encode("utf-16"), ["encoding=utf-16"]),
        (timed(lambda time: time / 86400 + 25569), ["time_format=spreadsheet"]),
        (dated("%Hh%M on %j/%Y"), ["time_format=%Hh%M on %j/%Y"]),
        (timed(lambda time: f"{moment(time + 8 * 3600):%Y-%m-%d %H:%M}"), ["timezone=Asia/Shanghai"]),
        (
            csv_text(ROWS, ['who\'s "it"', "a,b = 品", "source", "x); --"]),
            ['columns.user=who\'s "it"', "columns.item=a,b = 品", "columns.rating=3", "columns.time=x); --"]
            + ["where=source > 0"],
        ),
    ],
    ids=["utf-16", "spreadsheet", "pattern", "timezone", "odd names"],
)
def test_text_with_an_option(content, arguments, tmp_path):
    assert clean_rows(write(tmp_path / "log.csv", content), *arguments) == EXPECTED


@pytest.mark.parametrize("kind", [pa.timestamp("ms"), pa.timestamp("us", "Asia/Tokyo"), pa.float64()], ids=str)
def test_parquet_times(kind, fingerprint, tmp_path):
    seconds = TABLE["timestamp"].cast(pa.timestamp("s") if pa.types.is_timestamp(kind) else pa.int64())
    pq.write_table(TABLE.set_column(3, "timestamp", seconds.cast(kind)), tmp_path / "log")
    assert prepared(tmp_path / "log", tmp_path / "out").fingerprint == fingerprint


def test_spark_folder_and_glob(fingerprint, tmp_path):
    pq.write_to_dataset(TABLE, tmp_path / "log", partition_cols=["item_id"], use_deprecated_int96_timestamps=True)
    for marker in ("_SUCCESS", "._SUCCESS.crc", "_temporary/0/part-0.parquet", "item_id=000/.part-0.parquet.crc"):
        write(tmp_path / "log" / marker, "junk")
    assert prepared(tmp_path / "log", tmp_path / "folder").fingerprint == fingerprint
    assert prepared(tmp_path / "log/**/*.parquet", tmp_path / "glob").fingerprint == fingerprint


@pytest.mark.parametrize("names", ["abc", "cba"])
def test_the_order_of_files_changes_nothing(names, tmp_path):
    for name, rows in zip(names, (ROWS[:1], ROWS[1:11], ROWS[11:]), strict=True):
        write(tmp_path / "log" / f"{name}.csv", csv_text(rows))
    pieces, whole = (
        prepared(tmp_path / "log", tmp_path / "out", "split=random"),
        from_text(tmp_path, CLEAN, "split=random"),
    )
    assert pieces.fingerprint == whole.fingerprint
    assert (pieces.path / "shuffled/train.parquet").read_bytes() == (whole.path / "shuffled/train.parquet").read_bytes()


@pytest.mark.parametrize(
    "table",
    [TABLE, pl.from_arrow(TABLE), pd.DataFrame(ROWS, columns=HEADER).astype({"item_id": "category"}).iloc[::-1]],
    ids=["arrow", "polars", "pandas"],
)
def test_tables_in_memory(table, fingerprint, tmp_path):
    assert prepare_table(table, tmp_path / "out").fingerprint == fingerprint


@pytest.mark.parametrize("place, value", [(0, "someone"), (1, "999"), (2, 4.0), (3, ROWS[0][3] + 1)])
def test_any_changed_cell_changes_the_fingerprint(place, value, fingerprint, tmp_path):
    changed = (*ROWS[0][:place], value, *ROWS[0][place + 1 :])
    assert from_text(tmp_path, csv_text([changed, *ROWS[1:]])).fingerprint != fingerprint


def test_integer_ids_are_one_dataset_as_text_integers_or_floats(tmp_path):
    text = from_text(tmp_path, "user,item\n10,1\n9,2\n,3\n", "split=none")
    assert text.ids("user").to_pylist() == [9, 10]
    for kind in (pa.int32(), pa.float64()):
        pq.write_table(pa.table({"user": pa.array([10, 9, None], kind), "item": [1, 2, 3]}), tmp_path / "log.parquet")
        assert prepared(tmp_path / "log.parquet", tmp_path / str(kind), "split=none").fingerprint == text.fingerprint


def random_id(generator):
    pieces = [
        "007",
        "7",
        "NA",
        "null",
        "1e3",
        "-0",
        "=1+1",
        "é",
        "用户",
        "🙂",
        " ",
        ",",
        ";",
        "\t",
        "\n",
        '"',
        "'",
        "\\",
    ]
    text = "".join(generator.choices(pieces, k=generator.randint(1, 4)))
    return generator.choice([text, text, str(generator.randint(-(2**64), 2**64))]) if text.strip() else "blank"


def iso_nanoseconds(time):
    return f"{moment(time // SECOND):%Y-%m-%dT%H:%M:%S}.{time % SECOND:09}Z"


WRITERS = {
    "csv": lambda path, rows: write(path, csv_text(rows, ["user", "item", "time"])),
    "tsv": lambda path, rows: write(
        path,
        csv_text(
            [(*row[:2], f"{row[2] // SECOND}.{row[2] % SECOND:09}") for row in rows],
            ["user", "item", "time"],
            delimiter="\t",
        ),
    ),
    "jsonl": lambda path, rows: write(
        path, "\n".join(json.dumps({"user": u, "item": i, "time": iso_nanoseconds(t)}) for u, i, t in rows)
    ),
    **{
        f"parquet-{zone}": lambda path, rows, zone=zone: pq.write_table(
            pa.table(
                list(map(list, zip(*rows, strict=True))),
                pa.schema({"user": pa.string(), "item": pa.string(), "time": pa.timestamp("ns", zone)}),
            ),
            path,
        )
        for zone in (None, "UTC")
    },
}


@pytest.mark.parametrize("form", WRITERS)
@pytest.mark.parametrize("seed", range(2))
def test_any_ids_and_times_come_back_unchanged(form, seed, tmp_path):
    generator = random.Random(seed)
    rows = [(random_id(generator), random_id(generator), generator.randrange(2**63)) for _ in range(300)]
    WRITERS[form](tmp_path / "log", rows)
    dataset = prepared(tmp_path / "log", tmp_path / "out", "repeats=true")
    assert sorted(columns_of(dataset, "user", "item", "time")) == sorted(rows)


def test_any_ids_come_back_unchanged_in_recommendations(tmp_path):
    generator = random.Random(2)
    rows = [(random_id(generator), random_id(generator), generator.randrange(2**62)) for _ in range(60)]
    dataset = prepared(WRITERS["csv"](tmp_path / "log", rows), tmp_path / "out", "split=none")
    cli.dispatch(["train", f"data={dataset.path}", f"out={tmp_path / 'run'}", "method=popular", "device=cpu"])
    unseen = {(one[0], other[1]) for one in rows for other in rows} - {row[:2] for row in rows}
    for name in ("lists.csv", "lists.parquet"):
        cli.dispatch(["recommend", f"run={tmp_path / 'run'}", f"out={tmp_path / name}", "k=60", "spreadsheet=false"])
    with open(tmp_path / "lists.csv", encoding="utf-8", newline="") as text:
        for lists in (csv.DictReader(text), pq.read_table(tmp_path / "lists.parquet").to_pylist()):
            assert {(row["user_id"], row["item_id"]) for row in lists} == unseen


@pytest.mark.parametrize(
    "name, rows, users",
    [
        ("logs/ciao.csv", 143_217, 5_868),
        ("logs/ml-latest-small.csv", 100_836, 610),
        ("logs/movietweetings.dat", 100_000, 16_554),
        ("logs/tencent.parquet", 1_815_498, 95_708),
        ("forms/amazon-header.csv", 2_000, 1_988),
        ("forms/amazon-no-header.csv", 2_000, 1_988),
        ("forms/tabs-in-a-csv.csv", 2_000, 874),
        ("forms/yoochoose-float-times.txt", 2_000, 528),
    ],
)
def test_real_logs_need_no_option(name, rows, users, real_data, tmp_path):
    manifest = prepared(real_data / name, tmp_path / "out").manifest
    assert manifest["rows_read"] == rows == sum(manifest["rows"].values()) + sum(manifest["dropped"].values())
    assert manifest["users"] == users
    assert manifest["has_times"] == ("tencent" not in name)
