"""`dataset.metric=module.function`: the user's own `(prediction, references) -> 0..1`."""

import importlib
import inspect
import uuid
from collections.abc import Callable
from typing import Any

from kvexp.data.rows import Row
from kvexp.errors import KvexpError
from kvexp.sources import code_digest, code_of


def find(name: str) -> Callable[[str, list[str]], Any]:
    module_name, _, attribute = name.rpartition(".")
    try:
        module = importlib.import_module(module_name)
    except (Exception, SystemExit) as error:  # the user's module may raise anything
        missing = isinstance(error, ModuleNotFoundError) and f"{module_name}.".startswith(f"{error.name}.")
        hint = ". Put its file in the working folder, or on PYTHONPATH" if missing else ""
        raise KvexpError(
            f"dataset.metric={name}: {module_name} cannot be imported ({type(error).__name__}: {error}){hint}"
        ) from error
    function = getattr(module, attribute, None)
    if not callable(function):
        raise KvexpError(f"dataset.metric={name}: {module_name} has no function {attribute}")
    try:
        inspect.signature(function).bind("prediction", ["reference"])
    except (TypeError, ValueError):
        raise KvexpError(f"dataset.metric={name}: it must take (prediction, references)") from None
    return function


def measure(prediction: str, row: Row) -> float:
    function, where = find(row.metric), f"row {row.index} (task {row.task})"
    try:
        value = function(prediction, list(row.answers))
    except (Exception, SystemExit) as error:
        raise KvexpError(f"the metric {row.metric} raised on {where}: {type(error).__name__}: {error}") from error
    try:
        if not isinstance(value, str) and 0 <= float(value) <= 1:  # NumPy's and torch's scalars too
            return float(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        pass
    raise KvexpError(f"the metric {row.metric} returned {value!r:.80} on {where}; it must return a number from 0 to 1")


# Also by function, which is kept so that its id stays its own: an edit takes effect when the module is imported again.
_digests: dict[tuple[str, int], tuple[Any, str]] = {}


def identity(name: str) -> str:
    function = find(name)
    if (name, id(function)) not in _digests:
        code = code_of(name.rpartition(".")[0])
        # In a notebook nothing shows whether a function has changed, so no other process reuses its scores.
        _digests[name, id(function)] = function, code_digest(code.files.values()) if code else uuid.uuid4().hex
    return _digests[name, id(function)][1]
