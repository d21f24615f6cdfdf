"""Every integer budget. No other module multiplies a length by a ratio.

The formulas are evaluated in float64 exactly as kvpress writes them, so that ordinary budgets equal its own.
A floor changes a result only where that would have been 0.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction

import numpy as np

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

    def kept(self, n: int) -> int:
        return 0 if self.ratio >= 1 else self._floored(int(n * (1 - self.ratio)), "budget")

    def kept_after_eviction(self, n: int) -> int:
        """The KVzip family truncates the evicted count instead, which needs no floor."""
        return n - int(n * self.ratio)

    def safeguard(self, kept: int, alpha: float) -> int:
        """What AdaKV reserves for each head."""
        return 0 if alpha == 0 or kept == 0 else self._floored(int(kept * alpha), "safeguard")

    def first_stage(self, n: int, share: float) -> int:
        """What CriticalKV chooses by the base score."""
        if share == 0 or self.ratio >= 1:
            return 0
        return self._floored(int((1 - self.ratio) * n * share), "first_stage")

    def first_stage_of(self, kept: int, share: float) -> int:
        """The same, out of a count that AdaKV gave a head."""
        return 0 if share == 0 or kept == 0 else self._floored(int(kept * share), "first_stage")

    def pyramid(self, n: int, n_layers: int, window: int, beta: float) -> list[int]:
        """PyramidKV's count for each layer, falling linearly with depth."""
        middle = (window + n * (1 - self.ratio)) - window
        low = middle / beta
        high = 2 * middle - low
        if high >= n - window:
            high = n - window
            low = 2 * middle - high
        if n >= high >= low >= window:
            step = (high - low) / max(1, n_layers - 1)
            return [round(high - layer * step) for layer in range(n_layers)]
        self.floors["pyramid_flat"] += 1
        return [self._floored(round(n * (1 - self.ratio)), "budget")] * n_layers

    def stages(self, n: int, n_stages: int, ratios: Sequence[float] | None) -> list[int]:
        """The count after each of several cuts. Without `ratios` they are equal, and end at the standard budget."""
        if ratios is None:
            early = [1 - (1 - self.ratio) ** (stage / n_stages) for stage in range(1, n_stages)]
            return [*(n_kept(n, ratio) for ratio in early), self.kept(n)]
        counts = [n]
        for ratio in ratios:
            counts.append(self._floored(int(counts[-1] * (1 - ratio)), "budget"))
        return counts[1:]

    def streaming_heads(self, n_heads: int) -> int:
        """How many of a model's heads DuoAttention cuts."""
        return round(n_heads * self.ratio)

    def from_table(self, removed: np.ndarray, n: int) -> list[int]:
        """LUKV's count for each head of a layer, from `removed[percent - 1, head]`, in float32."""
        ideal = np.clip(1 - removed[np.clip(round(100 * self.ratio) - 1, 0, 98)], 0, 1) * np.float32(n)
        counts = ideal.astype(int)
        total = np.clip(round(ideal.sum()), len(ideal), len(ideal) * n)
        counts[np.argsort(counts - ideal, kind="stable")[: max(0, total - counts.sum())]] += 1
        return [self._floored(min(count, n), "budget") for count in counts.tolist()]

    def reserving(self, extra: int, n: int) -> "Budget":
        """The budget left for `n` context tokens when each head also holds `extra` pairs."""
        return replace(self, ratio=min(1, self.ratio + Fraction(extra, n))) if extra else self

    def _floored(self, count: int, name: str) -> int:
        if count < 1:
            self.floors[name] += 1
        return max(1, count)
