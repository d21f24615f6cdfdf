"""`report.html`: one grid on one self-contained page."""

import base64
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment, FileSystemLoader, StrictUndefined

from kvexp.results.analysis.metrics import curves, scalars
from kvexp.results.analysis.naming import dataset_name, differing, settings
from kvexp.results.analysis.runs import Analysis
from kvexp.results.analysis.summary import Summary, total_usage
from kvexp.results.report import wording
from kvexp.results.report.figures import against_ratio, heat_map
from kvexp.results.report.paper_tables import write_tables
from kvexp.results.report.viewer import viewer_data
from kvexp.results.store.records import POSITION_BINS, SHARED_PHASES, TOKEN_CLASSES
from kvexp.results.store.store import Grid, Store

_MAP_COLOURS = "RdBu"
_NOT_IN_TITLES = ("budget", "model.name", "model.revision", "dataset.name", "dataset.tasks", "dataset.length")
_MEASURES = {
    "Score": lambda summary: summary["scores"] and summary["scores"]["mean"],
    "KL from the uncompressed model, in nats a token": lambda summary: summary["fidelity"].get("kl"),
}


def write_report(store: Store, grid: Grid, analyses: Sequence[Analysis], path: Path) -> None:
    """Also writes the exported tables, in `tables/` beside the page."""
    environment = Environment(
        loader=FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"ensure_ascii": False, "separators": (",", ":")}
    complete = [(analysis, analysis.summary) for analysis in analyses if analysis.summary]
    page = environment.get_template("report.html").render(
        grid=grid,
        analyses=analyses,
        runs=[_run(analysis, summary) for analysis, summary in complete],
        groups=_groups(analyses),
        settings=_shared_settings(analyses),
        phases=list(dict.fromkeys(phase for _, s in complete for phase, seconds in s["seconds"].items() if seconds)),
        floors=list(dict.fromkeys(floor for _, summary in complete for floor in summary["floors"])),
        map_scale=_embedded(heat_map(np.linspace(0, 2, 64)[None], _MAP_COLOURS, 2), "png"),
        data={
            "classes": TOKEN_CLASSES,
            "usage": [_usage(analysis.name, summary) for analysis, summary in complete],
            "viewer": viewer_data(store, analyses),
        },
        wording=wording,
        classes=TOKEN_CLASSES,
        shared_phases=SHARED_PHASES,
    )
    write_tables(analyses, path.with_name("tables"))
    draft = path.with_suffix(".part")
    draft.write_text(page, encoding="utf-8", errors="replace")
    draft.replace(path)


def _run(analysis: Analysis, summary: Summary) -> dict[str, Any]:
    kept = np.array(summary["kept_per_head"])  # [layer, KV head]
    positions = curves(summary)["keep_rate/by_position"]
    return {
        "name": analysis.name,
        "summary": summary,
        "metrics": scalars(analysis),
        "kept": kept,
        "map": _embedded(heat_map(kept.T / kept.mean(), _MAP_COLOURS, 2), "png") if np.ptp(kept) else None,
        "positions": [positions.get(step) for step in range(POSITION_BINS)],
    }


def _groups(analyses: Sequence[Analysis]) -> list[dict[str, Any]]:
    """Runs with the same model, prompts and rows: only their scores belong on one axis or in one table."""
    members: dict[tuple[str, str], list[Analysis]] = defaultdict(list)
    for analysis in analyses:
        members[analysis.run.cell.baseline_key, analysis.run.row_set].append(analysis)
    firsts = [group[0].run.cell for group in members.values()]
    telling = [key for key in differing(firsts) if not key.startswith("press.") and key not in _NOT_IN_TITLES]
    groups = []
    for group in members.values():
        values, rows = settings(group[0].run.cell), group[0].run.rows
        pictures = {label: against_ratio(group, measure, label) for label, measure in _MEASURES.items()}
        tasks = list(dict.fromkeys(row.task for row in rows))
        scored = [(a.name, a.summary["scores"]) for a in group if a.summary and a.summary["scores"]]
        groups.append(
            {
                "title": ", ".join(
                    [str(values.get("model.name")), dataset_name(group[0].run.cell)]
                    + [f"{key}={values[key]}" for key in telling if key in values]
                    + [f"{wording.counted(len(rows), 'row')} in {wording.counted(len(tasks), 'task')}"]
                ),
                "pictures": {label: _embedded(svg, "svg+xml") for label, svg in pictures.items() if svg},
                "tasks": tasks,
                "scores": scored,
                "buckets": [(a.name, a.summary["buckets"]) for a in group if a.summary and a.summary["buckets"]],
                "differences": {
                    role: [(a.name, a.differences[role]) for a in group if role in a.differences]
                    for role in ("twin", "baseline")
                },
            }
        )
    return groups


def _shared_settings(analyses: Sequence[Analysis]) -> dict[str, Any]:
    flat = [settings(analysis.run.cell) for analysis in analyses] or [{}]
    return {key: value for key, value in flat[0].items() if all(other.get(key, ...) == value for other in flat)}


def _usage(name: str, summary: Summary) -> dict[str, Any]:
    """Tokens and kept tokens by class, for each task and each layer; the page divides them.

    A task's line ends with the same two numbers for its answers.
    """
    total = total_usage(summary)
    by_task = [
        [
            task,
            [*usage["class_tokens"], usage["answer_tokens"]],
            np.append(np.mean(usage["class_kept"], axis=0), usage["answer_kept"]).round(3).tolist(),
        ]
        for task, usage in summary["usage"].items()
    ]
    layers = total["class_kept"].round(3).tolist()
    tokens = total["class_tokens"].tolist()
    return {"name": name, "removed": summary["achieved_ratio"], "tasks": by_task, "tokens": tokens, "layers": layers}


def _embedded(picture: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(picture).decode()}"
