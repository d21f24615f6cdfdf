"""How certain a mean of task means is, with the context as the unit of sampling.

Everything is in closed form, so that `templates/statistics.js` gives the same numbers for a pair chosen in the page.
"""

from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

MIN_CONTEXTS = 10
MIN_CONTEXTS_GRADED = 5
# Contexts that differ from their task's commonest value. Six is the fewest with which a sign test reaches 5%.
MIN_VARYING = 6
TIE = 1e-9

# A score lies in [0, 100] and is better high. An unbounded value is better low, and has no conservative bound.
Scale = Literal["score", "unbounded"]


@dataclass(frozen=True, kw_only=True)
class Spread:
    """A mean of task means, and how its contexts vary."""

    value: float
    variance: float  # of the mean
    freedom: float
    contexts: float
    fewest: float  # contexts in any one task
    varying: float
    trials: float  # equally weighted contexts that would be as certain
    shares: np.ndarray  # [context], what each adds to the value
    unseen: float = 0  # for a difference, the likely size of one that the rows have not shown
    graded: bool = True  # for a difference, false if every score is 0 or 100

    @staticmethod
    def of(task: np.ndarray, context: np.ndarray, values: np.ndarray) -> "Spread":
        """From each row's task and context, as numbers."""
        task, context = (np.unique(numbers, return_inverse=True)[1] for numbers in (task, context))
        rows, n = np.bincount(task), int(context.max()) + 1
        means = np.bincount(task, values) / rows
        # From here on, one entry for each context of each task.
        pairs, pair, counts = np.unique(task * n + context, return_inverse=True, return_counts=True)
        task, context = np.divmod(pairs, n)
        found, weights, sizes = np.bincount(pair, values) / counts, counts / rows[task] / len(rows), np.bincount(task)
        if sizes.min() > 1:
            residuals = weights * (found - means[task]) * np.sqrt(sizes / (sizes - 1))[task]
            parts = np.bincount(task, residuals**2)
            welch = parts.sum() ** 2 / (parts**2 / (sizes - 1)).sum() if parts.sum() > TIE**2 else n
        else:  # one context cannot show how its task varies, so the tasks count as one
            residuals, welch = weights * (found - means.mean()) * np.sqrt(n / max(n - 1, 1)), n
        kinds, repeats = np.unique(task * (sizes.min() > 1) + 1j * found.round(6), return_counts=True)
        commonest = np.zeros(len(rows))
        np.maximum.at(commonest, kinds.real.astype(int), repeats)
        variance = float((np.bincount(context, residuals) ** 2).sum())
        return Spread(
            value=float(means.mean()),
            variance=variance,
            freedom=min(welch, n - 1),
            contexts=n,
            fewest=int(sizes.min()),
            varying=len(pairs) - commonest.sum() if variance > TIE**2 else 0,  # tasks can cancel each other
            trials=1 / (np.bincount(context, weights) ** 2).sum(),
            shares=np.bincount(context, weights * found),
        )

    @staticmethod
    def between(task: np.ndarray, context: np.ndarray, a: np.ndarray, b: np.ndarray, scale: Scale) -> "Spread":
        spread = Spread.of(task, context, np.where(abs(a - b) > TIE, a - b, 0))
        if scale == "unbounded":
            return spread
        scores = np.concatenate([a[a > 0], b[b > 0]])
        full = float((scores > 100 - TIE).mean()) if len(scores) else 1.0
        return replace(spread, unseen=max(25, 100 * full), graded=full < 1)

    def times(self, factor: float) -> "Spread":
        """As it would be on `factor` times as many rows of the same kind."""
        counts = {name: getattr(self, name) * factor for name in ("contexts", "fewest", "varying", "trials")}
        return replace(self, variance=self.variance / factor, freedom=(self.freedom + 1) * factor - 1, **counts)

    @property
    def obstacle(self) -> str:
        """Why the variance cannot be trusted, for values that may be all or nothing."""
        if self.contexts < MIN_CONTEXTS or self.fewest < 2:
            return "few rows"
        return "" if self.varying >= MIN_VARYING else "little variation" if self.varying else "no variation"

    @property
    def note(self) -> str:
        """The same for a difference. Graded values need less, since their differences show their own size."""
        return "" if self.graded and self.varying and self.contexts >= MIN_CONTEXTS_GRADED else self.obstacle

    @property
    def error(self) -> float:
        """A difference's standard error. Where most contexts tie, it allows for two more that do not."""
        ties = (abs(self.shares) < TIE).mean()
        typical = (self.variance + (self.unseen / self.trials) ** 2) / (self.varying + 1)
        return float(np.sqrt(self.variance + 2 * ties * typical))

    def student(self, tail: float) -> tuple[float, float]:
        reach = float(_special().stdtrit(self.freedom, 1 - tail)) * self.error
        return self.value - reach, self.value + reach

    def wilson(self, tail: float) -> tuple[float, float]:
        """On as many right-or-wrong rows as would vary this much, so that it leans away from 0 and 100."""
        share = self.value / 100
        pull = _special().stdtrit(self.freedom, tail) ** 2 * self.variance / 100**2 / (share * (1 - share))
        centre, reach = share + pull / 2, np.sqrt(pull * share * (1 - share) + pull**2 / 4)
        return float(100 * (centre - reach) / (1 + pull)), float(100 * (centre + reach) / (1 + pull))

    def bound(self, tail: float, signed: bool) -> tuple[float, float]:
        """Treat each context as all right or all wrong, the most that it could vary; bound gains and losses apart."""
        gains, losses = (np.maximum(sign * self.shares, 0).sum() / 100 for sign in (1, -1))
        gain_low, gain_high = _clopper_pearson(gains, self.trials, tail)
        loss_low, loss_high = _clopper_pearson(losses, self.trials, tail) if signed else (0, 0)
        return 100 * (gain_low - loss_high), 100 * (gain_high - loss_low)

    @property
    def p(self) -> float:
        """Of no difference. The sign test is exact where right-or-wrong contexts weigh the same: it is McNemar's."""
        moved = self.shares[abs(self.shares) > TIE]
        if not len(moved):
            return 1.0
        if self.note or (not self.graded and np.ptp(abs(moved)) < TIE):
            return min(1.0, float(2 * _special().bdtr(min((moved > 0).sum(), (moved < 0).sum()), len(moved), 0.5)))
        return float(2 * _special().stdtr(self.freedom, -abs(self.value) / self.error))


def _clopper_pearson(share: float, trials: float, tail: float) -> tuple[float, float]:
    """scipy's `binomtest` takes only whole counts, so ask for the beta quantiles themselves."""
    hits, misses = share * trials, (1 - share) * trials
    low = _special().betaincinv(hits, misses + 1, tail) if hits > TIE else 0
    high = _special().betaincinv(hits + 1, misses, 1 - tail) if misses > TIE else 1
    return float(low), float(high)


def _special() -> Any:
    """Imported late: a command whose numbers are all stored never needs it."""
    from scipy import special

    return special
