"""Names for runs that show what differs, and names for tasks that MLflow accepts."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import PurePath
from typing import Any

from kvexp.results.store.records import CellRecord
from kvexp.results.store.store import digest

DEMOTION = "press.structure_demotion"
_OPERATIONAL = ("output_dir", "recompute", "batch_size", "executor", "experiment_name")
# `demotion` only presets keys of `press`, and a run's name always starts with these.
_NOT_LISTED = ("press", "press.name", "ratio")
_SHORT = {DEMOTION: "demotion", "model.name": "model", "dataset.name": "dataset"}
_FIRST = ("model.name", "dataset.name")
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


def differing(cells: Sequence[CellRecord]) -> list[str]:
    """The settings, beside press and ratio, that vary among the cells and decide results.

    A press's options count only where they vary within that press, or every option of a mixed grid would.
    """
    seen: dict[tuple[str, str], set[str]] = defaultdict(set)
    for cell in cells:
        for key, value in settings(cell).items():
            if key not in _NOT_LISTED and key.split(".")[0] not in (*_OPERATIONAL, "demotion"):
                seen[key, cell.press if key.startswith("press.") and key != DEMOTION else ""].add(repr(value))
    return list(dict.fromkeys(key for (key, _), values in seen.items() if len(values) > 1))


def run_names(cells: Sequence[CellRecord]) -> list[tuple[str, str]]:
    """Each cell's name, and the same without its ratio, budget or threshold: the curve that it lies on."""
    flat = [settings(cell) for cell in cells]
    amounts = [_amount(values) for values in flat]
    demotions = [f"demotion={values[DEMOTION]:g}" if values.get(DEMOTION) else "" for values in flat]
    extras: list[list[str]] = [[] for _ in cells]
    keys = [key for key in differing(cells) if key != DEMOTION]
    for key in sorted(keys, key=lambda key: key not in _FIRST):
        # Name a setting only where it tells apart runs that nothing so far does: a revision follows from its model.
        of_press = key.startswith("press.")
        scopes = [cell.press if of_press else "" for cell in cells]
        groups: dict[tuple[Any, ...], set[str]] = defaultdict(set)
        for i, values in enumerate(flat):
            if key in values:
                group = () if key in _FIRST else (cells[i].press, amounts[i], demotions[i], *extras[i])
                groups[scopes[i], group].add(repr(values[key]))
        ambiguous = {scope for (scope, _), found in groups.items() if len(found) > 1}
        for i, values in enumerate(flat):
            if scopes[i] in ambiguous and key in values:
                extras[i].append(f"{_SHORT.get(key, key.removeprefix('press.'))}={_shown(values[key])}")
    return [
        (_join(cell.press, amount, demotion, *extra), _join(cell.press, demotion, *extra))
        for cell, amount, demotion, extra in zip(cells, amounts, demotions, extras, strict=True)
    ]


def dataset_name(cell: CellRecord) -> str:
    """A benchmark's name, or the user's own file's."""
    dataset = cell.config["dataset"]
    own = dataset["name"] in ("file", "hub") and dataset.get("path")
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


def _amount(values: dict[str, Any]) -> str:
    key = next((key for key in _AMOUNTS if values.get(key) is not None), None)
    return "" if key is None or values["press"] == "no_press" else f"{key.removeprefix('press.')}={values[key]:.10g}"


def _shown(value: Any) -> str:
    return f"[{','.join(map(str, value))}]" if isinstance(value, list) else str(value)


def _join(*parts: str) -> str:
    return " ".join(filter(None, parts))
