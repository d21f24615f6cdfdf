"""The rounding and the floors of every budget. No other module multiplies a length by the ratio.

The formulas are evaluated in float64 exactly as kvpress writes them, so that ordinary budgets equal its own.
A floor changes a result only where that would have been 0.
"""

from collections import Counter
from dataclasses import dataclass, field, replace
from fractions import Fraction

Ratio = float | Fraction


def n_kept(n: int, ratio: Ratio) -> int:
    return Budget(ratio).kept(n)


def recent_window(n_tokens: int, share: float) -> tuple[int, bool]:
    """A window that is a share of the context, and whether its floor of 1 acted."""
    window = int(n_tokens * share)
    return max(1, window), window == 0


@dataclass(frozen=True, eq=False)
class Budget:
    """One cell's ratio on one context, with a count of the floors and fallbacks that have acted."""

    ratio: Ratio  # the fraction removed
    floors: Counter[str] = field(default_factory=Counter)

    @staticmethod
    def of_pairs(per_head: int, n_tokens: int) -> "Budget":
        """As an exact fraction: in floats, `n * (1 - (1 - k / n))` can fall short of `k`."""
        return Budget(max(Fraction(0), 1 - Fraction(per_head, n_tokens)))

    def unless(self, ratio: Ratio | None) -> "Budget":
        """With a press's own ratio, where it has one."""
        return self if ratio is None else replace(self, ratio=ratio)

    def exact(self, n: int) -> Ratio:
        """What is left of `n`, before rounding."""
        return n * (1 - self.ratio)

    def kept(self, n: int) -> int:
        return 0 if self.ratio >= 1 else self.floored(self.exact(n))

    def kept_after_eviction(self, n: int) -> int:
        """The KVzip family truncates the evicted count instead, which needs no floor."""
        return n - int(n * self.ratio)

    def nearest_removed(self, n: int) -> int:
        """For things too few to truncate: heads, or a table's percents."""
        return round(n * self.ratio)

    def part(self, amount: Ratio, share: float, floor: str) -> int:
        """A share of a budget that is set aside: at least 1, unless there is no budget or the share is 0."""
        return 0 if share == 0 or amount == 0 else self.floored(amount * share, floor)

    def floored(self, amount: Ratio, floor: str = "budget") -> int:
        """Truncated, and at least 1."""
        if amount < 1:
            self.floors[floor] += 1
        return max(1, int(amount))

    def reserving(self, extra: int, n: int) -> "Budget":
        """The budget left for `n` context tokens when each head also holds `extra` pairs."""
        return replace(self, ratio=min(1, self.ratio + Fraction(extra, n))) if extra else self
