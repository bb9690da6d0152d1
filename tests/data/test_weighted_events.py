import pytest
from log_files import csv_text, read, unread, write

HEADER = ["user", "item", "event", "quantity"]
ROWS = [("u", "a", "view", 1), ("u", "b", "buy", 3), ("u", "c", "buy", -2), ("u", "d", "it's spam", 1)]
ROWS += [("u", "e", "buy", ""), ("u", "f", "", 1), ("u", "g", "view", "many")]
WEIGHTS = "weights={view:1,buy:5,it's spam:0}"


def test_a_row_s_weight_is_its_event_s_times_its_own(tmp_path):
    arguments = ["columns.weight=quantity", WEIGHTS, "hits=[buy]", "seen=[buy,it's spam]"]
    log, rows = read(write(tmp_path / "log", csv_text(ROWS, HEADER)), *arguments)
    assert log.has_weights and log.dropped == {"missing_event": 1, "unreadable_weight": 1}
    assert rows.sort_values("item_id")[["item_id", "weight", "positive", "hit", "seen"]].values.tolist() == [
        ["a", 1, True, False, False],
        ["b", 15, True, True, True],
        ["c", -10, False, True, True],
        ["d", 0, False, False, True],
        ["e", 0, False, True, True],
    ]


def test_without_the_options_every_row_counts_once(tmp_path):
    log, rows = read(write(tmp_path / "log", csv_text(ROWS, HEADER)))
    assert (
        not log.has_weights
        and len(rows) == len(ROWS)
        and (rows[["weight", "positive", "hit", "seen"]] == 1).all(axis=None)
    )


def test_an_event_that_is_filtered_out_needs_no_weight(tmp_path):
    log = write(tmp_path / "log", csv_text(ROWS, HEADER))
    assert sorted(read(log, "weights={buy:2}", "where=event = 'buy'")[1].weight) == [2, 2, 2]


@pytest.mark.parametrize(
    "arguments, expected",
    [
        (["weights={view:1,buy:5}"], 'an event with no weight: "it\'s spam"'),
        (["weights={view:1,buy:-5}"], "at least 0"),
        (["weights={view:1,buy:inf}"], "finite"),
        (["weights={view:0}"], "no event a weight above 0"),
        ([WEIGHTS, "hits=[purchase]"], "hits= names 'purchase', and the events of"),
        ([WEIGHTS, "hits=[it's spam]"], "only events of weight 0"),
        (["seen=[bought]"], "seen= names 'bought'"),
        (["columns.event=kind"], "no column 'kind'"),
        (["columns.weight=event"], "cannot be used: the weight in 'event' is unreadable"),
        (["columns.weight=quantity"], "the weight inf in 'quantity' is infinite"),
    ],
)
def test_a_bad_weight_or_event_is_named(arguments, expected, tmp_path):
    log = write(tmp_path / "log", csv_text([*ROWS, ("u", "h", "buy", "inf")], HEADER))
    assert expected in unread(log, *arguments)


def test_weights_need_events(tmp_path):
    assert "found no event column" in unread(write(tmp_path / "log", "user,item\n1,2\n"), WEIGHTS)


@pytest.mark.parametrize(
    "cells",
    [
        ["1,200", "2.5", "-3"],
        ["1.200", "2,5", "(3)"],
        ["1\u00a0200,00 €", "2,50 €", "−3,00 €"],
        ["$1,200.00", "2.50", "3-"],
    ],
)
def test_amounts_are_read_as_ledgers_write_them(cells, tmp_path):
    log = write(tmp_path / "log", csv_text([("u", *cell) for cell in enumerate(cells)], ["user", "item", "paid"]))
    assert list(read(log, "columns.weight=paid")[1].sort_values("item_id").weight) == [1200, 2.5, -3]


def test_a_condition_reads_thousands_too(tmp_path):
    log = write(tmp_path / "log", 'user,item,price\nu,a,"1,200"\nu,b,20\nu,c,NA\n')
    assert list(read(log, "where=price > 100")[1].item_id) == ["a"]


@pytest.mark.parametrize("last, liked", [(-2, 2), (2, 3)])
def test_quantities_count_by_themselves_only_where_they_mark_returns(last, liked, tmp_path):
    write(tmp_path / "a.csv", "user,item,Quantity\nu,a,1\nu,b,2\n")
    write(tmp_path / "b.csv", f"user,item,Quantity\nu,b,{last}\n")
    log, rows = read(tmp_path)
    assert log.has_weights == (last < 0) and rows.positive.sum() == liked
    assert read(tmp_path, "columns.weight=none")[1].positive.all()


@pytest.mark.parametrize("removal", ["thumbs_down", "Artikel entfernen", "don't like", "item_hidden"])
def test_a_removal_is_found_under_any_header_unless_it_describes_the_item(removal, tmp_path):
    def liked(is_removal):
        rows = [(user, item, removal if is_removal(user, item) else "open") for user in range(4) for item in range(4)]
        return read(write(tmp_path / "log", csv_text(rows, ["user", "item", "verb"])))[1].positive.sum()

    assert liked(lambda user, item: user == item) == 12 and liked(lambda user, item: item == 0) == 16


def test_a_rare_removal_is_not_liked_in_any_file(tmp_path):
    rows = [(row % 31, row % 37, ["view", "buy"][row % 2]) for row in range(1100)]
    write(tmp_path / "a.csv", csv_text([*rows, (1, 50, "remove")], ["user", "item", "verb"]))
    write(tmp_path / "b.csv", csv_text([(2, 50, "remove")], ["user", "item", "verb"]))
    assert read(tmp_path)[1].positive.sum() == len(rows)


def test_items_whose_names_sound_like_events_are_items(tmp_path):
    rows = [("u", name, name) for name in ("Cartridge", "Stain remover", "Lamp", "Desk")]
    assert read(write(tmp_path / "log", csv_text(rows, ["user", "item", "title"])))[1].positive.all()
