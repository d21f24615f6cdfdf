"""Names for runs that show what differs, and names for tasks that MLflow accepts."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import PurePath
from typing import Any

from kvexp.results.store.records import CellRecord
from kvexp.results.store.store import digest

DEMOTION = "press.structure_demotion"
QUANT = "quant.name"
SEEDS = ("seed", "press.seed")
# These decide no answer. `demotion` only presets keys of `press`.
_OPERATIONAL = re.compile(
    r"(output_dir|recompute|batch_size|executor|experiment_name|reference|margin|model\.check|demotion)(\.|$)"
)
_NOT_LISTED = ("press", "press.name", "ratio")  # a run's name always starts with these
_SHORT = {DEMOTION: "demotion", QUANT: "quant", "model.name": "model", "dataset.name": "dataset"}
_OPEN = ("press.", "quant.", "model.config.")  # a command may add keys there
_FIRST = ("model.name", "dataset.name")
_MAX_VALUE_LENGTH = 48
# The first of these that a cell sets says how hard it compresses: its curve runs along that setting.
_AMOUNTS = (
    "ratio",
    "budget",
    "press.threshold",
    "press.lazy_threshold",
    "press.head_compression_ratio",
    "press.key_channel_compression_ratio",
    "press.target_compression_ratio",
    "press.target_size",
)


def settings(cell: CellRecord) -> dict[str, Any]:
    """Every resolved setting under its dotted key; `press` is the press's name."""
    return {"press": cell.press, **_flatten(cell.config)}


def decisive(cell: CellRecord) -> dict[str, Any]:
    """The settings that decide results."""
    return {key: value for key, value in settings(cell).items() if not _OPERATIONAL.match(key)}


def facets(cell: CellRecord) -> dict[str, Any]:
    """The settings that a run can be asked for by: under their full keys, and those that names use."""
    values = {QUANT: "none", DEMOTION: 0} | decisive(cell) | ({"code": cell.code[:4]} if cell.code else {})
    return {_short(key): value for key, value in values.items()} | values


def amount(cell: CellRecord) -> tuple[str, float] | None:
    """The setting that says how hard a cell compresses, and its value."""
    values = settings(cell)
    key = next((key for key in _AMOUNTS if values.get(key) is not None), None)
    return None if key is None or cell.press == "no_press" else (_short(key), values[key])


def amount_name(found: tuple[str, float] | None) -> str:
    return f"{found[0]}={found[1]:.10g}" if found else ""


def differing(cells: Sequence[CellRecord]) -> list[str]:
    """The settings, beside press and ratio, that vary among the cells and decide results.

    A press's options count only where they vary within that press, or every option of a mixed grid would.
    """
    seen: dict[tuple[str, str], set[str]] = defaultdict(set)
    for values in _completed(list(map(decisive, cells))):
        for key, value in values.items():
            if key not in _NOT_LISTED:
                seen[key, _scope(key, values)].add(repr(value))
    return list(dict.fromkeys(key for (key, _), values in seen.items() if len(values) > 1))


def run_names(cells: Sequence[CellRecord], pooled: bool = False) -> list[tuple[str, str]]:
    """Each cell's name, and the same without its ratio, budget or threshold: the curve that it lies on.

    A `pooled` cell stands for all its seeds, in a table that names a user's code only if it has two versions of it.
    """
    flat = _completed([settings(cell) for cell in cells])
    amounts = [amount_name(amount(cell)) for cell in cells]
    extras = [
        [f"demotion={values[DEMOTION]:g}" if values.get(DEMOTION) else ""]
        + [f"quant={values.get(QUANT)}"] * (values.get(QUANT) not in (None, "none"))
        for values in flat
    ]
    owners = [(cell.press, values.get(QUANT)) for cell, values in zip(cells, flat, strict=True)]  # of the user's code
    versions = Counter(owner for owner, _ in set(zip(owners, (cell.code for cell in cells), strict=True)))
    codes = [
        f"code={cell.code[:4]}" if cell.code and (versions[owner] > 1 or not pooled) else ""
        for cell, owner in zip(cells, owners, strict=True)
    ]
    keys = [key for key in differing(cells) if key not in (DEMOTION, QUANT, *SEEDS * pooled)]
    for key in sorted(keys, key=lambda key: key not in _FIRST):
        # Name a setting only where it tells apart runs that nothing so far does: a revision follows from its model.
        scopes = [_scope(key, values) for values in flat]
        groups: dict[tuple[Any, ...], set[str]] = defaultdict(set)
        for i, values in enumerate(flat):
            if key in values:
                group = () if key in _FIRST else (cells[i].press, amounts[i], *extras[i])
                groups[scopes[i], group].add(repr(values[key]))
        ambiguous = {scope for (scope, _), found in groups.items() if len(found) > 1}
        for i, values in enumerate(flat):
            if scopes[i] in ambiguous and values.get(key) is not None:
                extras[i].append(f"{_short(key)}={shown(values[key])}")
    names = [_join(cell.press, amounts[i], *extras[i], codes[i]) for i, cell in enumerate(cells)]
    # Equal settings with two keys: kvexp's own code, or a checkpoint, changed between them.
    sharers = Counter(name for name, _ in {(name, cell.key) for name, cell in zip(names, cells, strict=True)})
    return [
        (
            _join(name, f"key={digest(cell.key, 4)}" * (sharers[name] > 1)),
            _join(cell.press, *extra, code),
        )
        for name, cell, extra, code in zip(names, cells, extras, codes, strict=True)
    ]


def shown(value: Any) -> str:
    """A long value, such as a system prompt, keeps its ends and gains a hash."""
    text = f"[{','.join(map(str, value))}]" if isinstance(value, list) else " ".join(str(value).split())
    return text if len(text) <= _MAX_VALUE_LENGTH else f"{text[:12]}...{text[-24:]}~{digest(text, 4)}"


def dataset_name(cell: CellRecord) -> str:
    """A benchmark's name, or the user's own file's."""
    dataset = cell.config["dataset"]
    own = dataset["name"] in ("file", "hub", "text") and dataset.get("path")
    return PurePath(own).name if own else " ".join(str(dataset[key]) for key in ("name", "length") if dataset.get(key))


def metric_part(text: str) -> str:
    """A task's name inside a metric's. One that must change gains a hash, so no two tasks ever share a metric."""
    safe = re.sub(r"[^\w.-]+", "_", text).strip("._")[:80]
    if safe == text and text not in ("", "mean") and not text.endswith(("_low", "_high")):
        return text
    return f"{safe}-{digest(text, 6)}"


def _flatten(config: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in config.items():
        if not isinstance(value, dict):
            flat[f"{prefix}{key}"] = value
        else:
            flat |= _flatten(value, f"{prefix}{key}.")
    return flat


def _completed(flat: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """With None for a key that was added, as by `+press.transform=`, to only some cells of its scope."""
    added = {(key, _scope(key, values)): None for values in flat for key in values if key.startswith(_OPEN)}
    return [
        values | {k: None for k, scope in added if k not in values and scope == _scope(k, values)} for values in flat
    ]


def _short(key: str) -> str:
    return _SHORT.get(key, key if key in SEEDS else key.removeprefix("press."))


def _scope(key: str, values: dict[str, Any]) -> str:
    """The press or quantiser that an option belongs to."""
    owner = {"press": "press", "quant": QUANT}.get(key.partition(".")[0])
    return str(values.get(owner)) if owner and key not in (DEMOTION, QUANT) else ""


def _join(*parts: str) -> str:
    return " ".join(filter(None, parts))
