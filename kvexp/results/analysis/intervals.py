"""95% intervals for a mean of task means: a bootstrap over contexts, or a conservative bound where that would fail."""

from collections.abc import Sequence
from typing import Literal, TypedDict

import numpy as np

from kvexp.results.store.records import RowRecord

TAIL = 0.025
RESAMPLES = 4000
MIN_CONTEXTS = 10
# Contexts that differ from their task's commonest value. Six is the fewest with which a sign test reaches 5%.
MIN_VARYING = 6

# A score lies in [0, 100] and a difference in [-100, 100]. An unbounded value has no conservative bound.
Scale = Literal["score", "difference", "unbounded"]


class Estimate(TypedDict):
    value: float
    low: float | None
    high: float | None
    rows: int
    note: str  # why this is not a bootstrap interval; empty when it is one


class Estimates(TypedDict):
    mean: Estimate
    tasks: dict[str, Estimate]


def estimate(
    rows: Sequence[RowRecord], values: Sequence[float | None], scale: Scale = "score", seed: int = 0
) -> Estimates | None:
    """Each task's mean and the mean of those, over the rows that have a value; None if none has."""
    known = [(row, value) for row, value in zip(rows, values, strict=True) if value is not None]
    if not known:
        return None
    tasks = {task: i for i, task in enumerate(dict.fromkeys(row.task for row, _ in known))}
    contexts = {key: i for i, key in enumerate(dict.fromkeys(row.context_key for row, _ in known))}
    place = ([contexts[row.context_key] for row, _ in known], [tasks[row.task] for row, _ in known])
    counts, sums = np.zeros((2, len(contexts), len(tasks)))  # [context, task]
    np.add.at(counts, place, 1)
    np.add.at(sums, place, [value for _, value in known])
    resampled = _resample(counts, sums, seed)

    def over(columns: slice) -> Estimate:
        return _interval(counts[:, columns], sums[:, columns], resampled[:, columns], scale)

    return {"mean": over(slice(None)), "tasks": {task: over(slice(i, i + 1)) for task, i in tasks.items()}}


def paired(
    rows: Sequence[RowRecord], first: Sequence[float | None], second: Sequence[float | None], seed: int = 0
) -> Estimates | None:
    """`first - second`, row by row."""
    differences = [None if a is None or b is None else a - b for a, b in zip(first, second, strict=True)]
    return estimate(rows, differences, "difference", seed)


def _resample(counts: np.ndarray, sums: np.ndarray, seed: int) -> np.ndarray:
    """Task means, [resample, task]. Each task is a stratum, except that tasks which share a context are one."""
    from scipy.sparse.csgraph import connected_components

    n_strata, stratum_of = connected_components(counts.T @ counts)
    means = np.tile(sums.sum(0) / counts.sum(0), (RESAMPLES, 1))
    rng = np.random.default_rng(seed)
    for stratum in range(n_strata):
        tasks = np.flatnonzero(stratum_of == stratum)
        members = np.ix_(np.flatnonzero(counts[:, tasks].any(1)), tasks)
        # Contexts with equal totals are interchangeable, and scores take few values, so there are few kinds.
        kinds, sizes = np.unique(np.hstack([sums[members], counts[members]]), axis=0, return_counts=True)
        # Drawing n - 1 of n contexts makes the variance unbiased, which matters with few rows a task.
        draws = rng.multinomial(max(sizes.sum() - 1, 1), sizes / sizes.sum(), size=RESAMPLES)
        drawn_sums, drawn_counts = np.hsplit(draws @ kinds, 2)
        means[:, tasks] = np.divide(drawn_sums, drawn_counts, out=means[:, tasks], where=drawn_counts > 0)
    return means


def _interval(counts: np.ndarray, sums: np.ndarray, resampled: np.ndarray, scale: Scale) -> Estimate:
    from scipy.special import ndtr, stdtrit

    contexts = (counts > 0).sum(0)  # [task]
    value = float((sums.sum(0) / counts.sum(0)).mean())
    low = high = None
    note = _obstacle(counts, sums)
    if not note:
        # Percentiles widened from the normal's to Student's, with Welch's degrees of freedom.
        variances = resampled.var(0)
        freedom = min(variances.sum() ** 2 / (variances**2 / (contexts - 1)).sum(), counts.any(1).sum() - 1)
        tail = ndtr(stdtrit(freedom, TAIL))
        low, high = map(float, np.quantile(resampled.mean(1), [tail, 1 - tail]))
        if high - low < 1e-9:  # tasks that share contexts can cancel each other
            low, high, note = None, None, "no variation"
    if note and scale != "unbounded":
        low, high = _bound(counts, sums, scale)
    return {"value": value, "low": low, "high": high, "rows": int(counts.sum()), "note": note}


def _obstacle(counts: np.ndarray, sums: np.ndarray) -> str:
    if counts.any(1).sum() < MIN_CONTEXTS or (counts > 0).sum(0).min() < 2:
        return "few rows"
    varying = 0
    for count, total in zip(counts.T, sums.T, strict=True):
        _, repeats = np.unique((total[count > 0] / count[count > 0]).round(9), return_counts=True)
        varying += repeats.sum() - repeats.max()
    return "" if varying >= MIN_VARYING else "little variation" if varying else "no variation"


def _bound(counts: np.ndarray, sums: np.ndarray, scale: Scale) -> tuple[float, float]:
    """Treat each context as all right or all wrong, the most that it could vary; bound gains and losses apart."""
    weights = (counts / counts.sum(0)).mean(1)  # [context], its share of the mean of task means
    trials = 1 / (weights**2).sum()
    shares = (sums / counts.sum(0)).mean(1) / 100
    gain_low, gain_high = _clopper_pearson(shares.clip(min=0).sum(), trials)
    loss_low, loss_high = _clopper_pearson(-shares.clip(max=0).sum(), trials) if scale == "difference" else (0, 0)
    return 100 * (gain_low - loss_high), 100 * (gain_high - loss_low)


def _clopper_pearson(share: float, trials: float) -> tuple[float, float]:
    """scipy's `binomtest` takes only whole counts, so ask for the beta quantiles themselves."""
    from scipy.special import betaincinv

    hits, misses = share * trials, (1 - share) * trials
    low = betaincinv(hits, misses + 1, TAIL) if hits > 1e-9 else 0
    high = betaincinv(hits + 1, misses, 1 - TAIL) if misses > 1e-9 else 1
    return float(low), float(high)
