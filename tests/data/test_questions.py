"""Every question's suggestion works as it is printed."""

import ast
import itertools
import json
import shlex
import traceback

import pytest
from log_files import START, csv_text, moment, parquet, prepared, sample_rows, write
from support import ROOT

from distrib.data.logs.unclear import Unclear

ROWS = sample_rows(240, users=12, items=30)
CLEAN = csv_text(ROWS)
ITEMS = sorted({row[1] for row in ROWS})


def table(header=True, **cells):
    """Each column is a function of a row, or a place in it."""
    rows = [[row[cell] if isinstance(cell, int) else cell(row) for cell in cells.values()] for row in ROWS]
    return csv_text(rows, list(cells) if header else None)


def timed(spell):
    return table(user=0, item=1, time=lambda row: spell(row[3]))


def dated(pattern):
    return lambda row: moment(row[3]).strftime(pattern)


def products(header, *cells):
    return csv_text([[cell(item) for cell in cells] for item in ITEMS], header)


def lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def neighbours(row):
    return " ".join(f"N{(int(row[1]) + step) % 30}" for step in range(3))


COUNT = itertools.count()
NUMBERED = table(user=0, item=lambda row: int(row[1]) + 100, time=3)
# The log, or its files; the catalogue; options; and what the first suggestion must then give.
QUESTIONS = {
    "unnamed columns": (table(Kunde=0, Artikel=1), None, [], {"users": 12, "items": 30}),
    "an order export": (
        table(
            Name=lambda row: f"#{row[3]}",
            Email=lambda row: f"{row[0]}@example.com",
            **{"Created at": dated("%F %T +0100"), "Lineitem quantity": lambda row: 1 + row[3] % 7},
            **{"Lineitem name": lambda row: f"Lamp {int(row[1]) // 3}", "Lineitem sku": 1},
        ),
        None,
        [],
        {"users": 12, "items": 30, "has_times": True},
    ),
    "a tracker's export": (
        table(
            app_id=lambda row: "store",
            collector_tstamp=dated("%F %T"),
            derived_tstamp=dated("%F %T"),
            user_id=lambda row: "member" * (row[0] == "u1"),
            user_ipaddress=lambda row: f"10.0.0.{row[3] % 7}",
            domain_userid=0,
            ti_sku=1,
        ),
        None,
        [],
        {"users": 12, "items": 30, "has_times": True},
    ),
    "no header, five columns": (
        table(
            False, user=0, game=lambda row: f"Game, part {row[1]}", verb=lambda row: "play", hours=2, _=lambda row: 0
        ),
        None,
        [],
        {"rows_read": 240, "items": 30},
    ),
    "ids in a cell": (
        table(False, row=lambda row: next(COUNT), user=0, time=dated("%F %T"), read=neighbours, shown=neighbours),
        None,
        [],
        {"rows_read": 720, "users": 12, "items": 30},
    ),
    "nested events": (
        lines(
            {"session": user, "events": [{"aid": int(row[1]), "ts": row[3], "type": "clicks"} for row in rows]}
            for user, rows in itertools.groupby(sorted(ROWS), lambda row: row[0])
        ),
        None,
        [],
        {"rows_read": 240, "users": 12, "items": 30, "has_times": True},
    ),
    "baskets": (parquet(user=range(40), item=[[n % 7, 7 + n % 5] for n in range(40)]), None, [], {"items": 12}),
    "baskets as text": (
        table(user=0, items=lambda row: neighbours(row).split()),
        None,
        [],
        {"rows_read": 720, "items": 30},
    ),
    "a record of properties": (
        lines({"anonymousId": row[0], "properties": {"product_id": row[1], "price": 1.5}} for row in ROWS),
        None,
        [],
        {"users": 12, "items": 30},
    ),
    "an app's events": (
        lines(
            {"app": 7, "userId": None, "anonymousId": row[0], "event_properties": {"song_id": row[1]}} for row in ROWS
        ),
        None,
        [],
        {"users": 12, "items": 30},
    ),
    "ids as records": (
        lines({"user": {"$oid": row[0]}, "product": {"$oid": row[1]}} for row in ROWS),
        None,
        [],
        {"users": 12, "items": 30},
    ),
    "numbered order lines": (table(item_id=lambda row: next(COUNT), user=0, product=1), None, [], {"items": 30}),
    "a third column": (table(False, user=0, item=1, plays=lambda row: row[3] % 97), None, [], {"has_ratings": False}),
    "two times": (table(user=0, item=1, opened_at=dated("%F"), paid_at=dated("%F")), None, [], {"has_times": True}),
    "table or lists": ("".join(f"{n} {n % 7} {n % 5 + 1}\n" for n in range(1, 120, 2)), None, [], {"rows_read": 60}),
    "encoding": (CLEAN.replace("u1,", "Zoë,").encode("cp1252"), None, [], {"users": 12}),
    "a wide encoding": (CLEAN.encode("utf-16"), None, [], {"users": 12}),
    "a catalogue's encoding": (
        CLEAN.replace("001", "é01"),
        products(["item_id", "title"], str, "Lampe {} à poser".format).replace("001", "é01").encode("cp1252"),
        [],
        {"items": 30},
    ),
    "an open quote": (CLEAN.replace("u1,", '"u1,', 1), None, [], {"rows_read": 240}),
    "stray quotes": (
        table(user=0, item=1, title=lambda row: {ROWS[9]: '"Live', ROWS[99]: '12"'}.get(row, "x"))
        .replace('"""Live"', '"Live')
        .replace('"12"""', '12"'),
        None,
        [],
        {"rows_read": 240},
    ),
    "a placeholder": (table(user=lambda row: "NA" if row[2] > 4 else row[0], item=1), None, [], {"users": 12}),
    "few users": (table(**{"user id": lambda row: row[0] * (row[2] > 4)}, item=1), None, ["where=item <> 'x'"], {}),
    "no times": (timed(lambda time: "soon"), None, [], {"has_times": False}),
    "times of another type": (parquet(user=range(40), item=[1, 2] * 20, time=[True] * 40), None, [], {}),
    "spreadsheet days": (timed(lambda time: time // 86400 + 25569), None, [], {"has_times": True}),
    "dates as numbers": (timed(lambda time: f"{moment(time):%y%m%d}"), None, [], {"has_times": True}),
    "two units": (timed(lambda time: time * (1000 if time % 7 else 1)), None, [], {"has_times": True}),
    "a year first": (timed(lambda time: f"24-{1 + time % 7:02}-{1 + time % 23:02}"), None, [], {}),
    "two orders": (timed(lambda time: f"{moment(time):%d/%m/%Y}") + "u1,001,01/30/2024\n", None, [], {}),
    "either order": (timed(lambda time: f"{1 + time % 11}/{1 + time % 7}/2024"), None, [], {"has_times": True}),
    "few ratings": (table(user=0, item=1, rating=lambda row: row[2] if row[2] > 4 else ""), None, [], {}),
    "zero ratings": (table(user=0, item=1, rating=lambda row: row[2] * (row[3] % 7 < 2)), None, [], {}),
    "low ratings": (table(user=0, item=1, rating=lambda row: 1 if row[3] % 7 else row[2]), None, [], {}),
    "an event without a weight": (
        table(user=0, item=1, event=lambda row: ["view", "add to cart", "dislike"][row[3] % 7 % 3]),
        None,
        ["weights={view:1}"],
        {"rows_read": 240},
    ),
    "files that differ": ({"a.csv": CLEAN, "b.csv": table(user_id=0, item_id=1, timestamp=3)}, None, [], {}),
    "a given split": ({f"{name}.csv": CLEAN for name in ("train_toys", "val_shoes", "test_kits")}, None, [], {}),
    "a variant and its parent": (
        table(user_id=0, asin=lambda row: f"B{row[1]}{row[3] % 7}", parent_asin=lambda row: f"B{row[1]}0"),
        products(["title", "parent_asin"], "Lamp {}".format, "B{}0".format),
        [],
        {"items": 30},
    ),
    "ids under no name": (
        NUMBERED,
        products(["sku", "Nummer"], "L-{}".format, lambda item: int(item) + 100),
        [],
        {"items": 30},
    ),
    "two listing dates": (
        CLEAN,
        products(["item_id", "created_at", "published at"], str, lambda _: "2020-01-01", lambda _: "2020-02-01"),
        [],
        {"items": 30},
    ),
    "no listing date": (CLEAN, products(["item_id", "launch_date"], str, lambda _: "soon"), [], {}),
    "listing dates in either order": (
        CLEAN,
        products(["item_id", "launch_date"], str, lambda item: f"{1 + int(item) % 5}/7/2020"),
        [],
        {},
    ),
    "products in a record": (
        CLEAN,
        json.dumps({"count": 31, "products": [{"id": item, "title": "Lamp"} for item in [*ITEMS, "new"]]}),
        [],
        {"items": 31},
    ),
    "a listing date without a header": (
        CLEAN,
        products(None, str, lambda item: f"Lamp {item}", lambda _: "2020-01-01", lambda _: "2020-02-01"),
        [],
        {"items": 30},
    ),
    "a row for each language": (
        CLEAN,
        products(["sku", "store", "price"], str, lambda _: "", lambda _: 5) + "001,de,\n",
        [],
        {"items": 30},
    ),
    "variants": (CLEAN, products(["item_id", "size"], str, lambda _: "S") + "001,M\n", [], {"items": 30}),
    "a long table": (
        CLEAN,
        csv_text(
            [(START, item, name, f"{name} {int(item) % 3}") for item in ITEMS for name in ("brand", "colour")],
            ["timestamp", "itemid", "property", "value"],
        ),
        [],
        {"items": 30},
    ),
}


def ask(name, folder):
    """The question, and the arguments of the command that it answers."""
    log, catalog, arguments, _ = QUESTIONS[name]
    for file, content in (log if isinstance(log, dict) else {"rows": log}).items():
        write(folder / "log" / file, content)
    arguments = [*arguments, *([f"catalog={write(folder / 'items', catalog)}"] if catalog else [])]
    with pytest.raises(Unclear) as caught:
        prepared(folder / "log", folder / "out", *arguments)
    assert "\n" not in str(caught.value) and not (folder / "out").exists()
    return caught.value, arguments


@pytest.fixture(scope="module")
def asked(tmp_path_factory):
    folders = {name: tmp_path_factory.mktemp("question") for name in QUESTIONS}
    return {name: (folder, *ask(name, folder)) for name, folder in folders.items()}


@pytest.mark.parametrize("name", QUESTIONS)
def test_the_first_suggestion_works_as_printed(name, asked):
    folder, question, arguments = asked[name]
    words = shlex.shlex(str(question).rpartition("; add ")[2], posix=True)
    words.whitespace_split, words.commenters = True, ""
    typed = list(itertools.takewhile(lambda word: "=" in word, words))
    manifest = prepared(folder / "log", folder / "out", *arguments, *typed).manifest
    assert typed and {key: manifest[key] for key in QUESTIONS[name][3]} == QUESTIONS[name][3]


def test_every_question_in_the_source_is_asked_here(asked):
    places = {
        (str(path), node.lineno)
        for path in (ROOT / "distrib").rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Call) and getattr(node.func, "id", "") == "Unclear"
    }
    frames = [traceback.extract_tb(question.__traceback__)[-1] for _, question, _ in asked.values()]
    reached = {(frame.filename, line) for frame in frames for line in range(frame.lineno, frame.end_lineno + 1)}
    # The parser's error is turned into its question in one place, and raised in another.
    assert [path.rpartition("/")[2] for path, _ in places - reached] == ["readers.py"]
