"""The options that a search may change, and the values that each may take."""

import json
from collections.abc import Mapping
from typing import Any, get_args, get_type_hints

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

from distrib.errors import UserError
from distrib.options import Typed, build
from distrib.runs.options import TrainOptions

# By dotted key, `{low, high, log}` or `{choices}`.
Space = dict[str, dict[str, Any]]

_GROUPS = ("method", "backbone", "train", "select")
# Trials that differed in these would not be scored alike, or would not be the same model.
_NEVER = ("method.name", "backbone.name", "select.shift", "select.flattening")
_FORMS = "{low:X,high:Y}, {low:X,high:Y,log:true} or {choices:[X,Y]}"


def search_space(
    options: TrainOptions, config: Mapping[str, Any], fixed: Mapping[str, Any], added: Mapping[str, Any] | None = None
) -> Space:
    """The config's space without the `fixed` options, and with the user's own ranges."""
    space = {key: entry for key, entry in (config.get("search") or {}).items() if key not in fixed}
    for key, entry in (added or {}).items():
        if key in fixed:
            raise UserError(f"{key}= fixes the option that search.{key}= would tune; drop one of them")
        space[key] = _parse(key, entry)
    flat = options.flat()
    for key, entry in space.items():
        group = key.partition(".")[0]
        if key not in flat or group not in _GROUPS or key in _NEVER:
            raise UserError(f"search.{key}: {key} is not an option of method={options.method.name} that can be tuned")
        distribution = distribution_of(options, key, entry)
        # A value that the option refuses should fail now, not some hours into the search.
        for value in entry.get("choices") or (distribution.low, distribution.high):  # type: ignore[attr-defined]
            required = {"method.name": options.method.name} if group == "method" else {}
            build(type(getattr(options, group)), required | {key: value}, f"{group}.")
    return json.loads(json.dumps(space, sort_keys=True))


def distribution_of(options: TrainOptions, key: str, entry: Any) -> BaseDistribution:
    group, _, name = key.partition(".")
    annotation = get_type_hints(type(getattr(options, group)))[name]
    try:
        if set(entry) == {"choices"} and isinstance(entry["choices"], list):
            return CategoricalDistribution(entry["choices"])
        if set(entry) - {"log"} == {"low", "high"}:
            is_whole = int in (annotation, *get_args(annotation))
            kind: Any = IntDistribution if is_whole else FloatDistribution
            return kind(entry["low"], entry["high"], log=entry.get("log", False))
    except (TypeError, ValueError, OverflowError) as error:
        raise UserError(f"search.{key} must be {_FORMS}: {error}") from error
    raise UserError(f"search.{key} must be {_FORMS}")


def holds(distribution: Any, value: Any) -> bool:
    if isinstance(distribution, CategoricalDistribution):
        return value in distribution.choices
    return value is not None and distribution.low <= value <= distribution.high


def shortened(distribution: BaseDistribution, value: Any) -> Any:
    """Three digits are enough, and a trial trains with exactly what the best command then shows."""
    if isinstance(distribution, FloatDistribution):
        return min(max(float(f"{value:.3g}"), distribution.low), distribution.high)
    return value


def _parse(key: str, entry: Any) -> Any:
    try:
        return OverridesParser.create().parse_override(f"x={entry}").value() if isinstance(entry, Typed) else entry
    except HydraException as error:
        raise UserError(f"search.{key} must be {_FORMS}, in quotes for the shell") from error
