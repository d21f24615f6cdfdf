"""Any two stored runs, paired on the rows that both have finished."""

from collections import Counter
from dataclasses import dataclass

from kvexp.errors import KvexpError
from kvexp.results.analysis.intervals import Estimate, Estimates, estimate, paired
from kvexp.results.analysis.naming import run_names
from kvexp.results.store.store import Run, Store


@dataclass(frozen=True, kw_only=True)
class Comparison:
    runs: tuple[Run, Run]
    names: tuple[str, str]
    first: Estimates  # on the common rows, like the next two
    second: Estimates
    difference: Estimates  # first minus second

    def lines(self) -> list[tuple[str, Estimate, Estimate, Estimate]]:
        """Task, first, second and difference; the mean of task means comes last."""
        first, second, difference = self.first, self.second, self.difference
        tasks = [(task, first["tasks"][task], second["tasks"][task], d) for task, d in difference["tasks"].items()]
        return [*tasks, ("mean of tasks", first["mean"], second["mean"], difference["mean"])]


def compare(store: Store, first_id: str, second_id: str) -> Comparison:
    first, second = store.run(first_id), store.run(second_id)
    theirs = dict(zip((row.key for row in second.rows), store.scores(second), strict=True))
    unmatched = Counter(row.key for row in second.rows)  # a repeated row pairs as often as both runs have it
    common = []
    for row, score in zip(first.rows, store.scores(first), strict=True):
        if unmatched[row.key] > 0 and score is not None and theirs[row.key] is not None:
            unmatched[row.key] -= 1
            common.append((row, score, theirs[row.key]))
    if not common:
        raise KvexpError(f"Runs {first.id} and {second.id} have no scored row in common.")
    rows, a, b = zip(*common, strict=True)
    first_scores, second_scores, difference = estimate(rows, a), estimate(rows, b), paired(rows, a, b)
    assert first_scores and second_scores and difference
    (first_name, _), (second_name, _) = run_names([first.cell, second.cell])
    return Comparison(
        runs=(first, second),
        names=(first_name, second_name),
        first=first_scores,
        second=second_scores,
        difference=difference,
    )
