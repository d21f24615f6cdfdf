"""Every row's values and answers, packed for the page, which unpacks only what the reader looks at."""

import base64
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import orjson

from kvexp.results.analysis.intervals import numbered
from kvexp.results.analysis.runs import Analysis
from kvexp.results.store.store import Store

ROWS_A_CHUNK = 200
# Texts share this many characters, before equal ones are merged; none is cut below the least.
_CHARACTERS_IN_ALL, _LEAST_CHARACTERS, _MOST_CHARACTERS = 150_000_000, 300, 8000


def packed(value: Any) -> str:
    text = orjson.dumps(value, option=orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_NON_STR_KEYS)
    return base64.b64encode(zlib.compress(text, 3)).decode()


def shortened(text: str, limit: int) -> str:
    """An answer often comes last, so the end stays too."""
    text = text.strip()
    return text if len(text) <= limit else f"{text[: limit // 2]} […{len(text) - limit:,} more…] {text[-limit // 2 :]}"


def packed_rows(store: Store, runs: Sequence[Analysis]) -> Iterator[tuple[str, str]]:
    """By name: `rows-<row set>`, and `answers-<row set>-<chunk>`. Runs go by their place in `runs`."""
    limit = _CHARACTERS_IN_ALL // max(sum(len(analysis.run.rows) for analysis in runs), 1)
    limit = min(max(limit, _LEAST_CHARACTERS), _MOST_CHARACTERS)
    by_row_set: dict[str, dict[int, Analysis]] = defaultdict(dict)
    for place, analysis in enumerate(runs):
        by_row_set[analysis.run.row_set][place] = analysis
    keys: dict[tuple[str, int], int] = {}  # a row has one number, whichever row sets hold it
    for row_set, members in by_row_set.items():
        problems = next(iter(members.values())).problems
        columns = {
            "key": [keys.setdefault(key, len(keys)) for key in problems.keys],
            "context": numbered(row.cluster_key for row in problems.rows),
            **{name: [getattr(row, name) for row in problems.rows] for name in ("task", "turn", "index")},
            "values": {place: analysis.values.numbers for place, analysis in members.items() if analysis.values},
        }
        yield f"rows-{row_set}", packed(columns)
        rows = _answers(store, members, limit)
        for chunk, start in enumerate(range(0, len(rows), ROWS_A_CHUNK)):
            yield f"answers-{row_set}-{chunk}", packed(rows[start : start + ROWS_A_CHUNK])


def _answers(store: Store, members: dict[int, Analysis], limit: int) -> list[dict[str, Any]]:
    """For each row its distinct texts, and which of them each run's samples gave."""
    problems = next(iter(members.values())).problems
    places, sampled = problems.place.tolist(), len(problems.place) > len(problems.rows)
    texts: list[dict[str, int]] = [{} for _ in problems.rows]
    given: list[dict[int, list[int]]] = [defaultdict(list) for _ in problems.rows]
    scores: list[dict[int, list[float]]] = [defaultdict(list) for _ in problems.rows]
    for run, analysis in members.items():
        for place, text in zip(places, store.column(analysis.run, "prediction"), strict=True):
            given[place][run].append(texts[place].setdefault(shortened(text or "", limit), len(texts[place])))
        for place, score in zip(places, store.column(analysis.run, "score"), strict=True) if sampled else []:
            scores[place][run].append(score)
    return [
        {
            "question": shortened(row.question, _MOST_CHARACTERS),
            "references": shortened(" | ".join(row.answers), _MOST_CHARACTERS),
            "texts": list(texts[place]),
            "given": given[place],
            "scores": scores[place],
        }
        for place, row in enumerate(problems.rows)
    ]
