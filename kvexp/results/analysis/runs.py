"""Stored runs with their names, summaries and paired differences: what every table, picture and log is made from."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property, partial

from kvexp.results.analysis.intervals import Differences, correct
from kvexp.results.analysis.naming import amount, decisive, run_names
from kvexp.results.analysis.pairing import is_baseline, partner, seedless
from kvexp.results.analysis.summary import SUMMARY_VERSION, Summary, summarise
from kvexp.results.analysis.values import MEASURES, Problems, Values
from kvexp.results.store.records import CellRecord
from kvexp.results.store.store import Progress, Run, Store, digest, run_id

ROLES = ("reference", "twin", "baseline")  # the closest comparison first


@dataclass(frozen=True, kw_only=True, eq=False)
class Analysis:
    run: Run
    name: str
    progress: Progress
    problems: Problems
    summary: Summary | None  # None until the run is complete
    against: dict[str, list["Analysis"]] = field(default_factory=dict)  # by role, a run for each seed
    differences: dict[str, Differences] = field(default_factory=dict)  # by role; corrected across these analyses

    @property
    def cell(self) -> CellRecord:
        return self.run.cell

    @property
    def cache_bytes(self) -> float | None:
        return self.summary["cache_bytes"] if self.summary else None

    @cached_property
    def amount(self) -> tuple[str, float] | None:
        return amount(self.cell)

    @cached_property
    def seedless(self) -> str:
        return seedless(self.cell)

    @cached_property
    def values(self) -> Values | None:
        if not (self.summary and (measure := self.summary["measure"])):
            return None
        return Values.of(MEASURES[measure], self.problems, self.summary["values"])

    @property
    def state(self) -> str:
        """Changes whenever one of the run's numbers does."""
        others = {role: [other.progress.state for other in runs] for role, runs in self.against.items()}
        return digest(
            [SUMMARY_VERSION, self.progress.state, self.progress.message, others, self.cell.config.get("margin")]
        )


def analyse(store: Store, runs: Sequence[Run]) -> list[Analysis]:
    """Reads results only for runs that have changed since they were last analysed."""
    problems: dict[str, Problems] = {}

    def load(run: Run, name: str) -> Analysis:
        progress, summary = store.progress(run), None
        if progress.complete and run.rows:
            source = digest([SUMMARY_VERSION, progress.state])
            summary = store.derived(f"summary/{run.id}", source, partial(summarise, store, run))
        if run.row_set not in problems:
            problems[run.row_set] = Problems(run.rows)
        return Analysis(run=run, name=name, progress=progress, problems=problems[run.row_set], summary=summary)

    def look_up(key: str | None, row_set: str) -> list[Analysis]:
        """A baseline or a twin may come from an earlier grid."""
        if key and (wanted := run_id(key, row_set)) not in known:
            found = store.find_run(wanted)
            known[wanted] = [load(found, run_names([found.cell])[0][0])] if found else []
        return known[wanted] if key else []

    @cache
    def stored(press: str, baseline_key: str, row_set: str) -> list[Analysis]:
        """So may a reference, if this grid lacks it."""
        found = [run for run in every_run() if (run.cell.press, run.cell.baseline_key) == (press, baseline_key)]
        return [load(run, press) for run in latest([run for run in found if run.row_set == row_set])]

    every_run = cache(store.runs)
    names = run_names([run.cell for run in runs])
    analyses = [load(run, name) for run, (name, _) in zip(runs, names, strict=True)]
    known = {analysis.run.id: [analysis] for analysis in analyses}
    by_press = defaultdict(list)
    for analysis in analyses:
        by_press[analysis.cell.press, analysis.cell.baseline_key, analysis.run.row_set].append(analysis)
    for analysis in analyses:
        cell, row_set, values = analysis.cell, analysis.run.row_set, analysis.values
        if values is None or is_baseline(cell):
            continue
        reference = cell.config.get("reference") or cell.press
        place = (reference, cell.baseline_key, row_set)
        rivals = [] if reference == cell.press else by_press[place] or stored(*place)
        rival = partner(analysis, rivals)
        others = {
            "reference": [other for other in rivals if rival and other.seedless == rival.seedless],
            "twin": look_up(cell.twin_key, row_set),
            "baseline": look_up(cell.baseline_key, row_set) if values.measure.name != "kl" else [],  # KL is from it
        }
        for role, seeds in others.items():
            if (theirs := pooled_values(seeds)) and (difference := values.minus(theirs)):
                analysis.against[role], analysis.differences[role] = seeds, difference
    for role in ROLES:
        correct(analysis.differences[role] for analysis in analyses if role in analysis.differences)
    return analyses


def latest(runs: Sequence[Run]) -> list[Run]:
    """Of one press's runs, oldest first, those in the last version of the user's code and of kvexp's."""
    versions = {part: version for run in runs for part, version in run.cell.parts.items()}
    current = [run for run in runs if run.cell.parts.items() <= versions.items()]
    return list({(repr(decisive(run.cell)), run.row_set): run for run in current}.values())


def pooled_values(seeds: Sequence[Analysis]) -> Values | None:
    """None unless every seed is complete: those that finished need not be typical."""
    values = [seed.values for seed in dict.fromkeys(seeds) if seed.values]
    return Values.pooled(values) if values and all(seed.values for seed in seeds) else None
