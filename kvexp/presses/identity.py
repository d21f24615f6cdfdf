"""Everything about a press that decides its results, as plain data to hash."""

import ast
import dataclasses
import hashlib
import sys
import uuid
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from kvexp.models.snapshots import Snapshot
from kvexp.presses.component import Component


class Code(NamedTuple):
    """A user's Python files, as they were when they were hashed."""

    root: Path  # they are imported from here
    files: dict[str, bytes]  # by path under the root


def identity(value: Any) -> Any:
    if isinstance(value, Snapshot):
        return value.digest
    if isinstance(value, Component):
        classes = [cls for cls in type(value).__mro__ if issubclass(cls, Component)]
        method = [type(value).__name__, [vars(cls).get("version") for cls in classes if "version" in vars(cls)]]
        own_code = [_code_digest(cls) for cls in _users_classes(value)]
        return [method, own_code, {name: identity(field) for name, field in value}]
    if dataclasses.is_dataclass(value):
        return {field.name: identity(getattr(value, field.name)) for field in dataclasses.fields(value)}
    return [identity(item) for item in value] if isinstance(value, tuple | list) else value


def users_code(value: Any) -> Iterator[Code]:
    """What another process needs in order to import the parts of a press."""
    if isinstance(value, Component):
        yield from filter(None, map(_code, _users_classes(value)))
    if isinstance(value, Component) or dataclasses.is_dataclass(value):
        value = tuple(vars(value).values())
    for item in value if isinstance(value, tuple | list) else ():
        yield from users_code(item)


def _users_classes(component: Component) -> list[type]:
    classes = (cls for cls in type(component).__mro__ if issubclass(cls, Component))
    return [cls for cls in classes if cls.__module__.partition(".")[0] != "kvexp"]


@cache
def _code_digest(cls: type) -> str:
    code = _code(cls)
    if code is None:
        return uuid.uuid4().hex  # defined in a notebook, where nothing shows whether it has changed
    return hashlib.sha256(b"".join(code.files.values())).hexdigest()


@cache  # by class: an edit takes effect when the module is imported again, and so does its digest
def _code(cls: type) -> Code | None:
    """The class's file and the files beside it that it imports, directly or not."""
    file = getattr(sys.modules.get(cls.__module__), "__file__", None)
    if file is None:
        return None
    path = Path(file).absolute()
    root = path.parents[cls.__module__.count(".") + (path.stem == "__init__")]
    if root.name in ("site-packages", "dist-packages"):  # beside it lies every library, so take its own package alone
        files = {path, *(root / cls.__module__.partition(".")[0]).rglob("*.py")}
    else:
        files = _imported_beside(path, root)
    return Code(root, {file.relative_to(root).as_posix(): file.read_bytes() for file in sorted(files)})


def _imported_beside(start: Path, root: Path) -> set[Path]:
    """Reads import statements; the standard ModuleFinder fails on folders without an `__init__.py`."""
    found, waiting = {start}, [start]
    while waiting:
        path = waiting.pop()
        for node in ast.walk(ast.parse(path.read_bytes())):
            if not isinstance(node, ast.Import | ast.ImportFrom):
                continue
            level, parent = getattr(node, "level", 0), getattr(node, "module", None) or ""
            for alias in node.names:
                place = path.parents[level - 1] if level else root
                for part in filter(None, f"{parent}.{alias.name}".split(".")):
                    place /= part
                    if place == root / "kvexp":  # the file lies in a checkout of ours
                        break
                    new = {file for file in (place.with_suffix(".py"), place / "__init__.py") if file.is_file()} - found
                    found |= new
                    waiting += new
    return found
