"""Remove runs from a store, and nothing that another run reads."""

from collections.abc import Sequence

from kvexp.results.store.answers import EVERY_ANSWER, KEY, PARTIALS, SCORES
from kvexp.results.store.runs import Run
from kvexp.results.store.store import Store


def delete(store: Store, runs: Sequence[Run]) -> int:
    """All of them or none. Returns how many answers went with them."""
    n_answers = 0
    with store.database.transaction() as connection:
        connection.executemany("DELETE FROM runs WHERE id = ?", [(run.id,) for run in runs])
        connection.executemany("DELETE FROM derived WHERE instr(name, ?)", [(run.id,) for run in runs])
        left = store.runs()
        for cell in {run.cell.key for run in runs}:
            rows = [row for run in left if run.cell.key == cell for row in run.rows]
            answers, scores = {row.answer_key for row in rows}, {row.score_key for row in rows}
            n_answers += _keep_only(store, "answers", "prompt", EVERY_ANSWER, cell, answers)
            _keep_only(store, "partials", "prompt", PARTIALS, cell, answers)
            _keep_only(store, "scores", "row", SCORES, cell, scores)
            failed = store.database.query("SELECT cell, row FROM failures WHERE cell = ?", cell)
            connection.executemany(
                "DELETE FROM failures WHERE cell = ? AND row = ?", [pair for pair in failed if pair[1] not in scores]
            )
        sources = [(run.cell.source,) for run in runs]
        connection.executemany(
            "DELETE FROM sources WHERE key = ? AND NOT EXISTS (SELECT 1 FROM runs WHERE instr(cell, sources.key))",
            sources,
        )
        connection.execute("DELETE FROM retired WHERE (cell, prompt) NOT IN (SELECT cell, prompt FROM answers)")
        connection.execute("DELETE FROM row_sets WHERE key NOT IN (SELECT row_set FROM runs)")
        connection.execute("DELETE FROM grids WHERE id NOT IN (SELECT grid FROM runs)")
    store.database.shrink()
    return n_answers


def _keep_only(store: Store, table: str, column: str, lines: str, cell: str, keys: set[str]) -> int:
    unread = [(cell, id_) for key, id_ in store.database.query(f"SELECT key, id {lines}", cell) if key not in keys]
    store.database.connection.executemany(f"DELETE FROM {table} WHERE cell = {KEY} AND {column} = ?", unread)
    return len(unread)
