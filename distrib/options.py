"""`key=value` arguments, checked against typed dataclasses."""

import csv
import dataclasses
import difflib
import inspect
import math
import numbers
import os
import re
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar, get_args, get_origin, get_type_hints

from distrib.errors import UserError

Schema = TypeVar("Schema")

_TRUTHS = dict.fromkeys(("true", "yes", "y", "on", "1"), True) | dict.fromkeys(("false", "no", "n", "off", "0"), False)
# A name may have colons, and a value only that of s3://.
_LAST_COLON = r":(?!//)(?=(?:[^:]|://)*$)"
_WANTED = {
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    dict[str, int]: "a mapping of names to whole numbers, such as {category:2}",
    dict[str, float]: "a mapping of names to numbers, such as {view:1,buy:5}",
    dict[str, str]: "a mapping such as {name:value}",
}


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

    earlier: tuple[str, ...] = ()  # what the same key was given before


def split_arguments(arguments: Sequence[str]) -> dict[str, Any]:
    given: dict[str, Any] = {}
    for argument in arguments:
        key, equals, text = argument.partition("=")
        if not equals or key.startswith("-"):
            raise UserError(f"cannot read {argument!r}: options are written key=value; see --help")
        key, value = key.lstrip("+"), Typed(text)
        if key in given:
            value.earlier = (*given[key].earlier, given[key])
        given[key] = value
    return given


def flatten(nested: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in nested.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {f"{prefix}{key}": value}
    return flat


def build(schema: type[Schema], given: Mapping[str, Any], prefix: str = "") -> Schema:
    """An instance of `schema` from dotted keys. Every key must be one of its options."""
    kinds = {key: _kind(annotation) for key, _, annotation in _leaves(schema, prefix)}
    known, given = list(kinds), dict(given)
    for key in list(given):
        # `flatten` takes a mapping option apart too.
        if whole := next((k for k in known if key.startswith(f"{k}.") and get_origin(kinds[k]) is dict), None):
            entries = _convert(whole, given[whole], kinds[whole]) if given.get(whole) else {}
            given[whole] = entries | {key.removeprefix(f"{whole}."): given.pop(key)}
        elif key not in kinds:
            close = difflib.get_close_matches(key, known, n=1) or [k for k in known if key in k.split(".")]
            raise UserError(f"unknown option {key}; " + (f"did you mean {close[0]}?" if close else "see --help"))
    return _instantiate(schema, given, prefix)


def build_own(schema: type[Schema], given: Mapping[str, Any]) -> tuple[Schema, dict[str, Any]]:
    """For a command that also takes `train`'s options: an instance from its own keys, and the others."""
    names = {key for key, _, _ in _leaves(schema, "")}
    own = {key: value for key, value in given.items() if key.partition(".")[0] in names}
    return build(schema, own), {key: value for key, value in given.items() if key not in own}


def describe(schema: type, values: Mapping[str, Any] | None = None) -> str:
    """The option list of `--help`, with `values` in place of the defaults."""
    lines = []
    for key, field, _ in _leaves(schema, ""):
        default = (values or {}).get(key, _default(field))
        shown = "(required)" if default is dataclasses.MISSING else "" if default is None else spell(default)
        choices = field.metadata["choices"]
        text = field.metadata["help"] + (f" One of: {', '.join(choices)}." if choices else "")
        lines += [f"  {key}={shown}", textwrap.indent(textwrap.fill(text, 94), " " * 6)]
    return "\n".join(lines)


def help_text(schema: type) -> str:
    return f"{inspect.getdoc(schema)}\n\nOptions:\n{describe(schema)}"


def _leaves(schema: type, prefix: str) -> Iterator[tuple[str, dataclasses.Field, Any]]:
    hints = get_type_hints(schema)
    for field in dataclasses.fields(schema):
        if dataclasses.is_dataclass(hints[field.name]):
            yield from _leaves(hints[field.name], f"{prefix}{field.name}.")
        else:
            yield prefix + field.name, field, hints[field.name]


def _default(field: dataclasses.Field) -> Any:
    return field.default if field.default_factory is dataclasses.MISSING else field.default_factory()


def spell(value: Any) -> str:
    """As it is written on the command line."""
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{spell(element)}" for key, element in value.items()) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(spell, value))}]"
    return "null" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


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


def _kind(annotation: Any) -> Any:
    return get_args(annotation)[0] if type(None) in get_args(annotation) else annotation


def _convert(key: str, value: Any, annotation: Any) -> Any:
    """Without Hydra's grammar, which is slow to load, rejects `ratings (1).csv` and makes `2026_12_31` a number."""
    kind = _kind(annotation)
    is_null = isinstance(value, Typed) and value.lower() == "null" and kind not in (str, list[str])
    if kind is not annotation and (value is None or is_null):
        return None
    if kind is str and (value is None or value == ""):
        raise UserError(f"{key}= is empty")
    try:
        return _parsed(value, kind)
    except (ValueError, TypeError, KeyError, OverflowError) as error:
        raise UserError(f"{key}={value} is not {_WANTED.get(kind, 'a list such as [1,2]')}") from error


def _parsed(value: Any, kind: Any) -> Any:
    if get_origin(kind) is list:
        elements = _elements(value, "[]") if isinstance(value, str) else value
        return [_parsed(each, get_args(kind)[0]) for each in (elements if isinstance(elements, Iterable) else [value])]
    if get_origin(kind) is dict:
        if isinstance(value, str):
            # Unless it is in quotes, a shell turns key={a:1,b:2} into key=a:1 key=b:2.
            texts = [value] if value.startswith("{") else [*getattr(value, "earlier", ()), value]
            entries = [re.split(_LAST_COLON, entry) for text in texts for entry in _elements(text, "{}")]
            value = {name.strip().strip("'"): each for name, each in entries}
            if len(value) != max(1, len(entries)):
                raise ValueError(value)
        return {str(name): _parsed(each, get_args(kind)[1]) for name, each in dict(value).items()}
    if kind is str:
        return str(os.fspath(value) if isinstance(value, os.PathLike) else value)
    if kind is bool:
        return _TRUTHS[str(value).strip().lower()]
    if isinstance(value, bool) or (kind is int and not isinstance(value, str | numbers.Integral)):
        raise TypeError(value)
    return kind(value)


def _elements(text: str, brackets: str) -> list[str]:
    inner = text[1:-1] if text[:1] + text[-1:] == brackets else text
    return next(csv.reader([inner], skipinitialspace=True))


def _check_range(key: str, value: Any, limits: Mapping[str, Any]) -> None:
    if isinstance(value, dict):
        for name, element in value.items():
            _check_range(f"{key}.{name}", element, limits)
        return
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
