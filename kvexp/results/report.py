"""`report.html` and the exported tables of one grid."""

from collections.abc import Sequence
from pathlib import Path

from kvexp.results.analysis import Analysis
from kvexp.results.store import Grid, Store
from kvexp.results.tables import runs_table


def write_report(store: Store, grid: Grid, analyses: Sequence[Analysis], path: Path) -> None:
    path.write_text(runs_table(analyses).to_html(index=False), encoding="utf-8")
