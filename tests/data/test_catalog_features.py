"""A catalogue in any form becomes features, and nothing listed after the cut changes an earlier item's."""

import json
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from log_files import SECOND, START, csv_text, moment, parquet, write

from distrib.data.catalog.build import build_catalog
from distrib.data.catalog.catalog import ALWAYS, Catalog
from distrib.data.database import open_database
from distrib.data.prepare_options import SplitOptions
from distrib.errors import UserError
from distrib.files import CheckedFile

DAY = 86_400
LOGGED = pa.array([3, 1, 2, 0, 500])
CUT = (START + 40 * DAY) * SECOND
COLOURS = ["red", "green", "blue"]


def entry(item):
    return {
        "product_id": item,
        "title": f"The {COLOURS[item % 3]} lamp, model x{item}",
        "category": ["Home & Garden", "Kids' toys"][item % 2],
        "tags": [f"t{item % 4}", f"t{4 + item % 5}"],
        "price": 1.5 * item + 0.25,
        "embedding": [item / 4, -0.5, 1.25],
        "listed_at": f"{moment(START + item * DAY):%Y-%m-%d %H:%M:%S}",
        "units_sold": item % 2,
    }


ENTRIES = [entry(item) for item in range(60)]


def as_parquet(entries):
    return parquet(**pa.Table.from_pylist(entries).to_pydict())


def as_csv(entries, join="|".join, **dialect):
    rows = [(each | {"tags": join(each["tags"])}).values() for each in entries]
    return csv_text(rows, list(entries[0]), **dialect)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    def build(content, item_ids=LOGGED, known_by=CUT, earlier=None):
        folder = Path(tempfile.mkdtemp(dir=tmp_path_factory.getbasetemp()))
        options = SplitOptions(catalog=None if content is None else str(write(folder / "items", content)))
        with open_database(folder) as database:
            ids, entry = build_catalog(database, folder / "out", options, item_ids, 4, known_by, "item_id", earlier)
        return ids, entry, Catalog(lambda name: CheckedFile(folder / "out" / name))

    return build


@pytest.fixture(scope="module")
def whole(built):
    return built(as_parquet(ENTRIES))


def tokens_of(catalog, code):
    vocabulary = pq.read_table(catalog.path_of("vocabulary.parquet")).to_pylist()
    ids = catalog.features[code][catalog.feature_weights[code] > 0]
    return {(vocabulary[id]["field"], vocabulary[id]["token"]) for id in ids}


def test_each_kind_of_column_is_used(whole):
    ids, manifest, catalog = whole
    assert ids.to_pylist() == [*LOGGED.to_pylist(), *range(4, 60)]
    kinds = {"title": "text", "category": "category", "tags": "list", "price": "number", "embedding": "vector"}
    assert manifest["columns"] == kinds
    # Words that every title has, or only one, say nothing.
    assert tokens_of(catalog, 1) == {
        *[("title", "green"), ("category", "kids' toys"), ("tags", "t1"), ("tags", "t5")],
        *[("price", "4:0"), ("price", "16:0")],
    }
    assert catalog.vectors[[0, 4]].tolist() == [[0.75, -0.5, 1.25], [0, 0, 0]]
    assert catalog.listed[[0, 4]].tolist() == [(START + 3 * DAY) * SECOND, ALWAYS]
    assert np.allclose(np.linalg.norm(catalog.feature_weights, axis=1), catalog.present)
    assert np.flatnonzero(~catalog.present).tolist() == [4] and catalog.features.max() < catalog.num_features
    assert catalog.names([1, 4]) == [ENTRIES[1]["title"], None]


@pytest.mark.parametrize(
    "content",
    [as_csv(ENTRIES[::-1]), as_csv(ENTRIES, repr, delimiter="\t"), "\n".join(map(json.dumps, ENTRIES))],
    ids=["csv", "pandas tsv", "jsonl"],
)
def test_every_form_gives_the_same_features(content, built, whole):
    ids, _, catalog = built(content)
    assert ids == whole[0] and np.array_equal(catalog.vectors, whole[2].vectors)
    assert np.array_equal(catalog.listed, whole[2].listed)
    assert all(tokens_of(catalog, code) == tokens_of(whole[2], code) for code in (0, 30, 60))


def test_any_name_may_be_a_column_s(built):
    odd = ["value", "time", "code", "token", "field", "is_known", "vector", "part", "source", "rows", "new", 'a"); --']
    columns = {name: [item + 0.5 for item in range(40)] for name in odd} | {"id": ["it's"] * 20 + ["<b>"] * 20}
    columns |= {f"emb_{place}": [place / 2] * 40 for place in range(8)} | {f"note{n}": ["x"] * 40 for n in range(8)}
    content = parquet(item_id=range(40), listed=["2020-01-01"] * 40, **columns)
    ids, _, catalog = built(content)
    again = built(content, ids, None, catalog)[2]
    assert {field for field, _ in tokens_of(again, 0)} == {*odd, "id"} - {"code"}
    assert again.vectors[0].tolist() == [place / 2 for place in range(8)]


def test_a_catalogue_needs_no_header(built):
    lines = [f"{item}::Film {item} ({1990 + item % 2})::Drama|{COLOURS[item % 3]}\n" for item in range(9)]
    _, _, catalog = built("".join(lines))
    assert tokens_of(catalog, 1) == {("column2", "1991"), ("column3", "green")} and catalog.listed is None
    assert catalog.names([1]) == ["Film 1 (1991)"]


def test_items_listed_after_the_cut_change_no_earlier_one(built, whole):
    odd = {"title": "red red new", "category": "new", "tags": ["t1"] * 3, "price": 1e9}
    for entries in (ENTRIES[:41], ENTRIES[:41] + [entry(item) | odd for item in range(41, 400)]):
        ids, _, catalog = built(as_parquet(entries))
        assert ids[:42] == whole[0][:42] and catalog.num_features == whole[2].num_features
        for name in ("features", "feature_weights", "vectors"):
            assert np.array_equal(getattr(catalog, name)[:42], getattr(whole[2], name)[:42])


def test_an_update_adds_items_and_keeps_every_feature_s_id(built, whole):
    ids, _, earlier = whole
    more = [{"product_id": item, "title": "The red kettle", "category": "Kitchen"} for item in (70, 71, 1)]
    ids, _, catalog = built(as_parquet(more), ids, None, earlier)
    assert ids[-2:].to_pylist() == [70, 71] and catalog.num_features == earlier.num_features
    assert tokens_of(catalog, 62) == {("title", "red"), ("title", "kettle"), ("category", "kitchen")}
    assert tokens_of(catalog, 1) >= {("title", "kettle"), ("tags", "t1")}
    assert np.array_equal(catalog.features[2:30], earlier.features[2:30])
    assert np.array_equal(catalog.listed[:61], earlier.listed) and np.array_equal(catalog.vectors[:61], earlier.vectors)
    moved = built(None, ids[::-1], None, catalog)[2]
    assert np.array_equal(moved.features[::-1], catalog.features)
    with pytest.raises(UserError, match="item ids are integers"):
        built("product_id,title\ngift,A card\n", ids, None, catalog)


@pytest.mark.parametrize(
    "content, expected",
    [
        ("item_id,title\n1,a\n2,b\n1,c\n", "repeated id '1' in 2 rows"),
        ("item_id,title\n001,a\n002,b\n", "another form than the log, such as '001' for '1'"),
        ("item_id,title\n1,a\n2.0,b\n", "another form"),
        ("sku,title\nSKU-1,a\n", "no item in common with the log: its ids are such as 'SKU-1'"),
        ("item_id,title\n", "has no rows"),
        (parquet(item_id=[1, 2, 3], vector=[[0.5, 1], [0.5, 2], [0.5]]), "one of 1 for the item '3'"),
        (parquet(item_id=[1, 2], vector=[[0.5, 1], [0.5, float("nan")]]), "not all finite numbers, for the item '2'"),
        ("item_id,listed_at\n1,2024-01-32\n2,soon\n", "'2024-01-32'; add catalog_listed=none"),
        ("item_id,listed,launched\n1,2024-01-01,2024-01-02\n", "could be 'listed' or 'launched'"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "parquet",
)
def test_a_bad_catalogue_is_named(content, expected, built):
    with pytest.raises(UserError, match=expected):
        built(content)


def test_a_condition_chooses_items_and_can_do_nothing_else(whole, tmp_path):
    ids, _, catalog = whole
    chosen = catalog.where("category = 'Kids'' toys' AND price < 9 OR list_contains(tags, 't4') AND product_id > 50")
    assert sorted(ids.filter(chosen).to_pylist()) == [1, 3, 5, 55]
    assert np.array_equal(catalog.where("true"), catalog.present)
    secret = write(tmp_path / "notes.csv", "id\n1\n")
    for sql in ("colour = 'red'", "true; DROP TABLE catalog", f"product_id IN (FROM read_csv('{secret}'))"):
        with pytest.raises(UserError, match="items_where="):
            catalog.where(sql)
