"""Numbers and findings as the terminal, the report and the exported tables write them."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from kvexp.results.analysis.intervals import LEVEL, Difference, Estimate
from kvexp.results.analysis.metrics import task_metrics
from kvexp.results.analysis.naming import amount_name
from kvexp.results.analysis.runs import Analysis
from kvexp.results.analysis.safety import Verdict
from kvexp.results.analysis.values import Measure

BOUND, UNSCORED, FRONTIER, HIGHER, LOWER = "†", "‡", "◆", "↑", "↓"
LEGENDS = {
    BOUND: "A conservative bound: too few rows, or too little variation.",
    UNSCORED: "On some rows the protected window fills the budget, so that no token's score matters.",
    FRONTIER: "On the frontier: no other run does as well in fewer bytes.",
}
SIGNIFICANT = f"p < {LEVEL} in a paired test, after Holm's correction"


def number(value: float, digits: int = 1, signed: bool = False) -> str:
    return f"{value:{'+' if signed else ''}z.{digits}f}"


def percent(share: float | None) -> str:
    return "" if share is None else f"{share:.1%}"


def p_value(p: float) -> str:
    return "<0.001" if p < 0.001 else f"{p:.3f}"


def interval(found: Estimate, digits: int = 1, signed: bool = False) -> str:
    if found["low"] is None or found["high"] is None:
        return ""
    low, high = number(found["low"], digits, signed), number(found["high"], digits, signed)
    return f"[{low}, {high}]{BOUND if found['note'] else ''}"


def arrow(found: Difference | None) -> str:
    return "" if not found or found["p_holm"] >= LEVEL else HIGHER if found["value"] > 0 else LOWER


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 'es' if noun.endswith('s') else 's'}"


def listed(names: Iterable[str], most: int = 3) -> str:
    names = list(dict.fromkeys(names))
    return ", ".join(names[:most]) + f" and {len(names) - most} more" * (len(names) > most)


def measure_name(measure: Measure, analyses: Sequence[Analysis]) -> str:
    sampled = any(analysis.summary and analysis.summary["samples"] > 1 for analysis in analyses)
    return "pass@1" if sampled and measure.name == "score" else measure.label


def role_name(role: str, analyses: Sequence[Analysis]) -> str:
    if role == "reference":
        return listed(analysis.against[role][0].cell.press for analysis in analyses if role in analysis.against)
    return "no_press" if role == "baseline" else "its twin without demotion"


def metrics(analyses: Sequence[Analysis], most_tasks: int = 100) -> str:
    """Which metric scores which tasks."""
    tasks = defaultdict(list)
    for analysis in {analysis.run.row_set: analysis for analysis in analyses}.values():
        for task, metric in task_metrics(analysis).items():
            tasks[metric].append(task)
    if len(tasks) == 1:
        return f"Metric: {next(iter(tasks))}."
    named = "; ".join(f"{name} ({listed(tasks[name], most_tasks)})" for name in tasks)
    return f"Metrics: {named}." if named else ""


def safe_meaning(verdicts: Sequence[Verdict]) -> str:
    return f"loses under {listed(f'{verdict.margin:g}' for verdict in verdicts)} points to no_press, at 95% confidence"


def safe_amount(verdict: Verdict) -> str:
    if verdict.safe is None:
        return "none yet" if verdict.more_rows else "none"
    return amount_name(verdict.safe.amount) or "safe"


def safe_limit(verdict: Verdict) -> str:
    """Why it goes no further."""
    if (point := verdict.stopped_at) is None:
        return "the harshest that was run" if verdict.safe and verdict.safe.amount else ""
    name = amount_name(point.amount) or "it"
    if verdict.more_rows:
        return f"{name} needs about {counted(verdict.more_rows, 'more row')}"
    if "baseline" not in point.differences:
        return f"{name} is not complete"
    return f"{name} loses {number(-point.differences['baseline']['mean']['value'])} points"


def made_with(analyses: Sequence[Analysis]) -> dict[str, str]:
    """Every version of each library, and every device, that made one of their answers."""
    found: dict[str, dict[str, None]] = defaultdict(dict)
    for analysis in analyses:
        for name, versions in analysis.progress.made_with.items():
            found[name] |= dict.fromkeys(versions.split(", "))
    return {name: ", ".join(versions) for name, versions in found.items()}


def cautions(analyses: Sequence[Analysis]) -> list[str]:
    """What a reader must know before trusting the scores."""
    notes = []
    if unscored := [(a.name, a.summary["unscored_rows"]) for a in analyses if a.summary and a.summary["unscored_rows"]]:
        names, counts = zip(*unscored, strict=True)
        rows = "up to " * (len(set(counts)) > 1) + counted(max(counts), "row")
        notes.append(
            f"The protected window fills the budget on {rows} of {listed(names, 2)}, so no token's score matters "
            "there. Lower the ratio or the window."
        )
    references = [name for a in analyses if a.values and (name := a.cell.config.get("reference"))]
    if references and not any("reference" in a.against or a.cell.press in references for a in analyses):
        notes.append(f"reference={listed(references)} has no complete run to pair with these. Add it to the presses.")
    covered = [f"{share:.0%}" for a in analyses if a.summary and (share := a.summary["covered_share"] or 1) < 1]
    if covered:
        notes.append(f"A ratio covers only the layers that hold {listed(covered)} of the cache; the others stay whole.")
    if truncated := max((a.summary["truncated_rows"] for a in analyses if a.summary), default=0):
        notes.append(f"Up to {counted(truncated, 'row')} of a run had the context truncated.")
    if mixed := [f"{name} {found}" for name, found in made_with(analyses).items() if ", " in found]:
        notes.append(f"These answers were not all made alike: {'; '.join(mixed)}. recompute=true makes them anew.")
    return notes
