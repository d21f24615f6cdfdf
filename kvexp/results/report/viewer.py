"""The data behind the report's token viewer."""

from collections.abc import Sequence
from typing import Any

from kvexp.results.analysis.runs import Analysis
from kvexp.results.store.records import RowRecord
from kvexp.results.store.store import Store

MAX_ROWS = 6
# These keep the page quick to open: it shows the start of a context that is longer.
MAX_TOKENS = 20_000
MAX_TOKENS_IN_ALL = 1_500_000
# A count of heads travels as one character, this far up the alphabet; JSON leaves most of those unescaped.
FIRST_CHARACTER = 63


def viewer_data(store: Store, analyses: Sequence[Analysis]) -> dict[str, Any]:
    viewable: dict[str, RowRecord] = {}
    for analysis in analyses:
        for place in analysis.summary["viewable"] if analysis.summary else []:
            viewable.setdefault(analysis.run.rows[place].key, analysis.run.rows[place])
    rows = _spread_over_tasks(list(viewable.values()))
    limit = min(MAX_TOKENS, MAX_TOKENS_IN_ALL // max(len(rows) * len(analyses), 1))
    texts: dict[tuple[str, ...], int] = {}  # most runs tokenise a row alike
    outcomes: dict[str, list[dict[str, Any]]] = {row.key: [] for row in rows}
    for analysis in analyses:
        cell, keys = analysis.run.cell, {row.key for row in analysis.run.rows}
        for row, result in store.results(cell.key, [row for row in rows if row.key in keys]):
            outcome = {"name": analysis.name, "key": cell.key, "twin": cell.twin_key, "removed": result.achieved_ratio}
            shown: dict[str, Any] = {}
            if view := result.view:
                shown = {
                    "texts": texts.setdefault(view.texts[:limit], len(texts)),
                    "heads": "".join(chr(FIRST_CHARACTER + int(count)) for count in view.heads[:limit]),
                    "allHeads": result.kept_per_head.size,
                    "demoted": [position for position in view.demoted if position < limit],
                    "hidden": max(len(view.texts) - limit, 0),
                }
            outcomes[row.key].append(outcome | shown | {"prediction": result.prediction, "score": result.score})
    return {
        "firstCharacter": FIRST_CHARACTER,
        "texts": list(texts),
        "rows": [
            {"label": f"{row.task}, row {row.index}", "question": row.question, "answers": row.answers}
            | {"outcomes": outcomes[row.key]}
            for row in rows
        ],
    }


def _spread_over_tasks(rows: list[RowRecord]) -> list[RowRecord]:
    first_of_task = {row.task: row.key for row in reversed(rows)}
    return sorted(rows, key=lambda row: first_of_task[row.task] != row.key)[:MAX_ROWS]
