"""What a catalogue's columns are is checked against the data, has an option, and holds for every later file."""

import json
import random

import numpy as np
import pandas as pd
import pytest
from log_files import START, csv_text, moment, prepared, refusal, write

import distrib
from distrib.data.preparation.extend import extend
from distrib.errors import UserError

DAY = 86_400
LOGGED, ITEMS = range(1, 51), range(1, 61)
_random = random.Random(0)
# Some items are far more popular than others, in no order.
POPULARITY = dict(zip(LOGGED, _random.sample([1 / (3 + place) for place in range(50)], 50), strict=True))
PICKS = [*LOGGED, *_random.choices(LOGGED, list(POPULARITY.values()), k=1500)]
ROWS = [(f"u{_random.randrange(300)}", f"K{item}", START + place * 3000) for place, item in enumerate(PICKS)]
EVEN_ROWS = [(f"u{place // 7}", f"K{1 + place % 50}", START + place * 3000) for place in range(500)]


def day(days):
    return f"{moment(START + days * DAY):%F}"


def scattered(item):
    return random.Random(item).randrange(5000)


@pytest.fixture
def built(tmp_path):
    def build(*arguments, rows=ROWS, text=None, **cells):
        columns = {"sku": "K{}".format} | cells
        text = text or csv_text([[cell(item) for cell in columns.values()] for item in ITEMS], list(columns))
        log, items = write(tmp_path / "log", csv_text(rows, ["user", "item", "time"])), write(tmp_path / "items", text)
        return prepared(log, tmp_path / "out", "overwrite=true", f"catalog={items}", *arguments)

    return build


def kinds(dataset):
    return dataset.manifest["catalog"]["columns"]


def chosen(dataset, condition):
    return sorted(int(id[1:]) for id in dataset.ids("item").filter(dataset.catalog.where(condition)).to_pylist())


def tokens(dataset):
    return pd.read_parquet(dataset.catalog.path_of("vocabulary.parquet")).groupby("field").token.apply(set).to_dict()


def on_offer(dataset):
    listed = dataset.catalog.listed
    return len(ITEMS) if listed is None else np.count_nonzero(listed <= ROWS[-1][2] * 10**9)


def test_the_id_is_the_column_that_holds_the_log_s_ids(built, capsys):
    variants = [(f"lamp-{(item + 1) // 2}", "Lamp" * (item % 2), f"K{item}", item % 9) for item in ITEMS]
    rows = [*variants, ("lamp-1", "", "", ""), *variants[:3]]
    entry = built(text=csv_text(rows, ["Handle", "Title", "Variant SKU", "Variant Grams"])).manifest["catalog"]
    assert (entry["id"], entry["items"], entry["dropped"]) == ("Variant SKU", 60, {"missing_id": 1, "copy": 3})
    assert "3 that repeat another exactly" in capsys.readouterr().out
    assert built("catalog_id=new", new=lambda item: f"K{item + 5}").num_items == 65


def test_a_saved_index_is_not_the_id_and_records_stay_text(built):
    rows = [(user, int(item[1:]), time) for user, item, time in ROWS]
    records = [
        {"n": item - 1, "sku": item, "details": {"brand": "ab"[item % 2]}, "paths": [["a", "b"]]} for item in ITEMS
    ]
    dataset = built(rows=rows, text="\n".join(map(json.dumps, records)))
    assert dataset.manifest["catalog"]["id"] == "sku" and kinds(dataset)["details"] == "text"
    assert dataset.catalog.where("(details->>'brand') = 'a' AND list_contains(paths, 'b')").sum() == 30


def test_a_listing_date_comes_before_the_item_s_first_row(built, capsys):
    offer = {"Date sale price starts": lambda item: day(90) * (item > 48)}
    dataset = built(crawl_timestamp=lambda item: day(90), created_at=lambda item: day(80), **offer)
    assert dataset.catalog.listed is None and "catalog_listed=created_at makes it one" in capsys.readouterr().out
    dates = {"上架时间": lambda item: day(-item if item <= 56 else 400)}
    assert on_offer(built(**dates)) == 56 and on_offer(built("catalog_listed=none", **dates)) == 60
    films = "".join(f"K{item}|Film {item}|01-Jan-{1970 + item}|{day(300)}\n" for item in ITEMS)
    assert on_offer(built("catalog_listed=3", text=films)) == 54
    assert on_offer(built("catalog_listed=year", year=lambda item: 1970 + item)) == 54


def test_a_few_unreadable_dates_are_empty_and_counted(built):
    odd = {3: "0001-01-01T00:00:00Z", 4: "0000-00-00", 59: "Coming soon", 60: day(400)}
    dataset = built(release_date=lambda item: odd.get(item, day(-item)))
    assert dataset.manifest["catalog"]["dropped"] == {"unreadable_date": 3} and on_offer(dataset) == 59


def test_a_price_is_a_number_however_it_is_written(built):
    def grouped(value, separator):
        return f"{value:,.0f}".replace(",", separator)

    prices = {
        "feed": lambda item: f"{item * 50:.2f} USD",
        "before": lambda item: f"CHF {item * 50:.2f}",
        "dollar": lambda item: f"${item * 50:,.2f}",
        "euro": lambda item: f"{grouped(item * 50, '.')},00 €",
        "rouble": lambda item: f"{grouped(item * 50, ' ')} ₽",
        "yen": lambda item: f"{item * 50:,}円",
        "real": lambda item: f"R$ {item * 50},00",
        "zloty": lambda item: f"{item * 50},00 zł",
        "round": lambda item: f"{item * 50},-",
        "dong": lambda item: f"{grouped(item * 50, '.')} ₫",
        "franc": lambda item: f"CHF {grouped(item * 50, chr(39))}.00",
        "sol": lambda item: f"S/ {item * 50}",
        "spelt": lambda item: f"{item * 50} dollars",
        "from": lambda item: f"{'From ' * (item > 50)}${item * 50}",
        "dash": lambda item: "—" if item == 40 else item * 50.0,
        "free": lambda item: "Free to Play" if item > 48 else item * 50.0,
    }
    codes = {"group": lambda item: f"G{item // 2}" + " " * (item % 2), "tier": lambda item: f"${5 + item % 2}.99"}
    dataset = built(**{f"{name} price": cell for name, cell in prices.items()}, **codes)
    assert kinds(dataset) == {f"{name} price": "number" for name in prices} | dict.fromkeys(codes, "category")
    assert chosen(dataset, " AND ".join(f'"{name} price" BETWEEN 950 AND 1100' for name in prices)) == [19, 20, 21, 22]
    assert len(chosen(dataset, "tier < 6")) == 30 and chosen(dataset, "\"group\" = 'G3'") == [6, 7]
    odd = {"dash": 1, "free": 12, "from": 10}
    assert dataset.manifest["catalog"]["dropped"] == {f"unreadable_{name} price": count for name, count in odd.items()}


def test_a_list_is_one_in_a_condition_too(built):
    dataset = built(
        genres=lambda item: "|".join(["Drama", "Comedy", "Kids' TV"][item % 3 :]),
        标签=lambda item: "，".join(["包邮", "特价", "新品", "夏季"][item % 3 :][:2]),
        publisher=lambda item: f"{'ABCD'[item % 4]}lder &amp; Sons",
        title=lambda item: ["รองเท้าวิ่ง", "เสื้อกันฝน"][item % 2] + "".join(random.Random(item).choices("กขคงจฉชซ", k=6)),
    )
    assert kinds(dataset) == {"genres": "list", "标签": "list", "publisher": "category", "title": "text"}
    assert len(chosen(dataset, "list_contains(genres, 'Comedy') AND list_contains(genres, 'Kids'' TV')")) == 40
    assert len(tokens(dataset)["标签"]) == 4 and {"รอง", "กัน"} <= tokens(dataset)["title"]
    columns, fields = dataset.catalog.feature_columns, dataset.catalog.schema["fields"]
    assert [fields[place]["kind"] for place in set(columns[dataset.catalog.features[0]])] == list(
        kinds(dataset).values()
    )


def test_a_column_that_tracks_the_log_s_counts_is_no_feature(built):
    order = sorted(ITEMS, key=lambda item: -POPULARITY.get(item, 0))
    columns = {
        "verkauft": lambda item: round(9000 * POPULARITY.get(item, 0) * random.Random(item).uniform(0.7, 1.3)),
        "umsatz": lambda item: f"{777 * POPULARITY.get(item, 0):.2f} €",
        "platz": lambda item: order.index(item) + 1,
        "gewicht": scattered,
        "age_rating": lambda item: [0, 6, 12][item % 3],
    }
    dataset = built(**columns)
    assert kinds(dataset) == {"gewicht": "number"} and chosen(dataset, "platz = 1 AND umsatz > 200") == order[:1]
    wanted = "catalog_kinds={Age_Rating:category,gewicht:none,platz:number}"
    assert kinds(built(wanted, **columns)) == {"platz": "number", "age_rating": "category"}


def test_counts_are_no_features_where_the_log_could_not_show_what_they_track(built):
    columns = {"销量": scattered, "pages": scattered, "jahr": lambda item: 1950 + item}
    assert kinds(built(rows=EVEN_ROWS, **columns)) == {"pages": "number", "jahr": "number"}


def test_a_later_file_keeps_each_column_s_name_and_type(built, tmp_path):
    cells = {
        "price": lambda item: f"{item},50 €",
        "tags": lambda item: f"t{item % 3};x",
        "size": lambda item: "SM"[item % 2],
    }
    first = built(stock=lambda item: 5, **cells)

    def updated(name, text):
        return extend(first, first.splits, None, tmp_path / name, str(write(tmp_path / f"{name}.csv", text)))

    stocked = updated("stock", "SKU;Stock\nK2;0\nK3;0\nK4;many\n")
    assert chosen(stocked, "stock = 0") == [2, 3] and chosen(stocked, "stock IS NULL") == [4]
    assert np.array_equal(stocked.catalog.features, first.catalog.features)
    changed = updated("changed", "sku,Price,TAGS,size\nK7,1.200 €,t0,10.0\nK99,Free,t0,12\n")
    assert chosen(changed, "price = 1200 AND size = '10.0'") == [7] and chosen(changed, "tags = ['t0']") == [7, 99]
    with pytest.raises(UserError, match="has none of the columns"):
        updated("other", "sku,colour\nK1,red\n")
    assert chosen(updated("renamed", "stock,Artikel\n9,K8\n"), "stock = 9") == [8]
    with pytest.raises(UserError, match="has no column of ids, such as 'sku'"):
        updated("nameless", "size,stock\nS,1\n")


@pytest.mark.parametrize("indent", [None, 2])
def test_a_json_array_is_read_however_long_its_line(indent, built):
    records = [{"id": f"K{item}", "colour": "rgb"[item % 3], "note": "x" * 20_000} for item in ITEMS]
    assert kinds(built(text=json.dumps(records, indent=indent)))["colour"] == "category"


@pytest.mark.parametrize(
    "text, argument, expected",
    [
        ("{'sku': 'K1', 'tags': ['a', 'b']}\n" * 3, "seed=0", "line 1: malformed JSON; this is not JSON"),
        ("sku,price\nK1,2\n", "catalog_id=code", "no column 'code' for catalog_id= among sku, price"),
        ("sku,price\nK1,2\n", "catalog_listed=since", "no column 'since' for catalog_listed="),
        ("sku,price\nK1,2\n", "catalog_kinds={cost:number}", "no column 'cost' for catalog_kinds="),
        ("sku,price\nK1,2\n", "catalog_kinds={price:money}", "is not one of category"),
    ],
)
def test_a_bad_catalogue_or_option_is_named(text, argument, expected, tmp_path):
    log, items = write(tmp_path / "log", csv_text(ROWS[:99], ["user", "item", "time"])), write(tmp_path / "items", text)
    assert expected in refusal(log, tmp_path / "out", f"catalog={items}", argument)


def test_a_data_frame_is_a_catalogue(tmp_path):
    frame = pd.DataFrame({"colour": ["red", "blue"] * 30}, pd.RangeIndex(1, 61, name="item"))
    log = {"user": [row[0] for row in ROWS], "item": PICKS}
    dataset = distrib.prepare(log, tmp_path / "out", catalog=frame, catalog_kinds={"colour": "text"})
    assert dataset.num_items == 60 and kinds(dataset) == {"colour": "text"}


def test_a_company_s_name_is_no_list(built):
    dataset = built(maker=lambda item: f"{['Acme', 'Bolt', 'Crane'][item % 3]}, Inc.")
    assert kinds(dataset)["maker"] == "category" and len(chosen(dataset, "maker = 'Acme, Inc.'")) == 20


def test_a_listing_date_may_name_its_zone_by_letters(built):
    dataset = built(open_date=lambda item: f"{day(-item)} 16:00:00 {['PST', 'PDT'][item % 2]}")
    assert set(dataset.catalog.listed // 10**9 % DAY) == {0, 23 * 3600}
