"""A file of ids may have a header and further columns. One that is unclear is refused."""

import gzip

import pytest
from log_files import csv_text, from_text, parquet, write

from distrib.data.logs.id_files import read_ids
from distrib.errors import UserError


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    rows = [(user, f"Lamp, size {(user + step) % 9}") for user in range(1, 30) for step in range(3)]
    return from_text(
        tmp_path_factory.mktemp("ids"), csv_text(rows, ["Kunde", "item"]), "columns.user=Kunde", "split=none"
    )


FILES = {
    "plain.txt": "\ufeff3\r\n007\r\n\r\n99",
    "header.csv": "user_id\n3\n007\n99\n",
    "own header.csv": 'Those who left in May\n\n"Kunde"\n3\n007\n99\n',
    "columns.csv": "ticket;Customer ID;reason\n1;3;moved\n2;007;\n4;;\n5;99;other\n",
    "no header.csv": "3,2024-04-01\n007,2024-04-01\n99,2024-04-02\n",
    "ids.jsonl": '{"n": 1, "userId": 3}\n{"n": 2, "userId": "007"}\n{"n": 3, "userId": 99}\n',
    "unusual header.csv": "Kundennummer\n3\n007\n99\n",
    "saved index.csv": ",user_id\n0,3\n1,007\n2,99\n",
    "array.json": '[\n 3,\n "007",\n 99\n]',
    "ids.parquet": parquet(anything=["3", "007", None, "99"]),
    "ids.txt.gz": gzip.compress(b"3\n007\n99\n"),
}


@pytest.mark.parametrize("name", FILES)
def test_ids_come_as_written_and_in_order(name, dataset, tmp_path):
    assert read_ids(str(write(tmp_path / name, FILES[name])), dataset, "user") == ["3", "007", "99"]


@pytest.mark.parametrize("text", ["Lamp, size 1\nLamp, size 20\n", 'item,why\n"Lamp, size 1",x\n"Lamp, size 20",y\n'])
def test_an_id_may_have_a_comma_where_the_run_s_have(text, dataset, tmp_path):
    assert read_ids(str(write(tmp_path / "ids", text)), dataset, "item") == ["Lamp, size 1", "Lamp, size 20"]


@pytest.mark.parametrize(
    "content, expected",
    [
        ("1,3\n2,7\n", "not clear which holds the users"),
        ("ticket,who\n1,3\n2,7\n", "give that one the header user_id"),
        ("3,7,9", "3 columns"),
        ("1\n" + "x" * 5000, "longer than 1,024 bytes"),
        ("Zoë\n".encode("cp1252"), "save it as UTF-8"),
    ],
)
def test_an_unclear_file_is_refused(content, expected, dataset, tmp_path):
    with pytest.raises(UserError, match=expected):
        read_ids(str(write(tmp_path / "ids", content)), dataset, "user")
