"""From settings to the distinct cells of a grid, each with the key that its results are stored under."""

import hashlib
import json
import logging
import os
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any

from kvexp.config import ModelSettings, PressSettings, Settings
from kvexp.errors import KvexpError, MeaninglessCell
from kvexp.library.policy import Policy, prompt_style
from kvexp.models.architecture import Architecture
from kvexp.models.prompts import PromptStyle
from kvexp.presses.catalog import bind_press, press_of
from kvexp.presses.identity import identity, part_versions, users_code, users_digest
from kvexp.presses.press import Press
from kvexp.results.store.records import CellRecord
from kvexp.results.store.runs import digest
from kvexp.sources import code_of

log = logging.getLogger(__name__)

# Raise it when a change to prompts or engine alters answers, so that stored ones are not served.
RESULTS_VERSION = 2


@dataclass(frozen=True, eq=False)
class Cell:
    settings: Settings  # without what has no effect on this press
    press: Press
    template: str = ""  # `Prompter.fingerprint` of its style, in a cell whose answers are stored

    @staticmethod
    def of(settings: Settings) -> "Cell":
        press = press_of(settings)
        changes: dict[str, Any] = {"prefill_chunk": press.prefill_chunk}
        if not (press.adjusters and settings.press.structure_demotion):
            off = dict(PressSettings.model_construct())
            changes["press"] = settings.press.model_copy(update=off)
        if not press.uses_ratio:
            changes |= {"ratio": 0.0 if press.unquantised == Press() else None, "budget": None}
        return Cell(settings.model_copy(update=changes), press)

    def on(self, model: ModelSettings, architecture: Architecture) -> "Cell":
        """The cell for a resolved model, with its press's checkpoints found."""
        try:
            return Cell(self.settings.model_copy(update={"model": model}), bind_press(self.press, architecture))
        except KvexpError as error:
            raise type(error)(f"press={self.settings.press_name}: {error}") from None

    @cached_property
    def policy(self) -> Policy:
        return Policy.of(self.settings, self.press)

    @cached_property
    def label(self) -> str:
        settings = self.settings
        shown = {"press": settings.press_name, "ratio": settings.ratio, "budget": settings.budget}
        shown["press.structure_demotion"] = settings.press.structure_demotion
        shown["quant"] = settings.quant.name if self.press.quantiser else None
        return " ".join(f"{key}={value}" for key, value in shown.items() if value)

    @cached_property
    def style(self) -> PromptStyle:
        return prompt_style(self.settings, self.press)

    @cached_property
    def key(self) -> str:
        settings, model = self.settings, self.settings.model
        decisive = [
            RESULTS_VERSION,
            [model.revision, model.dtype, model.config],
            [settings.press_name, identity(self.press), settings.ratio, settings.budget],
            [asdict(self.style), self.template],
            [settings.fidelity, settings.save_masks, settings.history],
            [settings.sampling.model_dump(), settings.seed if settings.sampling.temperature else None],
        ]
        return hashlib.sha256(json.dumps(decisive, sort_keys=True, default=str).encode()).hexdigest()[:32]

    @cached_property
    def source(self) -> dict[str, bytes]:
        """The user's own files behind the press and the metric, by path."""
        module = getattr(self.settings.dataset, "metric", "").rpartition(".")[0]
        found = [*users_code(self.press), code_of(module) if module else None]
        return {path: text for code in filter(None, found) for path, text in sorted(code.files.items())}

    def record(self) -> CellRecord:
        settings = self.settings
        config = settings.model_dump(mode="json", exclude={"press_name"})
        config["query_aware"] = self.style.question != "uncompressed"
        uncompressed = settings.model_copy(update={"press_name": "no_press", "ratio": 0.0, "budget": None})
        return CellRecord(
            key=self.key,
            press=settings.press_name,
            config=config,
            baseline_key=replace(self, settings=uncompressed, press=Press()).key,
            twin_key=replace(self, press=self.press.unadjusted).key if self.press.adjusters else None,
            code=users_digest(self.press) or "",
            parts=part_versions(self.press),
            source=digest([(path, text.hex()) for path, text in self.source.items()]) if self.source else "",
            folder=os.getcwd(),
        )


def meaningful[T, U](make: Callable[[T], U], grid: Sequence[T]) -> list[U]:
    """`make` for each point of a grid. One that means nothing is skipped, unless no other is left."""
    made, skipped = [], []
    for point in grid:
        try:
            made.append(make(point))
        except MeaninglessCell as reason:
            skipped.append(reason)
    if not made:
        raise skipped[0]
    for text in dict.fromkeys(map(str, skipped)):
        log.info("Skipped: %s.", text)
    return made


def plan_cells(grid: Sequence[Settings]) -> list[Cell]:
    """Checks every press."""
    cells = meaningful(Cell.of, grid)
    unruled = (cell for cell in cells if not cell.press.uses_ratio and cell.press.unquantised != Press())
    for name in dict.fromkeys(cell.settings.press_name for cell in unruled):
        log.info("press=%s takes no ratio or budget: its own options decide what it keeps.", name)
    return cells
