"""One number for each row of a run: a mean over its samples, and then over the seeds that are pooled."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from kvexp.results.analysis.intervals import Differences, Estimates, estimate, numbered, paired
from kvexp.results.analysis.spread import Scale
from kvexp.results.store.records import RowRecord


@dataclass(frozen=True)
class Measure:
    """What runs are compared by."""

    name: str  # the field of `Result`
    label: str
    scale: Scale
    digits: int

    @property
    def sign(self) -> int:
        """Of a change for the better."""
        return 1 if self.scale == "score" else -1


# A run is compared by the first of these that it has.
MEASURES = {
    "score": Measure("score", "score", "score", 1),
    "nll": Measure("nll", "NLL", "unbounded", 3),
    "kl": Measure("kl", "KL", "unbounded", 3),
}
SCORE = MEASURES["score"]


class Problems:
    """A run's rows, each once however many samples it has."""

    def __init__(self, records: Sequence[RowRecord]) -> None:
        self.place = numbered((row.key, row.index) for row in records)  # [record]
        self.rows = [records[i] for i in np.unique(self.place, return_index=True)[1].tolist()]

    @cached_property
    def keys(self) -> list[tuple[str, int]]:
        """Equal across runs. A repeated row is numbered, so that it pairs as often as both runs have it."""
        seen: Counter[str] = Counter()
        keys = []
        for row in self.rows:
            keys.append((row.key, seen[row.key]))
            seen[row.key] += 1
        return keys

    def means(self, by_record: ArrayLike) -> np.ndarray:
        return _means(self.place, np.array(by_record, dtype=float))


@dataclass(frozen=True)
class Values:
    measure: Measure
    keys: Sequence[tuple[str, int]]
    rows: Sequence[RowRecord]
    numbers: np.ndarray  # NaN where a row has none

    @staticmethod
    def of(measure: Measure, problems: Problems, numbers: ArrayLike) -> "Values":
        return Values(measure, problems.keys, problems.rows, np.array(numbers, dtype=float))

    @staticmethod
    def pooled(seeds: Sequence["Values"]) -> "Values":
        """Every row that any seed has, at its mean over those that have it."""
        if len(seeds) == 1:
            return seeds[0]
        rows = {key: row for seed in seeds for key, row in zip(seed.keys, seed.rows, strict=True)}
        place = numbered(key for seed in seeds for key in seed.keys)
        numbers = _means(place, np.concatenate([seed.numbers for seed in seeds]))
        return Values(seeds[0].measure, list(rows), list(rows.values()), numbers)

    def estimate(self) -> Estimates | None:
        return estimate(self.rows, self.numbers, self.measure.scale)

    def on_rows_of(self, other: "Values") -> np.ndarray:
        if self.keys is other.keys:
            return self.numbers
        numbers = dict(zip(self.keys, self.numbers.tolist(), strict=True))
        return np.array([numbers.get(key, np.nan) for key in other.keys])

    def minus(self, other: "Values") -> Differences | None:
        """On the rows that both have; None if there is none."""
        if self.measure != other.measure:
            return None
        return paired(self.rows, self.numbers, other.on_rows_of(self), self.measure.scale)


def _means(place: np.ndarray, values: np.ndarray) -> np.ndarray:
    known = np.isfinite(values)
    with np.errstate(invalid="ignore"):
        return np.bincount(place, np.where(known, values, 0)) / np.bincount(place, known)
