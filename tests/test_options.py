from dataclasses import asdict, dataclass

import numpy as np
import pytest

from distrib.errors import UserError
from distrib.options import build, flatten, option, split_arguments


@dataclass(kw_only=True)
class Options:
    count: int | None = option("", 1)
    rate: float = option("", 0.5)
    flag: bool = option("", False)
    name: str | None = option("", None)
    ks: list[int] = option("", [20], minimum=1)
    names: list[str] | None = option("", None)
    weights: dict[str, float] | None = option("", None, minimum=0)


def typed(*arguments):
    return build(Options, split_arguments(arguments))


def test_typed_values_take_their_options_types():
    assert typed(
        "count=1_000", "rate=1e-3", "flag=True", "name=2026_12_31", "ks=[5, 20]", 'names=[a,"b,c"]'
    ) == Options(count=1000, rate=0.001, flag=True, name="2026_12_31", ks=[5, 20], names=["a", "b,c"])
    assert typed("count=null", "name=null", "ks=7", "names=[]") == Options(count=None, name="null", ks=[7], names=[])
    assert build(Options, {"count": np.int32(3), "rate": 1, "ks": (1, 2)}) == Options(count=3, rate=1.0, ks=[1, 2])


def test_a_mapping_is_read_typed_flattened_or_as_a_shell_expands_it():
    expected = Options(weights={"page.view": 1.0, "a:b": 2.5, "7": 0.0})
    assert typed("weights={page.view: 1, a:b:2.5, 7:0}") == expected
    assert typed("weights=page.view:1", "weights=a:b:2.5", "weights=7:0") == expected
    assert build(Options, flatten(asdict(expected))) == expected
    assert build(Options, flatten({"weights": {"page.view": 1, "a:b": 2.5, 7: 0}})) == expected


@pytest.mark.parametrize(
    "argument, message",
    [
        ("count=1.5", "not a whole number"),
        ("rate=null", "not a number"),
        ("rate=nan", "not a finite number"),
        ("flag=maybe", "not true or false"),
        ("ks=[1,x]", "not a list"),
        ("ks=[0]", "at least 1"),
        ("weights={}", "not a mapping"),
        ("weights={view}", "not a mapping"),
        ("weights={view:1,view:2}", "not a mapping"),
        ("weights={view:-1}", "weights.view=-1.0 must be at least 0"),
        ("weights={view:inf}", "not a finite number"),
        ("wieghts=1", "did you mean weights"),
    ],
)
def test_a_wrong_value_is_named(argument, message):
    with pytest.raises(UserError, match=message):
        typed(argument)
