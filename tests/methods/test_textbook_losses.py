"""One real step of every method, from random weights, has the textbook's loss and gradients."""

import dataclasses

import numba
import numpy as np
import pytest
import textbook
import torch
from method_cases import BACKBONE_CASES, TRAINED, open_model, rows_at
from support import small_log

from distrib.data.preparation.prepare import PrepareOptions, prepare
from distrib.kernels import forms
from distrib.kernels.adagrad import EPSILON
from distrib.kernels.distance_correlation import Samples, distance_correlation
from distrib.parallel.world import join
from distrib.ranking.ranker import Ranker
from distrib.ranking.scorer import Scorer
from distrib.training.learner import Learner

# Three groups, the last one short.
SMALL = ["method.dim=8", "train.batch_size=40", "train.group_size=16"]
# Weights large enough that a wrong term would show, and no two of them equal.
LOUD = {
    "bc": ["popularity_epochs=2"],
    "bpr": ["negatives=3", "l2=0.03"],
    "cause": ["negatives=2", "l2=0.03", "gap_weight=0.2", "uniform_share=0.5"],
    "cd2an": ["disentangling=0.7"],
    "dice": ["l2=0.03", "alpha=0.6", "beta=0.4", "margin=3", "pool=4"],
    "invcf": ["alpha=0.6", "lambda1=0.3", "lambda2=0.8"],
    "ips": ["negatives=2", "l2=0.03"],
    "macr": ["negatives=2", "l2=0.03", "alpha=0.3", "beta=0.7", "c=0.4"],
    "pda": ["negatives=2", "l2=0.03", "gamma=0.4", "trend=0.5"],
    "sam_reg": ["negatives=3", "l2=0.03", "correlation_weight=0.7"],
    "sdro": ["step_size=0.5", "smoothing=0.3"],
    "tide": ["l2=0.03"],
}
VARIANTS = [
    *(("invcf", f"augmentation={name}") for name in ("head", "tail", "other")),
    *(("invcf", f"discrepancy={name}") for name in ("mmd", "l2")),
    *(("invcf", setting) for setting in ("in_batch=true", "lambda1=0", "lambda2=0")),
    *(("tide", f"ablation={name}") for name in ("noq", "noc", "fixq")),
    *((method, "in_batch=true") for method in ("softmax", "sdro", "cd2an", "bc")),
    ("bc", "popularity_epochs=1"),
    ("dice", "beta=0"),
    ("dice", "dim=7"),
    ("ips", "cap=30"),
    ("pda", "gamma=0"),
    ("sam_reg", "negatives=1"),
]
# The default has no paper, and tests of its own.
PUBLISHED = [name for name in TRAINED if name != "robust"]
NUM_USERS = 61
BOTH_FORMS = [("ddp", "auto"), ("ddp", "tensor")]


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    log = small_log(folder / "log.parquet", users=NUM_USERS, items=47, rows=500)
    dataset = prepare(PrepareOptions(input=str(log), out=str(folder / "dataset")))
    return dataset, textbook.Facts(dataset)


class Subject:
    """A model with random weights, and the textbook's copy of them."""

    def __init__(self, tiny, world, method, *arguments):
        dataset, facts = tiny
        loud = [f"method.{setting}" for setting in LOUD.get(method, [])]
        options, self.model, self.stream = open_model(dataset, f"method={method}", *SMALL, *loud, *arguments)
        random, self.world = np.random.default_rng(0), world
        arrays = {spec.name: random.normal(spec.init_mean, 0.5, (spec.num_rows, spec.dim)) for spec in self.model.specs}
        arrays |= {name: random.normal(0, 0.5, each.shape) for name, each in self.model.method.state_dict().items()}
        self.start = {name: torch.tensor(array).float() for name, array in arrays.items()}
        self.leaves = {name: tensor.double().requires_grad_() for name, tensor in self.start.items()}
        self.book = textbook.Book(facts, options, self.leaves)

    def learner(self, placement):
        learner = Learner(self.model, placement, self.world)
        for spec in self.model.specs:
            learner.tables.shards[spec.name].fill(0, self.start[spec.name].numpy(), np.zeros(spec.num_rows))
        for name, tensor in self.model.method.state_dict().items():
            tensor.copy_(self.start[name])
        return learner

    def step(self, rows, placement, kernels):
        """The loss, and each gradient. A table's is read back from the Adagrad step that it took."""
        learner, gradients = self.learner(placement), {}
        for name, parameter in self.model.method.named_parameters():
            parameter.register_hook(lambda gradient, name=name: gradients.update({name: gradient.clone()}))
        with forms.chosen(kernels):
            loss = learner.step(learner.inputs_for(rows))
        for spec in self.model.specs:
            shard = learner.tables.shards[spec.name]
            lengths = (shard.accumulators.double() * shard.accumulator_scale).sqrt() + EPSILON
            gradients[spec.name] = (self.leaves[spec.name].detach() - shard.weights) * lengths[:, None] / spec.rate
        assert all(tensor.isfinite().all() for tensor in learner.dense.state().values())
        return loss.item(), gradients

    def check_step(self, step, cases=BOTH_FORMS, repeats=None):
        """The textbook has each row as many times as `repeats` says, and the step has that as the row's weight."""
        rows = rows_at(self.stream, step)
        plain = textbook.rows_of(rows, self.model.method.draw(rows))
        if repeats is not None:
            plain = [row for row, count in zip(plain, repeats[rows.weights > 0], strict=True) for _ in range(count)]
            rows = dataclasses.replace(rows, weights=rows.weights * repeats)
        # A short batch weighs as much as its rows.
        expected = textbook.METHODS[self.book.options.name][0](self.book, plain) * len(plain) / rows.layout.batch_size
        expected.backward()
        for case in cases:
            loss, gradients = self.step(rows, *case)
            assert loss == pytest.approx(expected.item(), rel=1e-5), case
            for name, gradient in gradients.items():
                wanted = self.leaves[name].grad
                wanted = torch.zeros_like(gradient) if wanted is None else wanted
                limit = 1e-4 * wanted.abs().max().item()
                np.testing.assert_allclose(gradient, wanted, rtol=0, atol=limit, err_msg=f"{name} {case}")
            for name, buffer in self.model.method.named_buffers():
                np.testing.assert_allclose(buffer, self.book.state[name], rtol=1e-5, atol=1e-6, err_msg=name)

    def check_scores(self, placement="ddp"):
        scorer = Scorer(self.model, self.learner(placement).tables, self.world, None)
        for mode in self.model.method.modes:
            expected = textbook.METHODS[self.book.options.name][1](self.book, mode).detach().numpy()
            lists = Ranker(scorer, mode).top(np.arange(len(expected)), expected.shape[1], [])
            found = np.take_along_axis(lists.scores, lists.items.argsort(1), 1)
            np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5, err_msg=mode)


@pytest.fixture
def world():
    with join("cpu") as joined:
        yield joined


@pytest.mark.parametrize("backbone", BACKBONE_CASES)
@pytest.mark.parametrize("method", PUBLISHED)
def test_loss_gradients_and_scores(tiny, world, method, backbone):
    # With every neighbour drawn, the scalable form is exact.
    whole = [f"backbone.neighbours=[{NUM_USERS},{NUM_USERS}]"] if "scalable" in backbone else []
    subject = Subject(tiny, world, method, *BACKBONE_CASES[backbone], *whole)
    subject.check_scores()
    subject.check_step(subject.stream.steps_per_epoch + 1)


@pytest.mark.sharded
@pytest.mark.parametrize("method", PUBLISHED)
def test_sharded_tables(tiny, world, method):
    """A placement sees only ids and gradients, so one backbone tells. The contract has the others."""
    subject = Subject(tiny, world, method)
    subject.check_scores("sharded")
    subject.check_step(subject.stream.steps_per_epoch + 1, [("sharded", "auto"), ("sharded", "tensor")])


@pytest.mark.parametrize(("method", "setting"), VARIANTS)
def test_variants(tiny, world, method, setting):
    subject = Subject(tiny, world, method, f"method.{setting}")
    subject.check_scores()
    subject.check_step(subject.stream.steps_per_epoch + 1)


@pytest.mark.parametrize("method", PUBLISHED)
def test_a_row_of_weight_three_counts_as_three_rows(tiny, world, method):
    # dCor is over a group's points, whatever their weights.
    subject = Subject(tiny, world, method, *{"invcf": ["method.lambda2=0"], "dice": ["method.beta=0"]}.get(method, []))
    subject.check_step(1, repeats=torch.tensor([3, 0, 1, 0] * 12).view(3, 16))


@pytest.mark.parametrize("method", PUBLISHED)
def test_padding_adds_nothing(tiny, world, method):
    # An epoch's last batch has a whole group, a short one and an empty one.
    batch_size = next(size for size in range(33, 49) if 18 < tiny[1].n.total() % size < 32)
    subject = Subject(tiny, world, method, f"train.batch_size={batch_size}")
    subject.check_step(subject.stream.steps_per_epoch - 1)
    for case in BOTH_FORMS:
        loss, gradients = subject.step(subject.stream.idle(0), *case)
        assert loss == 0 and not any(gradient.any() for gradient in gradients.values())


@pytest.fixture(scope="module")
def dcor():
    """Importing it compiles all of its fast methods, for longer than these tests take. The naive one is NumPy's."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(numba.config, "DISABLE_JIT", True)
        patch.setattr(numba, "guvectorize", lambda *_, **__: lambda function: function)
        import dcor
    return dcor


@pytest.mark.parametrize("dependence_share", [0.0, 0.5, 1.0])
def test_distance_correlation_is_the_dcor_packages(dcor, dependence_share):
    random = np.random.default_rng(1)
    left = random.normal(size=(50, 6))
    right = dependence_share * left**2 + (1 - dependence_share) * random.normal(size=(50, 6))
    # Rows that share a count share a vector.
    right[:10] = right[0]
    expected = dcor.distance_correlation(left, right, method="naive")
    left, right = torch.tensor(left), torch.tensor(right)
    assert textbook.distance_correlation(left, right).item() == pytest.approx(expected, rel=1e-9)
    for kernels in ("auto", "tensor"):
        with forms.chosen(kernels):
            found = distance_correlation([Samples(left[None], right[None])], left.new_ones(1))
        assert found.item() == pytest.approx(expected, rel=1e-9)
