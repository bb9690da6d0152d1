"""The random draws, which the textbook losses take as given, follow each paper's rule."""

from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from method_cases import TRAINED, open_model, rows_at
from support import train

from distrib.data.history import HEAD, MID, TAIL
from distrib.data.preparation.prepare import PrepareOptions, prepare


def first_draw(dataset, *arguments, epoch=0):
    """Of a batch of 4,096 rows."""
    _, model, stream = open_model(dataset, "train.batch_size=4096", *arguments)
    rows = rows_at(stream, epoch * stream.steps_per_epoch)
    draw = {name: getattr(value, "codes", value).numpy() for name, value in model.method.draw(rows).items()}
    return model.history, SimpleNamespace(users=rows.users.numpy(), items=rows.items.numpy()), draw


def counts_of(history, draw):
    """The positives' [G, g, 1] and the negatives' [G, g, K]."""
    counts = history.item_counts[draw["items"]]
    return counts[..., :1], counts[..., 1:]


@pytest.mark.parametrize("negatives", [1, 4])
def test_sam_reg_draws_half_above_and_half_below(dataset, negatives):
    history, _, draw = first_draw(dataset, "method=sam_reg", f"method.negatives={negatives}")
    positive, negative = counts_of(history, draw)
    assert (negative != positive).all()
    between = ((positive > history.item_counts.min()) & (positive < history.item_counts.max()))[..., 0]
    assert (negative > positive)[between].mean() == pytest.approx(0.5, abs=0.01)


@pytest.mark.parametrize(("epoch", "margin"), [(0, 10), (2, 2.5)])
def test_dice_draws_outside_a_shrinking_margin(dataset, epoch, margin):
    arguments = ["method=dice", "method.margin=10", "method.decay=0.5", "method.pool=5"]
    history, _, draw = first_draw(dataset, *arguments, epoch=epoch)
    positive, negative = counts_of(history, draw)
    can_rise = (history.item_counts > positive + margin).sum(2) >= 5
    can_fall = (history.item_counts < positive / 2).sum(2) >= 5
    above, below = negative > positive + margin, negative < positive / 2
    assert (can_rise & ~can_fall).any() and above[can_rise & ~can_fall].all()
    assert (can_fall & ~can_rise).any() and below[can_fall & ~can_rise].all()
    assert (above | below)[can_rise & can_fall].all()
    assert above[can_rise & can_fall].mean() == pytest.approx(0.5, abs=0.04)
    assert (negative - positive)[above].min() == int(margin) + 1


def test_cause_marks_rows_in_inverse_proportion_to_their_count(dataset):
    history, rows, draw = first_draw(dataset, "method=cause", "method.uniform_share=0.3")
    chance = np.minimum(0.3 * history.item_counts.mean() / history.item_counts[rows.items], 1)
    for part in (chance < np.median(chance), chance >= np.median(chance)):
        assert draw["is_uniform"][part].mean() == pytest.approx(chance[part].mean(), abs=0.03)


def test_ips_caps_at_the_median_weight(dataset):
    history, rows, draw = first_draw(dataset, "method=ips")
    cap = np.median(1 / history.item_counts)
    np.testing.assert_allclose(draw["item_weight"], np.minimum(1 / history.item_counts[rows.items], cap) / cap, 1e-6)


@pytest.mark.parametrize("augmentation", ["permute", "head", "tail", "other"])
def test_invcf_borrows_from_where_it_is_told(dataset, augmentation):
    history, rows, draw = first_draw(dataset, "method=invcf", f"method.augmentation={augmentation}")
    for side, own in (("user", rows.users), ("item", rows.items)):
        other, thirds = draw[f"other_{side}"], history.thirds(side)
        if augmentation == "permute":
            np.testing.assert_array_equal(np.sort(other), np.sort(own))
            assert (other != own).mean() > 0.9
        elif augmentation == "other":
            found = set(zip(thirds[own].flat, thirds[other].flat, strict=True))
            assert found == {(a, b) for a in (HEAD, MID, TAIL) for b in (HEAD, MID, TAIL) if a != b}
        else:
            assert set(other.flat) == set(np.flatnonzero(thirds == (HEAD if augmentation == "head" else TAIL)))


def test_in_batch_negatives_are_the_groups_items(dataset):
    _, rows, draw = first_draw(dataset, "method=invcf", "method.in_batch=true")
    np.testing.assert_array_equal(draw["negative"], rows.items)
    assert draw["seen"].diagonal(axis1=1, axis2=2).all()


@pytest.fixture(scope="module")
def flat(tmp_path_factory):
    """Every user has every item, all at one time: no negative is unseen, and no item is more popular than another."""
    folder = tmp_path_factory.mktemp("flat")
    users, items = np.divmod(np.arange(12), 4)
    log = pa.table({"user_id": users, "item_id": items, "timestamp": [1_700_000_000] * 12})
    pq.write_table(log, folder / "log.parquet")
    return prepare(PrepareOptions(input=str(folder / "log.parquet"), out=str(folder / "dataset"), split="none"))


@pytest.mark.parametrize("method", TRAINED)
def test_training_finishes_with_nothing_to_draw(flat, tmp_path, method):
    run = train(flat, tmp_path / "run", f"method={method}", "train.epochs=3")
    assert np.isfinite([point["loss"] for point in run.metrics["train"]["curve"]]).tolist() == [True] * 3
