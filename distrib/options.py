"""`key=value` arguments, checked against typed dataclasses."""

import csv
import dataclasses
import difflib
import inspect
import math
import os
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar, get_args, get_origin, get_type_hints

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from distrib.errors import UserError

Schema = TypeVar("Schema")


def option(
    help: str,
    default: Any = dataclasses.MISSING,
    *,
    choices: Sequence[str] = (),
    minimum: float | None = None,
    above: float | None = None,
    maximum: float | None = None,
) -> Any:
    """A field of an options dataclass. Without a default it is required."""
    metadata = {"help": help, "choices": choices, "minimum": minimum, "above": above, "maximum": maximum}
    if isinstance(default, list):
        return dataclasses.field(default_factory=default.copy, metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


class Typed(str):
    """A value as it was typed on the command line, before its option's type is known."""


def split_arguments(arguments: Sequence[str]) -> dict[str, Any]:
    given: dict[str, Any] = {}
    for argument in arguments:
        key, equals, text = argument.partition("=")
        if not equals or key.startswith("-"):
            raise UserError(f"cannot read {argument!r}: options are written key=value; see --help")
        given[key.lstrip("+")] = Typed(text)
    return given


def flatten(nested: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in nested.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {prefix + key: value}
    return flat


def build(schema: type[Schema], given: Mapping[str, Any], prefix: str = "") -> Schema:
    """An instance of `schema` from dotted keys. Every key must be one of its options."""
    known = [key for key, _ in _leaves(schema, prefix)]
    for key in given:
        if key not in known:
            close = difflib.get_close_matches(key, known, n=1) or [k for k in known if key in k.split(".")]
            raise UserError(f"unknown option {key}; " + (f"did you mean {close[0]}?" if close else "see --help"))
    return _instantiate(schema, given, prefix)


def describe(schema: type, values: Mapping[str, Any] | None = None) -> str:
    """The option list of `--help`, with `values` in place of the defaults."""
    lines = []
    for key, field in _leaves(schema, ""):
        default = (values or {}).get(key, _default(field))
        shown = "(required)" if default is dataclasses.MISSING else _spell(default)
        choices = field.metadata["choices"]
        text = field.metadata["help"] + (f" One of: {', '.join(choices)}." if choices else "")
        lines += [f"  {key}={shown}", textwrap.indent(textwrap.fill(text, 94), " " * 6)]
    return "\n".join(lines)


def help_text(schema: type) -> str:
    return f"{inspect.getdoc(schema)}\n\nOptions:\n{describe(schema)}"


def _leaves(schema: type, prefix: str) -> Iterator[tuple[str, dataclasses.Field]]:
    hints = get_type_hints(schema)
    for field in dataclasses.fields(schema):
        if dataclasses.is_dataclass(hints[field.name]):
            yield from _leaves(hints[field.name], f"{prefix}{field.name}.")
        else:
            yield prefix + field.name, field


def _default(field: dataclasses.Field) -> Any:
    return field.default if field.default_factory is dataclasses.MISSING else field.default_factory()


def _spell(value: Any) -> str:
    if isinstance(value, list):
        return f"[{','.join(map(_spell, value))}]"
    return "" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def _instantiate(schema: Any, given: Mapping[str, Any], prefix: str) -> Any:
    hints, values = get_type_hints(schema), {}
    for field in dataclasses.fields(schema):
        key, annotation = prefix + field.name, hints[field.name]
        if dataclasses.is_dataclass(annotation):
            values[field.name] = _instantiate(annotation, given, f"{key}.")
        elif key in given:
            values[field.name] = _convert(key, given[key], annotation)
            _check_range(key, values[field.name], field.metadata)
        elif _default(field) is dataclasses.MISSING:
            raise UserError(f"{key}= is required: {field.metadata['help']}")
    return schema(**values)


def _convert(key: str, value: Any, annotation: Any) -> Any:
    optional = type(None) in get_args(annotation)
    kind = get_args(annotation)[0] if optional else annotation
    if value is None and optional:
        return None
    if kind in (int, float, bool) and type(value) is kind:
        return value
    # Text never meets Hydra's grammar, which rejects `ratings (1).csv` and turns `2026_12_31` into a number.
    if kind is str:
        if value is None or value == "":
            raise UserError(f"{key}= is empty")
        return str(os.fspath(value) if isinstance(value, os.PathLike) else value)
    if kind == list[str]:
        if isinstance(value, str):
            inner = value[1:-1] if value.startswith("[") and value.endswith("]") else value
            return next(csv.reader([inner], skipinitialspace=True))
        return [str(element) for element in value]
    try:
        parsed = OverridesParser.create().parse_override(f"x={value}").value() if isinstance(value, Typed) else value
        if get_origin(kind) is list and parsed is not None:
            parsed = list(parsed) if isinstance(parsed, list | tuple) else [parsed]
        holder = OmegaConf.structured(dataclasses.make_dataclass("Holder", [("value", annotation)]))
        holder.value = parsed
        return OmegaConf.to_container(holder, resolve=True, throw_on_missing=True)["value"]  # type: ignore[index,call-overload]
    except (HydraException, OmegaConfBaseException) as error:
        wanted = {int: "a whole number", float: "a number", bool: "true or false"}.get(kind, "a list such as [1,2]")
        raise UserError(f"{key}={value} is not {wanted}") from error


def _check_range(key: str, value: Any, limits: Mapping[str, Any]) -> None:
    for element in [] if value is None else value if isinstance(value, list) else [value]:
        if limits["choices"] and element not in limits["choices"]:
            raise UserError(f"{key}={element} is not one of {', '.join(limits['choices'])}")
        if isinstance(element, float) and not math.isfinite(element):
            raise UserError(f"{key}={element} is not a finite number")
        if isinstance(element, int) and abs(element) >= 2**63:
            raise UserError(f"{key}={element} does not fit in 64 bits")
        if limits["minimum"] is not None and element < limits["minimum"]:
            raise UserError(f"{key}={element} must be at least {limits['minimum']}")
        if limits["above"] is not None and element <= limits["above"]:
            raise UserError(f"{key}={element} must be above {limits['above']}")
        if limits["maximum"] is not None and element > limits["maximum"]:
            raise UserError(f"{key}={element} must be at most {limits['maximum']}")
