"""The contexts that a press is fitted on."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from random import Random

from kvexp.config import Settings
from kvexp.data.load import load_rows
from kvexp.data.rows import LazyRows, Row
from kvexp.data.settings import PracticeSettings, SyntheticSettings, TableSettings
from kvexp.errors import KvexpError
from kvexp.fitting.record import mark
from kvexp.models.prompts import Prompter

_OWN_SEEDS = 2**63  # no grid's seed is as large, so no grid generates a fit's rows


@dataclass(frozen=True)
class Text:
    """One context, with the dataset's questions on it."""

    rows: Sequence[Row]  # the whole dataset, which is on disk
    places: list[int]
    key: str

    @property
    def asked(self) -> Sequence[Row]:
        return LazyRows(self.places, lambda place: replace(self.rows[place], metric="none"))


def choose_texts(settings: Settings, prompter: Prompter, count: int) -> list[Text]:
    """At most `count` distinct contexts, in a seeded order."""
    dataset, is_practice = settings.dataset, isinstance(settings.dataset, PracticeSettings)
    if isinstance(dataset, TableSettings):
        dataset = dataset.model_copy(update={"metric": "none"})  # so that the rows need no answers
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
            f"gives {len(places)}. Questions and later turns are not context"
        )
    chosen = list(places.values())
    if not is_practice:
        Random(seed).shuffle(chosen)
    return [Text(rows, own, mark(repr([rows[place].prompt_key for place in own]))) for own in chosen[:count]]
