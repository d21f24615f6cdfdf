"""What the store hands to those who read it: runs, grids and how far they have come."""

import base64
import hashlib
import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from kvexp.results.store.records import CellRecord, RowRecord


@dataclass(frozen=True, kw_only=True)
class Run:
    """A cell and the rows that it is asked."""

    id: str
    cell: CellRecord
    row_set: str
    rows: Sequence[RowRecord] = field(repr=False)

    @property
    def in_dataset_order(self) -> list[RowRecord]:
        return sorted(self.rows, key=lambda row: (row.index, row.turn, row.sample))


@dataclass(frozen=True, kw_only=True)
class Grid:
    id: str
    command: str
    versions: dict[str, str]  # what made its answers, and the libraries that loaded and logged them
    runs: list[Run]


@dataclass(frozen=True, kw_only=True)
class Progress:
    """How far a run has come."""

    finished: int
    total: int
    failures: list[str]  # distinct messages, of rows without a result
    state: str  # changes whenever one of the run's results does
    made_with: dict[str, str]  # of its finished rows, `combined`
    has_retired: bool = False  # a recompute has hidden its cell's answers, and has given no new one

    @property
    def complete(self) -> bool:
        return self.finished == self.total

    @property
    def devices(self) -> list[str]:
        """The kinds that computed its rows, which need not be the last command's."""
        return sorted(set(re.findall(r"\b(?:cpu|cuda|mps)\b", self.made_with.get("device", ""))))

    @property
    def status(self) -> str:
        return "complete" if self.complete else "failed" if self.failures else "incomplete"

    @property
    def message(self) -> str:
        if self.complete:
            return ""
        reasons = self.failures[:3] + [f"and {len(self.failures) - 3} more"] * (len(self.failures) > 3)
        if self.has_retired:
            reasons.append("a recompute gave no answer; the command without recompute=true brings the old ones back")
        return f"{self.total - self.finished} of {self.total} rows have no result: " + (
            "; ".join(reasons) or "repeat the command to resume"
        )


def combined(origins: Iterable[dict[str, str]]) -> dict[str, str]:
    """Where they differ, every value: `{"torch": "2.12.0, 2.13.0"}`."""
    values: dict[str, set[str]] = {}
    for made_with in origins:
        for name, value in made_with.items():
            values.setdefault(name, set()).add(value)
    return {name: ", ".join(sorted(found)) for name, found in values.items()}


def digest(value: Any, length: int = 16) -> str:
    """Base 32, so that a spreadsheet does not take an id for a number."""
    return base64.b32encode(hashlib.sha256(json.dumps(value).encode()).digest()).decode().lower()[:length]


def row_set_of(rows: Sequence[RowRecord]) -> tuple[str, str]:
    """The key of a list of rows, and its text."""
    text = json.dumps([vars(row) for row in rows])
    return digest(text), text


def run_id(cell_key: str, row_set: str) -> str:
    return digest([cell_key, row_set], 8)
