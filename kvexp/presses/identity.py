"""Everything about a press that decides its results, its code included, as plain data to hash."""

import dataclasses
import hashlib
import sys
import uuid
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

from kvexp.models.snapshots import Snapshot
from kvexp.presses.component import Component, is_built_in
from kvexp.presses.press import Press
from kvexp.presses.reach import LOOSE, Name, modules_of, reach
from kvexp.sources import Code, code_of

_ROOT = Path(__file__).parents[2]
# With the parts of the engine that only presses use. Read at import, so that it is the code that runs.
_PATTERNS = "presses/**/*.py", "engine/layer.py", "engine/replay.py", "engine/gradients.py"
_BUILT_IN = modules_of(
    {str(path.relative_to(_ROOT)): path.read_bytes() for files in _PATTERNS for path in _ROOT.glob(f"kvexp/{files}")}
)
# What runs every press, whatever its parts.
_FRAME = (
    ("kvexp.presses.press", "Press"),
    ("kvexp.presses.scoring", "score_context"),
    ("kvexp.presses.budget", "Budget"),
    ("kvexp.engine.layer", "Layer"),
)
_CHUNKED = (("kvexp.presses.chunked", "compress_in_chunks"),)


def identity(value: Any) -> Any:
    if isinstance(value, Press):  # the baseline runs no part, and outlives every edit of one
        frame = _FRAME + (_CHUNKED if value.prefill_chunk else ())
        return None if value == Press() else [_frame_digest(frame), identity(_members(value))]
    if isinstance(value, Snapshot):
        return value.digest
    if isinstance(value, type):
        return [value.__name__, [_digest(_reached(cls)) for cls in _lineage(value)]]
    if isinstance(value, Component):
        return [identity(type(value)), identity(_members(value))]
    if isinstance(value, dict):
        return sorted(([repr(key), identity(item)] for key, item in value.items()), key=lambda pair: pair[0])
    if isinstance(value, set | frozenset):
        return sorted(map(identity, value), key=repr)
    if isinstance(value, tuple | list):
        return [identity(item) for item in value]
    return identity(_members(value)) if dataclasses.is_dataclass(value) else value


def users_code(value: Any) -> Iterator[Code]:
    """What another process needs in order to import the parts of a press."""
    return filter(None, map(_code, _users_classes(value)))


def users_digest(value: Any) -> str | None:
    """A short name for this version of the user's own code, if the press has any."""
    reached = (item for cls in _users_classes(value) for item in _reached(cls).items())
    own = {name: texts for name, texts in reached if name[0] not in _BUILT_IN}
    return _digest(own)[:8] if own else None


def part_versions(press: Press) -> dict[str, str]:
    """By class, a hash of its code, so that runs with other options can be told to be of one version."""
    versions = {f"{cls.__module__}.{cls.__qualname__}": _digest(_reached(cls))[:8] for cls in _classes(press)}
    return {} if press == Press() else versions | {"Press": _frame_digest(_FRAME)[:8]}


def _members(value: Any) -> dict[str, Any]:
    if isinstance(value, Component):
        return dict(value)
    return {field.name: getattr(value, field.name) for field in dataclasses.fields(value) if field.compare}


def _lineage(cls: type) -> list[type]:
    """A class, and those of its bases that are parts of a press too."""
    if issubclass(cls, Component):
        return [base for base in cls.__mro__ if issubclass(base, Component)]
    return [base for base in cls.__mro__ if hasattr(base, "score")]


def _users_classes(value: Any) -> Iterator[type]:
    return (cls for cls in _classes(value) if not is_built_in(cls))


def _classes(value: Any) -> Iterator[type]:
    if isinstance(value, type | Component):
        yield from _lineage(value if isinstance(value, type) else type(value))
    if not isinstance(value, type) and (isinstance(value, Component) or dataclasses.is_dataclass(value)):
        value = list(_members(value).values())
    for item in value if isinstance(value, tuple | list) else ():
        yield from _classes(item)


def _digest(reached: dict[Name, list[str]]) -> str:
    return hashlib.sha256(repr(sorted(reached.items())).encode()).hexdigest()


@cache
def _frame_digest(roots: tuple[Name, ...]) -> str:
    """Without the parts that it names as defaults: those count where a press has them."""
    return _digest(reach(roots, _BUILT_IN, lambda module: module.count(".") < 3 or module.endswith(".base")))


@cache  # by class: an edit takes effect when the module is imported again, and so does its digest
def _code(cls: type) -> Code | None:
    return code_of(cls.__module__)


@cache
def _reached(cls: type) -> dict[Name, list[str]]:
    name = cls.__qualname__.partition(".")[0]
    if is_built_in(cls):
        return reach([(cls.__module__, name)], _BUILT_IN)
    code = _code(cls)
    if code is None:  # defined in a notebook, where nothing shows whether it has changed
        return {(cls.__module__, name): [uuid.uuid4().hex]}
    # Any statement of a user's files might matter, but for the other parts that this one's file defines.
    loaded = sys.modules[cls.__module__]
    parts = frozenset(
        key for key, item in vars(loaded).items() if isinstance(item, type) and issubclass(item, Component)
    )
    path = Path(str(loaded.__file__)).absolute().relative_to(code.root).as_posix()
    own = modules_of({path: code.files[path]}, parts)
    modules = modules_of(code.files, frozenset()) | own
    return reach([*((module, name) for module in own), *((module, LOOSE) for module in modules)], _BUILT_IN | modules)
