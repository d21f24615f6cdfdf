"""The code that a class reaches: its definition, the top-level names that this mentions, and so on through imports."""

import ast
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache
from importlib.util import resolve_name
from pathlib import PurePath
from typing import NamedTuple

from kvexp.sources import syntax

Name = tuple[str, str]  # a module, and a name in it
WHOLE, LOOSE = "*", ""  # as names: all of a module, and its statements that count whatever is used of it


class Module(NamedTuple):
    source: bytes
    package: str
    separable: frozenset[str] | None = None  # the definitions that count only where they are mentioned; None: all


class _Definition(NamedTuple):
    syntax: str
    mentions: tuple[Name, ...]  # the module is empty for its own


def modules_of(files: Mapping[str, bytes], separable: frozenset[str] | None = None) -> dict[str, Module]:
    """From sources by their paths under an import root."""
    found = {}
    for path, source in files.items():
        parts = PurePath(path).with_suffix("").parts
        found[".".join(parts).removesuffix(".__init__")] = Module(source, ".".join(parts[:-1]), separable)
    return found


def reach(
    roots: Iterable[Name], modules: Mapping[str, Module], follows: Callable[[str], bool] = lambda _: True
) -> dict[Name, list[str]]:
    """The syntax of every definition that is reached."""
    found: dict[Name, list[str]] = {}
    waiting, seen = list(roots), set()
    while waiting:
        module, name = place = waiting.pop()
        if place in seen:
            continue
        seen.add(place)
        if f"{module}.{name}" in modules:
            waiting.append((f"{module}.{name}", WHOLE))
        if module not in modules or not follows(module):
            continue
        definitions = _definitions(modules[module])
        waiting += [(module, other) for other in (definitions if name == WHOLE else [LOOSE])]
        for definition in definitions.get(name, ()):
            found.setdefault(place, []).append(definition.syntax)
            waiting += [(where or module, what) for where, what in definition.mentions]
    return found


@cache
def _definitions(module: Module) -> dict[str, list[_Definition]]:
    found = defaultdict(list)
    for statement in ast.parse(module.source).body:
        if isinstance(statement, ast.Import | ast.ImportFrom):
            for bound, target in _imports(statement, module.package):
                found[LOOSE if bound == WHOLE else bound].append(_Definition(repr(target), (target,)))
        elif text := syntax(statement):
            names = _bound(statement)
            if not names or not (module.separable is None or module.separable.issuperset(names)):
                names = [LOOSE]
            for name in names:
                found[name].append(_Definition(text, tuple(set(_mentions(statement, module.package)))))
    return dict(found)


def _bound(statement: ast.stmt) -> list[str]:
    """The names that a statement defines, if it does nothing else."""
    if isinstance(statement, ast.ClassDef | ast.FunctionDef):
        return [statement.name]
    if not isinstance(statement, ast.Assign | ast.AnnAssign):
        return []
    targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
    leaves = [leaf for target in targets for leaf in getattr(target, "elts", [target])]
    return [leaf.id for leaf in leaves] if all(isinstance(leaf, ast.Name) for leaf in leaves) else []


def _imports(statement: ast.Import | ast.ImportFrom, package: str) -> Iterator[tuple[str, Name]]:
    for alias in statement.names:
        if isinstance(statement, ast.Import):
            yield alias.asname or alias.name.partition(".")[0], (alias.name, WHOLE)
        else:
            module = "." * statement.level + (statement.module or "")
            yield alias.asname or alias.name, (resolve_name(module, package) if package else module, alias.name)


def _mentions(node: ast.AST, package: str) -> Iterator[Name]:
    """Outside annotations, which run nothing."""
    if isinstance(node, ast.Name):
        yield "", node.id
    elif isinstance(node, ast.Import | ast.ImportFrom):
        yield from (target for _, target in _imports(node, package))
    for field, value in ast.iter_fields(node):
        if field not in ("annotation", "returns"):
            for child in value if isinstance(value, list) else [value]:
                if isinstance(child, ast.AST):
                    yield from _mentions(child, package)
