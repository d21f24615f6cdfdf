"""The Python files that decide what a module does, and a hash of them that ignores comments and layout."""

import ast
import hashlib
import os
import struct
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from kvexp.errors import KvexpError


class Code(NamedTuple):
    """A user's Python files, as they were when they were read."""

    root: Path  # they are imported from here
    files: dict[str, bytes]  # by path under the root


def code_digest(sources: Iterable[bytes]) -> str:
    """Comments, docstrings and formatting do not count."""
    return hashlib.sha256(repr([syntax(ast.parse(source)) for source in sources]).encode()).hexdigest()


def syntax(node: Any) -> str:
    """A syntax tree without docstrings, as text. Unlike `ast.dump`'s, it is the same in every version of Python."""
    if isinstance(node, list):
        return ",".join(filter(None, map(syntax, node)))
    if not isinstance(node, ast.AST):
        return repr(node)
    if isinstance(node, ast.Pass) or (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)):
        return ""
    unsaid = "kind", "is_lazy"  # every import has the second from Python 3.15 on
    fields = ((name, syntax(x)) for name, x in ast.iter_fields(node) if x is not None and name not in unsaid)
    return f"{type(node).__name__}({' '.join(f'{name}=[{text}]' for name, text in fields if text)})"


def code_of(module: str) -> Code | None:
    """An imported module's file and the files beside it that it imports, directly or not. None in a notebook."""
    file = getattr(sys.modules.get(module), "__file__", None)
    if file is None:
        return None
    path = Path(file).absolute()
    root = path.parents[module.count(".") + (path.stem == "__init__")]
    if root.name in ("site-packages", "dist-packages"):  # beside it lies every library, so take its own package alone
        files = {path, *(root / module.partition(".")[0]).rglob("*.py")}
    else:
        files = _imported_beside(path, root)
    for file in files:
        _refuse_stale(file, root)
    return Code(root, {file.relative_to(root).as_posix(): file.read_bytes() for file in sorted(files)})


def _refuse_stale(file: Path, root: Path) -> None:
    """In a notebook, the old code's answers would be stored under the edited code's key."""
    name = ".".join(file.relative_to(root).with_suffix("").parts).removesuffix(".__init__")
    cached, status = getattr(sys.modules.get(name), "__cached__", None), file.stat()
    if not cached or sys.dont_write_bytecode or status.st_mtime < psutil.Process().create_time():
        return
    # The import wrote the source's time and size into the header of its bytecode (PEP 552).
    header = Path(cached).read_bytes()[4:16] if os.access(cached, os.W_OK) else None
    if header not in (None, struct.pack("<3I", 0, int(status.st_mtime) % 2**32, status.st_size)):
        raise KvexpError(f"{file} has changed since it was imported. Reload {name} and what imports it, or restart")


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
