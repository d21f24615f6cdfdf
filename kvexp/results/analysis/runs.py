"""Stored runs with their names, summaries and paired differences: what every table, picture and log is made from."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial

from kvexp.results.analysis.intervals import Estimates, paired
from kvexp.results.analysis.naming import run_names
from kvexp.results.analysis.summary import SUMMARY_VERSION, Summary, summarise
from kvexp.results.store.store import Progress, Run, Store, digest, run_id


@dataclass(frozen=True, kw_only=True)
class Analysis:
    run: Run
    name: str
    series: str  # the name without the ratio
    progress: Progress
    summary: Summary | None  # None until the run is complete
    differences: dict[str, Estimates]  # under "baseline" and "twin", where that run is complete on the same rows
    state: str  # changes whenever one of the numbers above does


def analyse(store: Store, runs: Sequence[Run]) -> list[Analysis]:
    """Reads results only for runs that have changed since they were last analysed."""

    @cache
    def look_up(run: str) -> tuple[Run, Progress] | None:
        found = store.find_run(run)
        return (found, store.progress(found)) if found else None

    @cache
    def scores(run: str) -> list[float | None]:
        return store.scores(store.run(run))

    def difference(run: Run, other: Run) -> Estimates | None:
        return paired(run.rows, scores(run.id), scores(other.id))

    analyses = []
    for run, (name, series) in zip(runs, run_names([run.cell for run in runs]), strict=True):
        progress = store.progress(run)
        states = [str(SUMMARY_VERSION), progress.state]
        summary, differences = None, {}
        if progress.complete and run.rows:
            summary = store.derived(f"summary/{run.id}", digest(states), partial(summarise, store, run))
            for role, key in (("baseline", run.cell.baseline_key), ("twin", run.cell.twin_key)):
                found = look_up(run_id(key, run.row_set)) if key and key != run.cell.key else None
                if found and found[1].complete:
                    states.append(found[1].state)
                    compute = partial(difference, run, found[0])
                    if estimates := store.derived(f"{role}/{run.id}", digest(states), compute):
                        differences[role] = estimates
        analyses.append(
            Analysis(
                run=run,
                name=name,
                series=series,
                progress=progress,
                summary=summary,
                differences=differences,
                state=digest([states, progress.message]),
            )
        )
    return analyses
