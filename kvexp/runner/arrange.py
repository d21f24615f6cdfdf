"""Find a grid's models, checkpoints and rows, and refuse a grid that is too large to be meant."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from kvexp.config import Settings
from kvexp.data.catalog import SYNTHETIC_TASKS
from kvexp.data.load import load_rows
from kvexp.data.rows import Row
from kvexp.data.settings import SyntheticSettings
from kvexp.errors import KvexpError
from kvexp.fitting.record import check_use
from kvexp.models.source import Source
from kvexp.presses.catalog import checkpointed_parts
from kvexp.runner.cells import Cell, meaningful
from kvexp.runner.selection import Selection

log = logging.getLogger(__name__)

MOST_RECORDS = 2_000_000  # rows times samples, over a grid's datasets and seeds: the driver holds them in memory
MOST_RESULTS = 20_000_000  # and times cells: about 80 GB of store


@dataclass(eq=False)
class ModelGrid:
    """The part of a grid that runs on one loaded model."""

    source: Source
    selections: list[Selection] = field(default_factory=list)

    @property
    def cells(self) -> dict[str, Cell]:
        return {key: cell for selection in self.selections for key, cell in selection.cells.items()}


def arrange(cells: Sequence[Cell], accelerator: str) -> tuple[list[ModelGrid], list[tuple[Cell, Selection]]]:
    """Also returns the distinct runs, in the grid's order."""
    sources: dict[str, Source] = {}
    models: dict[str, ModelGrid] = {}

    def bind(unbound: Cell) -> tuple[Cell, ModelGrid]:
        settings = unbound.settings
        wanted = settings.model.model_dump_json(exclude={"chat_template"})
        if wanted not in sources:
            sources[wanted] = Source(settings.model, accelerator)
        resolved = sources[wanted].settings
        model = models.setdefault(resolved.model_dump_json(exclude={"chat_template"}), ModelGrid(sources[wanted]))
        own = resolved.model_copy(update={"chat_template": settings.model.chat_template})
        cell = unbound.on(own, model.source.architecture)
        return replace(cell, template=model.source.prompter.fingerprint(cell.style)), model

    bound, runs = meaningful(bind, cells), []
    groups: dict[tuple[ModelGrid, tuple], dict[str, Cell]] = {}
    for cell, model in bound:
        group = model, Selection.key(cell.settings)
        if groups.setdefault(group, {}).setdefault(cell.key, cell) is cell:
            runs.append((cell, group))
    if len(runs) < len(bound):
        log.info("Equivalent cells become one run: %d cells give %d.", len(bound), len(runs))

    members = [list(group.values()) for group in groups.values()]
    n_rows = np.array([_fewest_rows(group[0]) for group in members])
    for_each_row = np.array([(1, len(group)) for group in members]) * [[g[0].settings.samples] for g in members]
    _check_size(*n_rows @ for_each_row)
    selections = {}
    for number, (model, key) in enumerate(groups):
        rows = _load(members[number][0].settings, model.source)
        n_rows[number] = len(rows)
        _check_size(*n_rows @ for_each_row)
        for folder, fitted_by in {fitted for cell in members[number] for fitted in _fitted_parts(cell)}:
            check_use(folder, fitted_by, model.source.settings, rows)
        selections[model, key] = Selection(rows, members[number])
        model.selections.append(selections[model, key])
    used = [model for model in models.values() if model.selections]
    return used, [(cell, selections[group]) for cell, group in runs]


def _load(settings: Settings, source: Source) -> Sequence[Row]:
    def count_tokens(text: str) -> int:
        return len(source.prompter.encode(text))

    window = None if settings.truncate else source.prompter.window
    return load_rows(settings.dataset, seed=settings.seed, count_tokens=count_tokens, window=window)


def _fitted_parts(cell: Cell) -> list[tuple[Path, str]]:
    parts = () if cell.press.fault else checkpointed_parts(cell.press)
    return [(part.folder, part.fitted_by) for part in parts if part.fitted_by]


def _fewest_rows(cell: Cell) -> int:
    """Known without loading: generated rows would take long to count."""
    dataset = cell.settings.dataset
    return dataset.limit * len(dataset.tasks or SYNTHETIC_TASKS) if isinstance(dataset, SyntheticSettings) else 1


def _check_size(records: int, results: int) -> None:
    limits = ("rows x samples", records, MOST_RECORDS), ("cells x rows x samples", results, MOST_RESULTS)
    for what, count, most in limits:
        if count > most:
            raise KvexpError(
                f"the grid has at least {count:,} {what}, and the limit is {most:,}. "
                "Lower dataset.limit or samples, or split it into several commands"
            )
