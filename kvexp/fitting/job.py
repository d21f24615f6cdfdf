"""One fit: its settings checked, its texts chosen, and the names that its work is kept under."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from kvexp.config import Recipe, Settings
from kvexp.errors import KvexpError
from kvexp.fitting.gates import FastKVzipTrainer, KVzapLinearTrainer, KVzapMLPTrainer
from kvexp.fitting.record import mark, read_record, shingles
from kvexp.fitting.restore import RestoreTrainer
from kvexp.fitting.texts import Text, choose_texts
from kvexp.fitting.trainer import Course, Trainer
from kvexp.library.policy import prompt_style
from kvexp.models.model import Model
from kvexp.models.prompts import PromptStyle
from kvexp.models.source import Source, local_accelerator
from kvexp.presses.catalog import bind_press, checkpointed_parts, press_of
from kvexp.presses.checkpoint import Checkpointed
from kvexp.presses.identity import identity
from kvexp.presses.press import Press
from kvexp.presses.scorers.kvzip import KVzip
from kvexp.presses.transforms.restore import require_embeddings
from kvexp.results.store.runs import digest

log = logging.getLogger(__name__)

TRAINERS: dict[str, type[Trainer]] = {
    "fastkvzip": FastKVzipTrainer,
    "kvzap_linear": KVzapLinearTrainer,
    "kvzap_mlp": KVzapMLPTrainer,
    "restorekv": RestoreTrainer,
}
UNFINISHED = "unfinished"  # the folder of examples and saved steps
MOST_HELD_OUT = 32  # contexts


@dataclass(frozen=True, eq=False, kw_only=True)
class Job:
    settings: Settings
    source: Source
    press: Press
    part: Checkpointed  # of the press, that reads the checkpoint
    recipe: Mapping[str, Any]
    texts: Sequence[Text]
    n_held: int
    folder: Path  # of the checkpoint

    @property
    def method(self) -> str:
        return _method(self.part)

    @cached_property
    def style(self) -> PromptStyle:
        style, window = prompt_style(self.settings, Press()), self.source.prompter.window
        return replace(
            style,
            truncate=style.truncate or "right",
            max_context_tokens=min(style.max_context_tokens or window, self.recipe["length"], window * 3 // 4),
            max_new_tokens=self.recipe.get("reply_tokens", 1),
        )

    @cached_property
    def examples_key(self) -> str:
        model, texts = self.source.settings, [text.key for text in self.texts]
        prompts = asdict(self.style), self.source.prompter.fingerprint(self.style)
        own = TRAINERS[self.method].examples_of(self.press, self.recipe)
        return digest(repr([model.revision, model.dtype, model.config, prompts, texts, self.settings.seed, own]))

    @cached_property
    def key(self) -> str:
        cutting = identity(self.press) if self.method == "restorekv" else None
        return digest(repr([self.examples_key, self.method, self.recipe, self.n_held, cutting]))

    def course(self, model: Model, examples: Path) -> Course:
        own: dict[str, Any] = {key: getattr(self, key) for key in ("style", "press", "recipe", "texts", "n_held")}
        return Course(model=model, prompter=self.source.prompter, seed=self.settings.seed, folder=examples, **own)

    @cached_property
    def marks(self) -> list[str]:
        """Of each context, and of the shingles of what is read of it. A row that cannot be read shows here."""
        prompter, found, n_tokens, n_cut = self.source.prompter, set(), 0, 0
        for row in (text.asked[0] for text in self.texts):
            try:
                prompt = prompter.build(row, self.style)
            except KvexpError as error:
                raise KvexpError(str(error).replace("max_context_tokens", "fit.length")) from None
            read = list(prompt.context.tokens[prompt.n_prefix :])
            found |= {mark(row.context), *shingles(prompter.decode(read))}
            n_tokens, n_cut = n_tokens + len(read), n_cut + bool(prompt.truncated)
        name, n_texts, cut = self.settings.press_name, len(self.texts), f"; {n_cut} are cut to fit.length" * bool(n_cut)
        log.info("%s reads %d contexts, of %d tokens on average%s.", name, n_texts, n_tokens / n_texts, cut)
        return sorted(found)

    def record(self) -> dict[str, Any] | None:
        """Of the fit that the folder holds, which must be this one."""
        names = {path.name for path in self.folder.glob("*") if not path.name.startswith(".")} - {UNFINISHED}
        record = read_record(self.folder)
        if not names or (record and record["key"] == self.key):
            return record
        held = "another fit" if record else f"other files, such as {min(names)}"
        raise KvexpError(f"fit.to: {self.folder} holds {held}, and nothing is overwritten. Choose another folder")

    @property
    def has_weights(self) -> bool:
        try:
            self.part.model_copy(update={"checkpoint": str(self.folder.resolve())}).bind(self.source.architecture)
        except KvexpError:
            return False
        return True


def plan_jobs(grid: Sequence[Settings]) -> tuple[list[Job], Path]:
    """Checks all that needs no weights. Also returns the folder for unfinished work."""
    first, presses = grid[0], [press_of(settings.model_copy(update={"ratio": 0.5})) for settings in grid]
    parts = list(map(_fitted_part, grid, presses))
    methods = list(map(_method, parts))
    assert first.fit is not None and first.fit.to is not None
    others = {repr(settings.model_copy(update={"press_name": "", "press": None})) for settings in grid}
    if len(others) > 1 or len({settings.press_name for settings in grid}) < len(grid):
        raise KvexpError("a grid of fits may vary press= alone; give other settings a command and a folder each")
    recipes = [first.fit.recipe(method) for method in methods]
    given = first.fit.model_dump(include=set(Recipe.model_fields), exclude_none=True)
    if unused := sorted(set(given).difference(*recipes)):
        raise KvexpError(f"fit.{unused[0]} is not in the recipe of {methods[0]}, which has {', '.join(recipes[0])}")
    root = first.fit.to.expanduser()
    if root.exists() and not root.is_dir():
        raise KvexpError(f"fit.to: {root} is a file, not a folder")
    if first.output_dir.expanduser().resolve().is_relative_to(root.resolve()):
        raise KvexpError(f"fit.to: {root} would hold output_dir too. Give the checkpoint a folder of its own")

    source, jobs = Source(first.model, local_accelerator()), []
    bind_press(Press(scorer=KVzip()), source.architecture)  # refuses a model with nothing to press
    if "restorekv" in methods:
        require_embeddings(source.architecture)
    most = max(2, *(recipe["contexts"] for recipe in recipes))
    chosen = choose_texts(first, source.prompter, most)
    if len(chosen) < most:
        log.info("The dataset has %d contexts, of the %d that the recipe would read.", len(chosen), most)
    for settings, press, part, recipe in zip(grid, presses, parts, recipes, strict=True):
        texts = chosen[: max(2, recipe["contexts"])]
        n_held = min(max(1, round(len(texts) * first.fit.held_out)), len(texts) - 1, MOST_HELD_OUT)
        folder = root / settings.press_name if len(grid) > 1 else root
        own: dict[str, Any] = {"press": press, "part": part, "recipe": recipe, "texts": texts, "n_held": n_held}
        jobs.append(Job(settings=settings, source=source, folder=folder, **own))
        _ = jobs[-1].record() or jobs[-1].marks
    return jobs, root / UNFINISHED


def _fitted_part(settings: Settings, press: Press) -> Checkpointed:
    part = next((part for part in checkpointed_parts(press) if part.fitted_by), None)
    if part is None:
        raise KvexpError(
            f"press={settings.press_name} has nothing that fit can train. "
            "Choose fastkvzip, kvzap_linear, kvzap_mlp, restorekv or restorekv_plus"
        )
    if part.given:
        raise KvexpError("press.checkpoint is what a run reads. A fit starts afresh, and writes to fit.to")
    return part


def _method(part: Checkpointed) -> str:
    return str(part.fitted_by).removesuffix("_plus")
