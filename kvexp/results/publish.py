"""Turn a grid's stored results into a table, a report and MLflow runs."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from kvexp.errors import KvexpError
from kvexp.results.analysis.runs import Analysis, analyse
from kvexp.results.mlflow import companion
from kvexp.results.mlflow.backend import publishing_lock
from kvexp.results.mlflow.tracking import track
from kvexp.results.store.database import writing_to
from kvexp.results.store.store import Grid, Store, digest

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, kw_only=True)
class Published:
    grid_id: str
    output_dir: Path
    table: "pd.DataFrame"  # one line a run, in the grid's order
    analyses: list[Analysis]
    report: Path
    link: str | None  # the runs table on an MLflow server; None for the local store
    problem: str | None  # why MLflow is not up to date


def publish(store: Store, grid_id: str, *, rebuild: bool = False) -> Published:
    """Repeating this, or resuming it after a crash, does only what is left. `rebuild` makes the report anew."""
    from kvexp.results.analysis.tables import runs_table

    grid = store.grid(grid_id)
    link = problem = None
    with writing_to(store.output_dir), publishing_lock(store.output_dir):
        analyses = analyse(store, grid.runs)
        companion.begin(grid.id)
        report, state = _report(store, grid, analyses, rebuild)
        try:
            link = track(store, grid, analyses, report, state)
        except KvexpError as error:
            problem = str(error)
    return Published(
        grid_id=grid.id,
        output_dir=store.output_dir,
        table=runs_table(analyses),
        analyses=analyses,
        report=report,
        link=link,
        problem=problem,
    )


def write_elsewhere(store: Store, grid: Grid, folder: Path) -> Path:
    """The report alone, for a store that cannot be written to."""
    from kvexp.results.report.page import write_report

    with writing_to(folder):
        folder.mkdir(parents=True, exist_ok=True)
        write_report(store, grid, analyse(store, grid.runs), folder / "report.html")
    return folder / "report.html"


def _report(store: Store, grid: Grid, analyses: Sequence[Analysis], rebuild: bool) -> tuple[Path, str]:
    folder = store.output_dir / "reports" / grid.id
    report, marker = folder / "report.html", folder / ".state"
    state = digest([grid.id, [(analysis.name, analysis.state) for analysis in analyses]])
    if rebuild or not (report.exists() and marker.exists() and marker.read_text() == state):
        from kvexp.results.report.page import write_report

        folder.mkdir(parents=True, exist_ok=True)
        marker.unlink(missing_ok=True)
        write_report(store, grid, analyses, report)
        marker.write_text(state)
    return report, digest([state, report.stat().st_size])
