"""Compute a stored run again from its record, in another folder, and hold the new answers against the old."""

import logging
import shlex
import sys
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import ValidationError
from rich.console import Console

from kvexp.config import Settings
from kvexp.data.settings import parse_dataset
from kvexp.errors import KvexpError, invalid_settings
from kvexp.results.publish import Published
from kvexp.results.store.records import RowRecord
from kvexp.results.store.runs import Run
from kvexp.results.store.store import Store
from kvexp.runner.grid import arranged, run_arranged

log = logging.getLogger(__name__)

# What says where a run's files are or where it runs. Nothing else may be changed, or it would be another run.
PATH_KEYS = ("dataset.path", "dataset.haystack", "model.name", "press.checkpoint")
MOVABLE_KEYS = (*PATH_KEYS, "model.device", "model.device_map", "batch_size")
NLL_TOLERANCE = 1e-3  # nats a token; another batch rounds otherwise


class _Answer(NamedTuple):
    text: tuple[str | None, str]
    score: float | None
    nll: float


@dataclass(frozen=True, kw_only=True)
class Rerun:
    published: Published
    compared: int  # rows that have a result in both
    same_answers: int
    same_scores: int  # for a fed row, `nll` within NLL_TOLERANCE


def rerun(store: Store, run: Run, folder: Path, source: Path, changes: Mapping[str, Any], console: Console) -> Rerun:
    """This imports the run's files, which `Store.write_source` put in `source`, so ask the user first."""
    settings = _settings(run, folder, changes)
    # An installed package that has not changed stays as it is, since more than its Python files may belong to it.
    if not all(_is_installed(*file) for file in store.source(run).items()):
        sys.path.insert(0, str(source))
    with arranged([settings]) as (executor, models, runs):
        [(cell, selection)] = runs
        # Format 1, which recorded no working folder, also hashed a model's folder otherwise.
        if cell.settings.model.revision != run.cell.config["model"]["revision"] and run.cell.folder:
            raise KvexpError(f"{settings.model.name} is no longer the model of run {run.id}. {_hint('model.name')}")
        if Counter(map(_prompt, selection.records)) != Counter(map(_prompt, run.rows)):
            raise KvexpError(f"The dataset no longer gives the rows of run {run.id}. {_hint('dataset.path')}")
        if cell.key != run.cell.key:
            log.warning("Code or files have changed since run %s, or cannot be checked: answers may differ.", run.id)
        command = f"python -m kvexp rerun {run.id} --output-dir {shlex.quote(str(store.output_dir))}"
        published = run_arranged(executor, models, runs, command, console)
    with Store(folder) as new_store:
        old, new = _answers(store, run), _answers(new_store, published.analyses[0].run)
    pairs = [(old[key], new[key]) for key in old.keys() & new.keys()]
    return Rerun(
        published=published,
        compared=len(pairs),
        same_answers=sum(a.text == b.text for a, b in pairs),
        same_scores=sum(a.score == b.score and abs(a.nll - b.nll) <= NLL_TOLERANCE for a, b in pairs),
    )


def _hint(key: str) -> str:
    return f"If you have a copy of what it read, add {key}=<its path>."


def _prompt(row: RowRecord) -> tuple:
    return row.index, row.turn, row.sample, row.context_key, row.question


def _answers(store: Store, run: Run) -> dict[tuple, _Answer]:
    results = store.results(run.cell.key, run.rows)
    return {_prompt(row): _Answer((r.reasoning, r.prediction), r.score, r.nll or 0.0) for row, r in results}


def _settings(run: Run, folder: Path, changes: Mapping[str, Any]) -> Settings:
    if unknown := [key for key in changes if key not in MOVABLE_KEYS]:
        raise KvexpError(f"A rerun cannot change {unknown[0]}, only {', '.join(MOVABLE_KEYS)}.")
    config = {key: dict(value) if isinstance(value, dict) else value for key, value in run.cell.config.items()}
    config |= {"press_name": run.cell.press, "output_dir": folder, "recompute": True, "executor": {}, "reference": None}
    if config["ratio"] is None and config["budget"] is None:  # the press takes neither
        del config["ratio"]
    for group, name in (key.split(".") for key in PATH_KEYS):
        if isinstance(path := config[group].get(name), str) and Path(run.cell.folder, path).exists():
            config[group][name] = str(Path(run.cell.folder, path))
    for key, value in changes.items():
        group, _, name = key.rpartition(".")
        (config[group] if group else config)[name] = value
    try:
        return Settings.model_validate(config | {"dataset": parse_dataset(config["dataset"])})
    except ValidationError as error:
        raise invalid_settings(error) from None


def _is_installed(name: str, text: bytes) -> bool:
    found = next((path for root in sys.path if (path := Path(root, name)).is_file()), None)
    return found is not None and found.read_bytes() == text
