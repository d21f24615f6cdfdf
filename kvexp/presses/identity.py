"""Everything about a press that decides its results, as plain data to hash."""

import dataclasses
import hashlib
import sys
import uuid
from functools import cache
from modulefinder import ModuleFinder
from pathlib import Path
from typing import Any

from kvexp.engine.snapshots import Snapshot
from kvexp.presses.component import Component


def identity(value: Any) -> Any:
    if isinstance(value, Snapshot):
        return value.digest
    if isinstance(value, Component):
        classes = [cls for cls in type(value).__mro__ if issubclass(cls, Component)]
        method = [type(value).__name__, [vars(cls).get("version") for cls in classes if "version" in vars(cls)]]
        own_code = [_code_digest(cls) for cls in classes if not _is_ours(cls.__module__)]
        return [method, own_code, {name: identity(field) for name, field in value}]
    if dataclasses.is_dataclass(value):
        return {field.name: identity(getattr(value, field.name)) for field in dataclasses.fields(value)}
    return [identity(item) for item in value] if isinstance(value, tuple | list) else value


def _is_ours(module_name: str) -> bool:
    return module_name.partition(".")[0] == "kvexp"


@cache  # by class: an edit takes effect when the module is imported again, and so does its digest
def _code_digest(cls: type) -> str:
    """A hash of the class's file and of the files beside it that it imports, directly or not."""
    file = getattr(sys.modules[cls.__module__], "__file__", None)
    if file is None:
        return uuid.uuid4().hex  # defined in a notebook, where nothing shows whether it has changed
    path = Path(file).resolve()
    root = path.parents[cls.__module__.count(".") + (path.stem == "__init__")]
    finder = ModuleFinder([str(root)], excludes=["kvexp"])
    if root.name == "site-packages":  # beside it lies every library, so take its own package alone
        files = {path, *(root / cls.__module__.partition(".")[0]).rglob("*.py")}
    else:
        finder.run_script(file) if cls.__module__ == "__main__" else finder.import_hook(cls.__module__)
        files = {path, *(Path(found.__file__) for found in finder.modules.values() if found.__file__)}  # type: ignore[attr-defined]
    return hashlib.sha256(b"".join(file.read_bytes() for file in sorted(files))).hexdigest()
