"""`report.html`: one grid on one self-contained page."""

import base64
import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment, FileSystemLoader, StrictUndefined

from kvexp.results.analysis.metrics import curves
from kvexp.results.analysis.naming import facets, settings
from kvexp.results.analysis.points import Group, group
from kvexp.results.analysis.runs import ROLES, Analysis
from kvexp.results.analysis.summary import Summary, total_usage
from kvexp.results.report import detail_tables as details
from kvexp.results.report import wording
from kvexp.results.report.answers import ROWS_A_CHUNK, packed_rows
from kvexp.results.report.curves import Picture, write_figures
from kvexp.results.report.paper_tables import write_tables
from kvexp.results.report.viewer import viewer_data
from kvexp.results.store.records import POSITION_BINS, TOKEN_CLASSES
from kvexp.results.store.store import Grid, Store


def write_report(store: Store, grid: Grid, analyses: Sequence[Analysis], path: Path) -> None:
    """Also writes `tables/` and `figures/` beside the page."""
    environment = Environment(
        loader=FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"ensure_ascii": False, "separators": (",", ":")}
    environment.filters["base64"] = lambda content: base64.b64encode(content).decode()
    groups, complete = group(analyses), [analysis for analysis in analyses if analysis.summary]
    tables = write_tables(analyses, groups, path.with_name("tables")) | {
        "buckets": details.buckets_table(analyses),
        "classes": details.classes_table(analyses, shares=True),
        "floors": details.floors_table(analyses),
        "cost": details.cost_table(analyses),
    }
    opening = _opening_pair(complete)
    contexts, views = viewer_data(store, complete, opening)
    page = environment.get_template("report.html").stream(
        grid=grid,
        analyses=analyses,
        complete=complete,
        groups=groups,
        tables=tables,
        roles={role: wording.role_name(role, analyses) for role in ROLES if tables[f"vs_{role}"]},
        pictures=_figures(store, groups, path.with_name("figures")),
        settings=_shared_settings(analyses),
        made_with=wording.made_with(analyses) or grid.versions,
        data={
            "classes": TOKEN_CLASSES,
            "filterable": {a.run.id: {"name": a.name, "facets": facets(a.cell)} for a in analyses},
            "runs": [_run(analysis, analysis.summary) for analysis in analyses if analysis.summary],
            "opening": opening,
            "contexts": contexts,
            "rowsAChunk": ROWS_A_CHUNK,
        },
        packs=[packed_rows(store, complete), views.items()],
        wording=wording,
    )
    draft = path.with_suffix(".part")
    page.dump(str(draft), encoding="utf-8", errors="replace")
    draft.replace(path)


def _figures(store: Store, groups: Sequence[Group], folder: Path) -> dict[Group, list[Picture]]:
    """A press keeps its colour in every report of a store."""
    known = store.output_dir / "reports" / ".colours.json"
    colours = json.loads(known.read_bytes()) if known.exists() else {}
    pictures = write_figures(groups, folder, colours)
    if folder.is_relative_to(known.parent):  # a report written elsewhere leaves the store's folder alone
        known.with_suffix(".part").write_text(json.dumps(colours))
        known.with_suffix(".part").replace(known)
    return pictures


def _opening_pair(runs: Sequence[Analysis]) -> list[int]:
    """Places of the run that removes most and of its closest comparison, preferring a pair with a row to explain."""
    places = {analysis: place for place, analysis in enumerate(runs)}

    def hardness(analysis: Analysis) -> float:
        return round(analysis.summary["achieved_ratio"] % 1, 2) if analysis.summary else 0  # 1 leaves nothing to see

    for role in ROLES:
        if pairs := [(a, b) for a in runs for b in a.against.get(role, [])[:1] if b in places]:
            a, b = max(pairs, key=lambda pair: (pair[0].differences[role]["mean"]["losses"] > 0, hardness(pair[0])))
            return [places[a], places[b]]
    ranked = sorted(runs, key=hardness, reverse=True)
    alike = [places[other] for other in ranked if other.run.row_set == ranked[0].run.row_set]
    return (alike * 2)[:2]


def _run(analysis: Analysis, summary: Summary) -> dict[str, Any]:
    """Tokens and kept tokens are by class, and the page divides them. A task's end with those of its answers."""
    total, positions = total_usage(summary), curves(summary)["keep_rate/by_position"]
    by_task = [
        [
            task,
            [*usage["class_tokens"], usage["answer_tokens"]],
            np.append(np.mean(usage["class_kept"], axis=0), usage["answer_kept"]).round(3).tolist(),
        ]
        for task, usage in summary["usage"].items()
    ]
    return {
        "id": analysis.run.id,
        "name": analysis.name,
        "rowSet": analysis.run.row_set,
        "rows": len(analysis.problems.rows),
        "measure": analysis.values and asdict(analysis.values.measure),
        "contextTokens": summary["context_tokens"],
        "kept": np.round(summary["kept_per_head"], 2).tolist(),
        "positions": [round(positions.get(step, 0), 4) for step in range(POSITION_BINS)],
        "tasks": by_task,
        "tokens": total["class_tokens"].tolist(),
        "layers": total["class_kept"].round(3).tolist(),
    }


def _shared_settings(analyses: Sequence[Analysis]) -> dict[str, Any]:
    flat = [settings(analysis.cell) for analysis in analyses] or [{}]
    return {key: value for key, value in flat[0].items() if all(other.get(key, ...) == value for other in flat)}
