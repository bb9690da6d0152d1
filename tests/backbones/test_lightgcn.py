"""LightGCN against dense textbook propagation, on a graph that is rebuilt from the dataset's rows."""

import dataclasses
import subprocess
import sys
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from support import assert_same_weights, popshift, train

from distrib.commands.train_options import train_options
from distrib.data.dataset import SIDES, Dataset
from distrib.data.history import History
from distrib.data.preparation.prepare import PrepareOptions, prepare
from distrib.data.rows import Rows
from distrib.data.stream import Layout, open_stream
from distrib.errors import UserError
from distrib.jobs import settings
from distrib.kernels import forms
from distrib.models.backbones import inference, lightgcn
from distrib.models.backbones.backbone import BackboneOptions
from distrib.models.backbones.lightgcn import LightGCN
from distrib.models.model import Model
from distrib.runs.options import TrainOptions

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
FORMS = [("cpu", "auto"), ("cpu", "tensor"), pytest.param("cuda", "auto", marks=pytest.mark.gpu)]


def prepared(folder, users, items):
    pq.write_table(pa.table({"user_id": users, "item_id": items}), folder / "log.parquet")
    popshift("prepare", f"input={folder / 'log.parquet'}", f"out={folder / 'dataset'}", "split=none")
    return Dataset(folder / "dataset")


@pytest.fixture(scope="module")
def history(dataset):
    return History(dataset, ["train"])


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """More items than users, no dislikes, and degrees from 1 to about 10."""
    random = np.random.default_rng(0)
    users, items = (random.random((2, 70)) ** 1.5 * [[12], [25]]).astype(int)
    return History(prepared(tmp_path_factory.mktemp("tiny"), users, items), ["train"])


def backbone(history, form, layers=2, **options):
    return LightGCN(BackboneOptions(name="lightgcn", form=form, layers=layers, **options), history)


def textbook(history, layers):
    """The mean of Â^0 … Â^L, with users before items."""
    rows = pq.read_table(history.dataset.path / "rows.parquet").to_pandas()
    rows = rows[rows.split.isin([history.dataset.splits.index(split) for split in history.splits])]
    pairs = rows.drop_duplicates(["split", "user", "item"], keep="last").query("liked")
    adjacency = np.zeros((history.num_users + history.num_items,) * 2)
    adjacency[pairs.user, history.num_users + pairs.item] = 1
    adjacency += adjacency.T
    roots = np.sqrt(np.maximum(adjacency.sum(1), 1))
    powers = [np.linalg.matrix_power(adjacency / np.outer(roots, roots), layer) for layer in range(layers + 1)]
    return torch.from_numpy(np.mean(powers, axis=0))


def by_side(history, matrix):
    return dict(zip(SIDES, matrix.split([history.num_users, history.num_items]), strict=True))


def every_node(history):
    return {side: np.arange(len(history.counts(side))) for side in SIDES}


def random_rows(history, dim=5):
    return torch.randn(history.num_users + history.num_items, dim, generator=torch.Generator().manual_seed(0))


def reach(backbone, nodes, key=0, device="cpu"):
    nothing = np.zeros((1, 1), np.int64)
    rows = Rows.of(nothing, nothing, None, nothing, nothing[0], Layout(1, 1), 0, key)
    nodes = {side: torch.tensor(codes, device=device) for side, codes in nodes.items()}
    return backbone.reach(nodes, rows, not forms.use_numba(nodes["user"]))


def encoded(backbone, rows, nodes, key=0):
    """The vectors of those users and then those items, as training sees them."""
    reached, edges = reach(backbone, nodes, key, rows.device)
    assert not forms.use_numba(rows) or all(len(reached[side].unique()) == len(reached[side]) for side in SIDES)
    tables = by_side(backbone.history, rows)
    vectors = backbone.encode({side: tables[side][reached[side]] for side in SIDES}, edges)
    return torch.cat([vectors[side] for side in SIDES])


def assert_matches_textbook(backbone, device, kernels):
    history, random = backbone.history, np.random.default_rng(0)
    nodes = {side: random.permutation(codes)[:9] for side, codes in every_node(history).items()}
    operator = textbook(history, backbone.options.layers)[[*nodes["user"], *nodes["item"] + history.num_users]].float()
    rows = random_rows(history).to(device).requires_grad_()
    with forms.chosen(kernels):
        vectors = encoded(backbone, rows, nodes)
    torch.testing.assert_close(vectors.cpu(), operator @ rows.cpu())
    pull = torch.from_numpy(random.standard_normal(vectors.shape, np.float32))
    vectors.backward(pull.to(device))
    torch.testing.assert_close(rows.grad.cpu(), operator.T @ pull)


@pytest.mark.parametrize(("device", "kernels"), FORMS)
@pytest.mark.parametrize("layers", [1, 2, 3])
@pytest.mark.parametrize("splits", [["train"], ["train", "valid", "test"]])
def test_exact_values_and_gradients(dataset, splits, layers, device, kernels):
    assert_matches_textbook(backbone(History(dataset, splits), "exact", layers), device, kernels)


@pytest.mark.parametrize(("device", "kernels"), FORMS)
@pytest.mark.parametrize("layers", [1, 2, 3])
def test_scalable_is_exact_when_it_keeps_every_neighbour(tiny, layers, device, kernels):
    assert_matches_textbook(backbone(tiny, "scalable", layers, neighbours=[15] * 3), device, kernels)


@pytest.mark.parametrize(("form", "method"), [("exact", "invcf"), ("exact", "tide"), ("scalable", "invcf")])
def test_a_method_gets_the_loss_and_gradients_of_propagated_tables(history, form, method, monkeypatch):
    """InvCF has tables keyed by count, and TIDE has per-item tables that must not be propagated."""
    monkeypatch.setattr(lightgcn, "MOST_PATHS", 10**6)
    options = train_options({"method": method, "method.dim": 8})
    options = TrainOptions.from_flat(options.flat() | settings.derive(options, history))
    model = Model(options.method, BackboneOptions(name="lightgcn", form=form, neighbours=[999, 999]), history, 0)
    rows = next(open_stream(history, "shuffle", Layout(64, 32), np.arange(2), 0, True).steps(0, 1))
    generator = torch.Generator().manual_seed(0)
    tables = {spec.name: torch.randn(spec.num_rows, spec.dim, generator=generator) for spec in model.specs}
    tables = {name: table.requires_grad_() for name, table in tables.items()}

    def loss_of(model, tables):
        inputs = model.inputs_for(rows)
        return model.loss(inputs, {name: tables[name][inputs.lookups[name]] for name in tables}, lambda part: part)

    by_node = {spec.name: tables[spec.name][spec.rows_of(np.arange(spec.num_nodes))] for spec in model.specs}
    for prefix in {spec.encoder for spec in model.specs} - {None}:
        propagated = textbook(history, 2).float() @ torch.cat([by_node[prefix + side] for side in SIDES])
        by_node |= {prefix + side: vectors for side, vectors in by_side(history, propagated).items()}
    plain = Model(options.method, BackboneOptions(), history, 0)
    plain.specs = [dataclasses.replace(spec, categories=None) for spec in plain.specs]

    found, expected = loss_of(model, tables), loss_of(plain, by_node)
    torch.testing.assert_close(found, expected)
    gradients = [torch.autograd.grad(loss, list(tables.values())) for loss in (found, expected)]
    for name, left, right in zip(tables, *gradients, strict=True):
        assert right.abs().max() > 0, name
        torch.testing.assert_close(left, right, rtol=0, atol=1e-4 * right.abs().max().item())
    sources = model.vector_sources(lambda name, rows: tables[name].detach()[rows])
    for spec in model.specs:
        torch.testing.assert_close(sources[spec.name](np.arange(spec.num_nodes)), by_node[spec.name])


@pytest.mark.parametrize("layers", [2, 3])
def test_scalable_vectors_and_scores_are_unbiased(tiny, layers):
    sampled, exact, draws = backbone(tiny, "scalable", layers, neighbours=[2, 2]), textbook(tiny, layers), 600
    # On one-hot rows the vectors are the sampled operator itself.
    operators = torch.stack([encoded(sampled, torch.eye(len(exact)), every_node(tiny), key) for key in range(draws)])
    users, items = slice(tiny.num_users), slice(tiny.num_users, None)
    rows = random_rows(tiny).abs().double()
    vectors, exact_vectors = operators.double() @ rows, exact @ rows
    scores, exact_scores = vectors[:, users] @ vectors[:, items].mT, exact_vectors[users] @ exact_vectors[items].T
    for samples, expected in ((operators.double(), exact), (scores, exact_scores)):
        assert samples.std(0).max() > 0.01
        assert ((samples.mean(0) - expected).abs() <= 5.5 * samples.std(0) / draws**0.5 + 1e-5).all()


def test_a_scalable_vector_depends_on_the_key_and_not_on_the_batch(history):
    sampled, rows = backbone(history, "scalable"), random_rows(history)
    few = {"user": np.array([7, 3]), "item": np.array([5])}
    among_all = encoded(sampled, rows, every_node(history), key=1)[[7, 3, history.num_users + 5]]
    assert torch.equal(encoded(sampled, rows, few, key=1), among_all)
    assert not torch.allclose(encoded(sampled, rows, few, key=2), among_all)


def test_a_scalable_step_reads_few_rows_of_even_the_most_popular_nodes(history):
    hubs = {side: history.counts(side).argmax(keepdims=True) for side in SIDES}
    reached, _ = reach(backbone(history, "scalable", 3, neighbours=[4, 2]), hubs)
    assert 2 * (1 + 4) < sum(map(len, reached.values())) <= 2 * (1 + 4 + 8 + 8)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("layers", [1, 2, 3, 4])
@pytest.mark.parametrize("graph", ["history", "tiny"])
def test_inference_is_exact_in_chunks(graph, layers, device, request, monkeypatch):
    history = request.getfixturevalue(graph)
    monkeypatch.setattr(inference, "NODES_AT_ONCE", history.num_items // 3)
    rows = random_rows(history)
    tables, expected = by_side(history, rows.to(device)), by_side(history, textbook(history, layers).float() @ rows)
    sources = backbone(history, "scalable", layers).infer({side: tables[side].__getitem__ for side in SIDES})
    for side, nodes in every_node(history).items():
        asked = np.concatenate([nodes[::-1], nodes[:2]]).astype(np.int32)
        torch.testing.assert_close(sources[side](asked).cpu(), expected[side][asked])


def test_inference_reads_alike_whatever_nodes_a_rank_asks_for(history, monkeypatch):
    monkeypatch.setattr(inference, "NODES_AT_ONCE", 50)
    tables = by_side(history, random_rows(history))

    def reads(count):
        sides = []

        def read(side, nodes):
            assert len(nodes) <= 50
            sides.append(side)
            return tables[side][nodes]

        sources = backbone(history, "scalable").infer({side: partial(read, side) for side in SIDES})
        assert not sides
        assert [sources[side](np.arange(count)).shape for side in SIDES] == [(count, 5)] * 2
        return sides

    assert reads(0) == reads(1) == reads(40)


@pytest.mark.parametrize("form", ["exact", "scalable"])
def test_repeats_are_one_edge_and_a_like_taken_back_is_none(tmp_path, form):
    log = tmp_path / "log.csv"
    rows = ["a,x,5", "a,x,5", "a,y,5", "b,x,5", "b,y,1", "c,z,5", "c,z,1"]
    lines = [f"{row},{1_700_000_000 + second}" for second, row in enumerate(rows)]
    log.write_text("\n".join(["user_id,item_id,rating,timestamp", *lines, ""]))
    history = History(
        prepare(PrepareOptions(input=str(log), out=str(tmp_path / "d"), split="none", repeats=True)), ["train"]
    )
    vectors = encoded(backbone(history, form, 1), torch.eye(6), every_node(history))
    edges = torch.tensor([[0.5, 0.5**0.5, 0], [0.5**0.5, 0, 0], [0, 0, 0]])
    torch.testing.assert_close(vectors[:3], torch.cat([torch.eye(3), edges], dim=1) / 2)
    alone = {"user": np.array([2]), "item": np.array([2])}
    torch.testing.assert_close(encoded(backbone(history, form, 1), torch.eye(6), alone), torch.eye(6)[[2, 5]] / 2)


def test_the_form_follows_the_size_and_is_recorded(dataset, history, tmp_path, monkeypatch):
    command = ["method=bpr", "backbone=lightgcn", "train.max_steps=2"]
    for limit, form in ((history.num_rows, "exact"), (history.num_rows - 1, "scalable")):
        monkeypatch.setattr(lightgcn, "MOST_EXACT_ROWS", limit)
        chosen = train(dataset, tmp_path / form, *command)
        assert chosen.manifest.derived["backbone.form"] == form
        # The served model's graph is past both limits, and it keeps the form all the same.
        monkeypatch.setattr(lightgcn, "MOST_EXACT_ROWS", 0 if form == "exact" else 10**9)
        named = train(dataset, tmp_path / f"named_{form}", *command, f"backbone.form={form}")
        assert_same_weights(chosen.weights_path("served"), named.weights_path("served"), exactly=True)


def test_scalable_learns_as_well_as_exact(dataset, tmp_path):
    command = ["method=softmax", "backbone=lightgcn", "train.epochs=12", "train.batch_size=512", "refit=false"]
    scores = {
        form: train(dataset, tmp_path / form, *command, f"backbone.form={form}").metrics["valid"]["ndcg@20"]
        for form in ("exact", "scalable")
    }
    popular = train(dataset, tmp_path / "popular", "method=popular", "refit=false").metrics["valid"]["ndcg@20"]
    assert scores["scalable"] > 0.9 * scores["exact"] > 1.5 * popular


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["backbone.layers=3"], "backbone.layers does nothing with backbone=mf"),
        (["backbone=lightgcn", "backbone.layers=0"], "at least 1"),
        (["backbone=lightgcn", "backbone.form=fast"], "not one of exact, scalable"),
        (["backbone=lightgcn", "backbone.neighbours=[8,0]"], "at least 1"),
        (["backbone=lightgcn", "backbone.form=scalable", "backbone.neighbours=[100,100]"], "10,100 paths"),
    ],
)
def test_bad_options_leave_no_run(dataset, tmp_path, arguments, message):
    with pytest.raises(UserError, match=message):
        train(dataset, tmp_path / "run", "method=bpr", *arguments)
    assert not (tmp_path / "run").exists()


BUILD_AND_STEP = """
import pathlib, sys
import numpy as np, torch
from distrib.data.dataset import SIDES, Dataset
from distrib.data.history import History
from distrib.data.stream import Layout, open_stream
from distrib.models.backbones.backbone import BackboneOptions
from distrib.models.backbones.lightgcn import LightGCN

history = History(Dataset(pathlib.Path(sys.argv[1])), ["train"])
step = open_stream(history, "shuffle", Layout(1, 1), np.arange(1), 0, False).idle(0)
for form in ("exact", "scalable"):
    backbone = LightGCN(BackboneOptions(name="lightgcn", form=form), history)
    reached, edges = backbone.reach({side: torch.arange(1024) for side in SIDES}, step, False)
    rows = {side: torch.ones(len(reached[side]), 4, requires_grad=True) for side in SIDES}
    backbone.encode(rows, edges)["user"].sum().backward()
print(history.num_users, history.num_items, len(backbone.graph.lists["item"].neighbours))
print(next(line for line in open("/proc/self/status") if line.startswith("VmHWM")).split()[1])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
def test_a_wide_sparse_graph_builds_in_under_2_gb(tmp_path):
    """LightGCN-PyTorch's issue 15: a dense users × items step would need 400 GB."""
    items = np.arange(1_000_000)
    dataset = prepared(tmp_path, items % 100_000, items)
    output = subprocess.check_output([sys.executable, "-c", BUILD_AND_STEP, dataset.path], text=True, timeout=600)
    *sizes, peak_kilobytes = map(int, output.split())
    assert sizes == [100_000, 1_000_000, 1_000_000]
    assert peak_kilobytes < 2_000_000
