"""Finds a method, or a user's signal, by its name. A run stores only the name, so opening it runs no code from it."""

import ast
import hashlib
import importlib
import os
import sys
from pathlib import Path
from types import ModuleType
from typing import TypeVar

from distrib.errors import UserError
from distrib.models.method import Method, MethodOptions

Base = TypeVar("Base")

_BUILT_IN = Path(__file__).parent / "methods"


def custom_methods() -> dict[str, Path]:
    """The users' own: each NAME.py with a NAME.yaml beside it, in the folder that POPSHIFT_METHODS names."""
    return {name: path for name, path in _custom_files().items() if path.with_suffix(".yaml").exists()}


def method_names() -> list[str]:
    return sorted({path.stem for path in _BUILT_IN.glob("[!_]*.py")} | set(custom_methods()))


def method_class(name: str) -> type[Method]:
    if name not in method_names():
        raise UserError(f"method={name} is not one of {', '.join(method_names())}; POPSHIFT_METHODS adds your own")
    custom = custom_methods().get(name)
    if custom and (_BUILT_IN / custom.name).exists():
        raise UserError(f"{custom} has the name of a built-in method; rename it")
    return custom_class(name, Method) if custom else _only_class(f"distrib.models.methods.{name}", name, Method)


def custom_class(name: str, base: type[Base]) -> type[Base]:
    """The subclass of `base` that the user's NAME.py defines."""
    if not (path := _custom_files().get(name)):
        raise UserError(f"there is no {name}.py in the folder that POPSHIFT_METHODS names")
    return _only_class(_import_file(path, path.read_bytes()), name, base)


def code_digest(options: MethodOptions) -> str | None:
    """Of a user's method or signals and the modules beside them that they import, less comments and layout."""
    own = {name: path for name, path in _custom_files().items() if name in getattr(options, "signals", ())}
    paths = [path for name, path in (custom_methods() | own).items() if name in own or name == options.name]
    digest = hashlib.sha256()
    for path in paths:
        tree = ast.parse(path.read_bytes())
        digest.update(ast.unparse(tree).encode())
        for node in ast.walk(tree):
            if isinstance(node, ast.Import | ast.ImportFrom):
                for module in [getattr(node, "module", None) or each.name for each in node.names]:
                    top, folder = module.partition(".")[0], paths[0].parent
                    beside = [*folder.glob(f"{top}.py"), *sorted(folder.glob(f"{top}/**/*.py"))]
                    paths += [each for each in beside if each not in paths and top != "distrib"]
    return digest.hexdigest()[:16] if paths else None


def _custom_files() -> dict[str, Path]:
    folder = os.environ.get("POPSHIFT_METHODS")
    return {path.stem: path for path in (sorted(Path(folder).glob("*.py")) if folder else [])}


def _only_class(module: str, name: str, base: type[Base]) -> type[Base]:
    found = [
        value
        for value in vars(importlib.import_module(module)).values()
        if isinstance(value, type) and issubclass(value, base) and value.__module__ == module
    ]
    if len(found) != 1:
        raise UserError(f"{name}.py must define exactly one subclass of {base.__name__}; it defines {len(found)}")
    return found[0]


def _import_file(path: Path, source: bytes) -> str:
    """Again whenever it has changed, as it does in a notebook."""
    name = f"popshift_method_{path.stem}"
    if getattr(sys.modules.get(name), "__source__", None) != source:
        sys.modules[name] = module = ModuleType(name)
        module.__file__ = str(path)
        exec(compile(source, path, "exec"), vars(module))
        vars(module)["__source__"] = source
    return name
