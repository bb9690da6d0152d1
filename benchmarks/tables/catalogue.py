"""What each table holds: its data, its rows and its columns."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from benchmarks.tables import published
from distrib.models import registry
from distrib.models.method import Method


class Column(NamedTuple):
    title: str
    split: str  # or `traits`
    metric: str


@dataclass(frozen=True)
class Data:
    name: str
    title: str
    split_rule: str
    size: tuple[int, int]  # users and items, by which other data is told from it
    has_times: bool = False
    layers: int = 2  # LightGCN's, in the paper


@dataclass(frozen=True)
class Row:
    method: str
    backbone: str = "mf"
    variant: str | None = None
    changes: Mapping[str, Any] = field(default_factory=dict)
    modes: tuple[str, ...] = ()  # those to show; by default all

    @property
    def name(self) -> str:
        return self.variant or self.method

    @property
    def is_trained(self) -> bool:
        return registry.method_class(self.method).tables is not Method.tables


@dataclass(frozen=True)
class Section:
    title: str
    data: Data
    columns: tuple[Column, ...]
    figures: published.Figures
    note: str
    backbones: tuple[str, ...] = ("mf", "lightgcn")
    variants: tuple[Row, ...] = ()  # in place of every method

    def rows(self) -> list[Row]:
        if self.variants:
            return list(self.variants)
        methods = [
            name
            for name in registry.method_names()
            if self.data.has_times or not registry.method_class(name).needs_times
        ]
        return [Row(name) for name in methods if not Row(name).is_trained] + [
            Row(name, backbone) for backbone in self.backbones for name in methods if Row(name).is_trained
        ]


YAHOO = Data("yahoo", "Yahoo!R3", "given", (14_382, 1_000))
COAT = Data("coat", "Coat", "given", (290, 295))
CIAO = Data("ciao", "Ciao", "given", (5_868, 10_724), has_times=True, layers=3)
TENCENT = Data("tencent", "Tencent", "longtail", (95_708, 41_602))

_CLICKS = (Column("Recall@20", "test", "recall@20"), Column("NDCG@20", "test", "ndcg@20"))
_CIAO_COLUMNS = (
    Column("Recall@20", "test", "recall@20"),
    Column("Precision@20", "test", "precision@20"),
    Column("TIDE's NDCG@20", "test", "ndcg_ideal_k@20"),
    Column("Preference recall@3", "test", "preference_recall@3"),
    Column("Preference precision@3", "test", "preference_precision@3"),
    Column("τ of q", "traits", "quality_kendall_tau"),
    Column("τ of popularity", "traits", "popularity_kendall_tau"),
)
_GAMMAS = (
    *(Column(f"NDCG@20, γ = {gamma}", f"test_gamma{gamma}", "ndcg@20") for gamma in (200, 10, 2)),
    Column("NDCG@20, valid", "valid", "ndcg@20"),
)
_MASKS = "The InvCF paper masks a user's training items; here the validation items are masked too."
_CIAO_NOTE = (
    "TIDE's NDCG divides by the ideal for 20 hits, so it is lower than the standard one. τ is Kendall's, with "
    "items' mean ratings. A method is tuned and stopped by its first mode, and its other modes rank with that model. "
    "The files repeat some pairs of a user and an item; only the latest row of each is kept in a split."
)


def _invcf(variant: str, **changes: Any) -> Row:
    return Row("invcf", variant=variant, changes={f"method.{key}": value for key, value in changes.items()})


def _tide(ablation: str, *modes: str) -> Row:
    return Row("tide", variant=f"TIDE-{ablation}", changes={"method.ablation": ablation}, modes=modes)


TABLES: dict[str, tuple[Section, ...]] = {
    "yahoo": (Section("Yahoo!R3", YAHOO, _CLICKS, published.YAHOO, _MASKS),),
    "coat": (
        Section(
            "Coat",
            COAT,
            _CLICKS,
            published.COAT,
            "The published figures are not comparable: they count the 102 test pairs that are also in train or "
            "valid, and those are masked and left out here.",
        ),
    ),
    "ciao": (Section("Ciao", CIAO, _CIAO_COLUMNS, published.CIAO, _CIAO_NOTE),),
    "ablations": (
        Section(
            "InvCF's ablations on Yahoo!R3",
            YAHOO,
            (Column("Hit ratio@20", "test", "hit_ratio@20"), *_CLICKS),
            published.YAHOO_ABLATIONS,
            f"{_MASKS} It compares augmentations and discrepancies on Tencent only, so they have no figure here.",
            variants=(
                Row("softmax"),
                Row("invcf"),
                _invcf("InvCF-i", lambda1=0.0),
                _invcf("InvCF-d", lambda2=0.0),
                *(_invcf(f"InvCF, {name} augmentation", augmentation=name) for name in ("head", "tail", "other")),
                *(_invcf(f"InvCF, {name} discrepancy", discrepancy=name) for name in ("mmd", "l2")),
                _invcf("InvCF, in-batch negatives", in_batch=True),
            ),
        ),
        Section(
            "TIDE's ablations on Ciao",
            CIAO,
            _CIAO_COLUMNS,
            published.CIAO,
            _CIAO_NOTE,
            variants=(Row("tide"), _tide("noq", "full"), _tide("noc", "full"), _tide("fixq", "full", "int")),
        ),
    ),
    "tencent": (
        Section(
            "Tencent, long-tail split",
            TENCENT,
            _GAMMAS,
            published.TENCENT,
            "The published figures are not comparable: this log is 62% of the paper's, has a flatter tail, and is "
            "split afresh. Compare the order of the methods only.",
            backbones=("mf",),
        ),
    ),
}
