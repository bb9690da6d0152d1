"""Finds a method by its name. A run stores only the name, so opening one runs no code from it."""

import ast
import hashlib
import importlib
import os
import sys
from pathlib import Path
from types import ModuleType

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
    module = _import_file(custom, custom.read_bytes()) if custom else f"distrib.models.methods.{name}"
    found = [
        value
        for value in vars(importlib.import_module(module)).values()
        if isinstance(value, type) and issubclass(value, Method) and value.__module__ == module
    ]
    if len(found) != 1:
        raise UserError(f"{name}.py must define exactly one subclass of Method; it defines {len(found)}")
    return found[0]


def code_digest(name: str) -> str | None:
    """Of a user's method and the modules beside it that it imports, less comments and layout. None for a built-in."""
    if not (custom := custom_methods().get(name)):
        return None
    paths, digest = [custom], hashlib.sha256()
    for path in paths:
        tree = ast.parse(path.read_bytes())
        digest.update(ast.unparse(tree).encode())
        for node in ast.walk(tree):
            if isinstance(node, ast.Import | ast.ImportFrom):
                for module in [getattr(node, "module", None) or each.name for each in node.names]:
                    top = module.partition(".")[0]
                    beside = [*custom.parent.glob(f"{top}.py"), *sorted(custom.parent.glob(f"{top}/**/*.py"))]
                    paths += [each for each in beside if each not in paths and top != "distrib"]
    return digest.hexdigest()[:16]


def _import_file(path: Path, source: bytes) -> str:
    """Again whenever it has changed, as it does in a notebook."""
    name = f"popshift_method_{path.stem}"
    if getattr(sys.modules.get(name), "__source__", None) != source:
        sys.modules[name] = module = ModuleType(name)
        module.__file__ = str(path)
        exec(compile(source, path, "exec"), vars(module))
        vars(module)["__source__"] = source
    return name
