"""The contexts that a press is fitted on, and the record of them that keeps them from being scored."""

import hashlib
import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from random import Random

from kvexp.config import Settings
from kvexp.data.load import load_rows
from kvexp.data.passages import TASK as PASSAGE
from kvexp.data.rows import Row
from kvexp.data.settings import PracticeSettings, SyntheticSettings
from kvexp.errors import KvexpError
from kvexp.models.prompts import Prompter
from kvexp.presses.checkpoint import FIT_RECORD

_OWN_SEEDS = 2**63  # no grid's seed is as large, so no grid generates a fit's rows
_SENTENCE = re.compile(r"[^.!?。！？।]{40,}")
_SHARED_SENTENCES = 0.2  # a passage that has more of them was cut from the training text


@dataclass(frozen=True)
class Text:
    """One context, with the dataset's questions on it."""

    rows: Sequence[Row]  # the whole dataset, which is on disk
    places: list[int]
    key: str

    @property
    def asked(self) -> list[Row]:
        return [replace(self.rows[place], metric="none") for place in self.places]


def choose_texts(settings: Settings, prompter: Prompter, count: int) -> list[Text]:
    """At most `count` distinct contexts, in a seeded order."""
    dataset, is_practice = settings.dataset, isinstance(settings.dataset, PracticeSettings)
    seed = settings.seed + _OWN_SEEDS * isinstance(dataset, PracticeSettings | SyntheticSettings)
    rows = load_rows(dataset, seed=seed, count_tokens=lambda text: len(prompter.encode(text)))
    places: dict[str, list[int]] = {}
    for place, row in enumerate(rows):
        if is_practice and len(places) == count and row.context_key not in places:
            break  # its order is random already
        if row.context.strip() and not row.history:
            places.setdefault(row.context_key, []).append(place)
    if len(places) < 2:
        raise KvexpError(
            f"a fit needs two different contexts at least, one of them to hold out, and dataset={dataset.name} "
            f"gives {len(places)}"
        )
    chosen = list(places.values())
    if not is_practice:
        Random(seed).shuffle(chosen)
    return [Text(rows, own, _hash(repr([rows[place].prompt_key for place in own]))) for own in chosen[:count]]


def marks(texts: Iterable[Text]) -> list[str]:
    """Hashes of each context and of its sentences."""
    contexts = (_spaced(text.rows[text.places[0]].context) for text in texts)
    return sorted({_hash(part) for context in contexts for part in (context, *_SENTENCE.findall(context))})


def refuse_trained_rows(folder: Path, rows: Iterable[Row]) -> None:
    """Generated tasks repeat their filler, so only a passage of `dataset=text` is judged by its sentences too."""
    if not (folder / FIT_RECORD).is_file():
        return
    try:
        seen = set(json.loads((folder / FIT_RECORD).read_bytes())["marks"])
    except (ValueError, KeyError, TypeError):
        raise KvexpError(f"{folder / FIT_RECORD} is damaged, so the rows that it was fitted on are unknown") from None
    for row in rows:
        context = _spaced(row.context)
        sentences = set(map(_hash, _SENTENCE.findall(context))) if row.task == PASSAGE else set()
        if _hash(context) in seen or len(sentences & seen) > _SHARED_SENTENCES * len(sentences):
            raise KvexpError(
                f"the checkpoint {folder} was fitted on the context of row {row.index} (task {row.task}), which "
                "would flatter its score. Fit it and score it on different texts"
            )


def _spaced(text: str) -> str:
    return " ".join(text.split())


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:12]
