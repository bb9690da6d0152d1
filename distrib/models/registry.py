"""Finds a method by its name. A run stores only the name, so opening one runs no code from it."""

import importlib
import importlib.util
import os
import sys
from functools import cache
from pathlib import Path

from distrib.errors import UserError
from distrib.models.method import Method

_BUILT_IN = Path(__file__).parent / "methods"


def custom_methods() -> dict[str, Path]:
    """The users' own: each NAME.py with a NAME.yaml beside it, in the folder that POPSHIFT_METHODS names."""
    folder = os.environ.get("POPSHIFT_METHODS")
    sources = sorted(Path(folder).glob("*.py")) if folder else []
    return {path.stem: path for path in sources if path.with_suffix(".yaml").exists()}


def method_names() -> list[str]:
    return sorted({path.stem for path in _BUILT_IN.glob("[!_]*.py")} | set(custom_methods()))


def method_class(name: str) -> type[Method]:
    if name not in method_names():
        raise UserError(f"method={name} is not one of {', '.join(method_names())}; POPSHIFT_METHODS adds your own")
    custom = custom_methods().get(name)
    if custom and (_BUILT_IN / custom.name).exists():
        raise UserError(f"{custom} has the name of a built-in method; rename it")
    module = _import_file(custom) if custom else f"distrib.models.methods.{name}"
    found = [
        value
        for value in vars(importlib.import_module(module)).values()
        if isinstance(value, type) and issubclass(value, Method) and value.__module__ == module
    ]
    if len(found) != 1:
        raise UserError(f"{name}.py must define exactly one subclass of Method; it defines {len(found)}")
    return found[0]


@cache
def _import_file(path: Path) -> str:
    spec = importlib.util.spec_from_file_location(f"popshift_method_{path.stem}", path)
    assert spec is not None and spec.loader is not None
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return spec.name
