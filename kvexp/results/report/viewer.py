"""The data behind the report's token viewer."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from kvexp.results.analysis.runs import Analysis
from kvexp.results.report.answers import packed, shortened
from kvexp.results.store.records import RowRecord
from kvexp.results.store.store import Store

# These keep the page small: it shows fewer contexts, down to the least, and then the start of each.
LEAST_ROWS = 4
MAX_TOKENS = 20_000
MAX_TOKENS_IN_ALL = 4_000_000
_MAX_TEXT = 8000


def viewer_data(
    store: Store, runs: Sequence[Analysis], opening: Sequence[int]
) -> tuple[list[dict[str, Any]], dict[str, str]]:
    """The contexts' labels and values, and their packed tokens by name. Runs go by their place in `runs`.

    First come the rows that the `opening` pair's first run lost, then those on which runs differ most.
    """
    rows: dict[str, RowRecord] = {}
    values: dict[str, dict[int, float]] = defaultdict(dict)  # by row key, then run; higher is better
    tokens = 1.0
    for place, analysis in enumerate(runs):
        assert analysis.summary
        tokens = max(tokens, min(analysis.summary["context_tokens"], MAX_TOKENS))
        for record in analysis.summary["viewable"]:
            row, found = analysis.run.rows[record], analysis.values
            rows.setdefault(row.key, row)
            number = found.measure.sign * found.numbers[analysis.problems.place[record]] if found else 0
            values[row.key][place] = float(np.nan_to_num(number))

    def interest(key: str) -> tuple[bool, float]:
        a, b = (values[key].get(place, np.nan) for place in opening)
        return bool(a < b), float(np.std(list(values[key].values())))

    chosen: list[RowRecord] = []
    room = MAX_TOKENS_IN_ALL / tokens  # in views
    for key in sorted(rows, key=interest, reverse=True):
        room -= len(values[key])
        if room >= 0 or len(chosen) < LEAST_ROWS:
            chosen.append(rows[key])
    limit = min(MAX_TOKENS, 2 * MAX_TOKENS_IN_ALL // max(sum(len(values[row.key]) for row in chosen), 1))
    labels = [{"task": row.task, "index": row.index, "turn": row.turn, "values": values[row.key]} for row in chosen]
    views = (_view(store, {place: runs[place] for place in values[row.key]}, row, limit) for row in chosen)
    return labels, {f"view-{i}": packed(view) for i, view in enumerate(views)}


def _view(store: Store, runs: dict[int, Analysis], row: RowRecord, limit: int) -> dict[str, Any]:
    texts: dict[tuple[str, ...], int] = {}  # most runs tokenise a row alike
    outcomes = {}
    for place, analysis in runs.items():
        for _, result in store.results(analysis.cell.key, [row]):
            assert result.view
            outcomes[place] = {
                "texts": texts.setdefault(result.view.texts[:limit], len(texts)),
                "heads": result.view.heads[:limit].tolist(),
                "allHeads": result.kept_per_head.size,
                "demoted": [position for position in result.view.demoted if position < limit],
                "hidden": max(len(result.view.texts) - limit, 0),
                "prediction": shortened(result.prediction, _MAX_TEXT),
                "score": result.score,
            }
    return {"question": row.question.strip(), "answers": row.answers, "texts": list(texts), "outcomes": outcomes}
