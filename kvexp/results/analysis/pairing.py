"""Which run of one press stands against a run of another."""

import math
from collections.abc import Sequence
from typing import Literal, Protocol

from kvexp.results.analysis.naming import QUANT, SEEDS, decisive
from kvexp.results.store.records import CellRecord

EQUAL_BYTES = 1.1  # two caches are about equal if neither is more than this many times the other
By = Literal["ratio", "bytes"]


class Sized(Protocol):
    @property
    def cell(self) -> CellRecord: ...

    @property
    def amount(self) -> tuple[str, float] | None: ...

    @property
    def cache_bytes(self) -> float | None: ...


def is_baseline(cell: CellRecord) -> bool:
    return cell.key == cell.baseline_key


def seedless(cell: CellRecord) -> str:
    """Equal for cells that differ in nothing but their seeds."""
    return repr((cell.code, sorted((key, repr(value)) for key, value in decisive(cell).items() if key not in SEEDS)))


def partner[S: Sized](one: Sized, candidates: Sequence[S], by: By = "ratio") -> S | None:
    """The candidate at the same ratio or budget, or else at about the same bytes; of several, the most alike."""
    gaps = [_gap(one.cache_bytes, other.cache_bytes) for other in candidates]
    widest = min(min(gaps, default=0) + 1e-3, EQUAL_BYTES)
    near = [other for other, gap in zip(candidates, gaps, strict=True) if gap <= widest]
    comparable = one.amount and one.amount[0] in ("ratio", "budget", "target_size")  # unlike two presses' thresholds
    same = [other for other in candidates if comparable and other.amount == one.amount]
    whole = [other for other in candidates if is_baseline(other.cell)]
    mine = decisive(one.cell)

    def unlikeness(other: S) -> tuple[bool, int]:
        theirs = decisive(other.cell)
        return mine.get(QUANT) != theirs.get(QUANT), sum(theirs.get(key, value) != value for key, value in mine.items())

    return min(near if by == "bytes" else same or whole or near, key=unlikeness, default=None)


def _gap(a: float | None, b: float | None) -> float:
    return max(a, b) / min(a, b) if a and b else math.inf
